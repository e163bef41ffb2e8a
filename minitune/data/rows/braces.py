r"""The pairs of braces in a setting such as `data.prompt`, and what each looks like.

Any pair that holds a column's name is filled. Its looks matter when there is no such column: `{Ticket Text}` is
then a mistake, and `\text{cm}` is not.
"""

import re
from dataclasses import dataclass
from typing import Literal

from minitune.data.files.record import folded

INNERMOST = re.compile(r"\{([^{}]+)\}")
LITERAL_MARK = "="  # {{=name}} is the text {name}, whatever the columns are

# A typed \n, \r or \t is an escape that no one expanded, and not a command.
COMMAND = re.compile(r"\\(?![nrt]\b)([A-Za-z]+)\*?(\[[^\[\]{}]*\])?")
TAKES_ONE_ARGUMENT = re.compile(r"boxed|sqrt|emph|math[a-z]+|text(?!color)[a-z]*")
# x^{2}, x_{ij}, \sum_{ij} and log_{2}, but neither ticket_{id} nor Markdown's _{title}_.
SCRIPT = re.compile(r"\^|(?<![^\W\d_])[^\W_]_|[)\]]_|\\[A-Za-z]+_|[^\W_]_(?=\{\w\})")
JSON_OR_LATEX = re.compile(r"""\s*["']|.*\\""", re.DOTALL)  # {"a": 1}, {\bf a} and \{a\}
SET_OR_CODE = re.compile(r"[,;|=<>\n]")  # {yes, no} and {return 0;}

Kind = Literal[
    "placeholder",  # {question}
    "unclear",  # {yes, no}: seldom a column's name, but it could be one
    "argument",  # \text{cm}
    "text",  # {"a": 1}
    "literal",  # {{=question}}
]


@dataclass(frozen=True)
class Braces:
    """One pair with no other inside it."""

    start: int
    end: int
    name: str  # what is between them
    kind: Kind
    is_doubled: bool  # {{name}}. In \boxed{{name}} it is not: the outer pair is LaTeX's.

    @property
    def column(self) -> str:
        return folded(self.name)

    @property
    def written(self) -> str:
        return "{" + self.name + "}"

    @property
    def may_be_meant_as_column(self) -> bool:
        return self.kind in ("placeholder", "unclear")


def find_braces(setting: str) -> list[Braces]:
    arguments = _latex_arguments(setting)
    found = []
    for match in INNERMOST.finditer(setting):
        start, end = match.span()
        name = match[1]
        has_outer_pair = setting.endswith("{", 0, start) and setting.startswith("}", end)
        if has_outer_pair and name.startswith(LITERAL_MARK):
            found.append(Braces(start, end, name.removeprefix(LITERAL_MARK), "literal", is_doubled=True))
            continue
        kind = "argument" if start in arguments else _kind_of(name)
        is_doubled = has_outer_pair and start - 1 not in arguments and kind != "text"
        found.append(Braces(start, end, name, kind, is_doubled))
    return found


def _kind_of(name: str) -> Kind:
    if JSON_OR_LATEX.match(name) or not re.search(r"\w", name):
        return "text"
    if SET_OR_CODE.search(name.strip()):
        return "unclear"
    return "placeholder"


def _latex_arguments(setting: str) -> set[int]:
    """The places at which an opening brace begins a LaTeX argument."""
    arguments = {match.end() for match in SCRIPT.finditer(setting)}
    may_have_another = set()  # as in \frac{a}{b}
    for match in COMMAND.finditer(setting):
        arguments.add(match.end())
        if not TAKES_ONE_ARGUMENT.fullmatch(match[1]):
            may_have_another.add(match.end())

    still_open = []
    for match in re.finditer("[{}]", setting):
        if match[0] == "{":
            still_open.append(match.start())
        elif still_open:
            start = still_open.pop()
            if start in may_have_another:
                arguments.add(match.end())
                may_have_another.add(match.end())
            if start in arguments and setting.startswith("_", match.end()):  # \hat{x}_{ij}
                arguments.add(match.end() + 1)
    return arguments
