"""The scorers that come with minitune. Each is called as a user's is, and uses nothing that a user's cannot.

A scorer gets all the answers at once, and returns a number for each, or None where it has nothing to say.
All of these pass over any reasoning, and judge what comes after it.
"""

import json
import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NoReturn

from minitune.data.messages import END_THINK, THINK, Message, as_text
from minitune.scorers.written_calls import calls_in

Completion = str | list[Message]  # a text, or for a chat a list that holds the assistant's message
Scores = list[float | None]
Expected = Sequence[Any]  # texts. For a row of prompts it may be any cell, or None.

MOST_FIELDS = 50
NOT_JSON = object()
DECIMAL = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+"
NUMBER = re.compile(rf"((?<![\w)])-\$?)?((?:{DECIMAL})(?:[eE][-+]?[0-9]{{1,3}}\b)?)(?:/([1-9][0-9]*))?")
FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


def exact_match(completions: list[Completion], expected: Expected) -> Scores:
    """The same text, but for whitespace at its ends."""
    pairs = zip(_answers(completions, expected), expected, strict=True)
    return [None if given is None else float(got == wanted) for (got, wanted), given in pairs]


def number(completions: list[Completion], expected: Expected) -> Scores:
    r"""The same value in the last \boxed{}, or with no box, as the last number."""
    values = [(_final_value(got), _final_value(wanted)) for got, wanted in _answers(completions, expected)]
    return [None if wanted is None else float(got == wanted) for got, wanted in values]


def valid_json(completions: list[Completion], expected: Expected) -> Scores:
    """The whole answer is JSON."""
    return [float(got is not NOT_JSON) for got, _ in _json_values(completions, expected)]


def json_match(
    completions: list[Completion], expected: Expected, log_extra: Callable[[str, Scores], None] | None = None
) -> Scores:
    """The same JSON by value. Each field of the expected objects gets a score of its own too."""
    pairs = _json_values(completions, expected)
    if log_extra:
        fields = dict.fromkeys(field for _, wanted in pairs if isinstance(wanted, dict) for field in wanted)
        for field in list(fields)[:MOST_FIELDS]:
            log_extra(field, [_field_score(got, wanted, field) for got, wanted in pairs])
    return [None if wanted is NOT_JSON else float(_are_equal(got, wanted)) for got, wanted in pairs]


def tool_call(completions: list[Completion], expected: Expected) -> Scores:
    """The same tools with the same arguments, in any order. A turn that should call none is not scored."""
    scores: Scores = []
    for got, wanted in _answers(completions, expected):
        made, due = calls_in(got), calls_in(wanted)
        each_is_made_as_often = all(_count(call, made) == _count(call, due) for call in due)
        scores.append(float(len(made) == len(due) and each_is_made_as_often) if due else None)
    return scores


BUILT_IN: dict[str, Callable[..., Scores]] = {
    scorer.__name__: scorer for scorer in (exact_match, number, valid_json, json_match, tool_call)
}


def _answers(completions: list[Completion], expected: Expected) -> list[tuple[str, str]]:
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [
        (_after_reasoning(got), _after_reasoning(as_text(wanted))) for got, wanted in zip(texts, expected, strict=True)
    ]


def _after_reasoning(text: str) -> str:
    """Reasoning that was cut off has no answer after it."""
    if END_THINK not in text and text.lstrip().startswith(THINK):
        return ""
    return text.rpartition(END_THINK)[2].strip()


# Numbers.


def _final_value(text: str) -> Fraction | str | None:
    """A box that holds more than a number and its unit is compared as text."""
    text = re.sub(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}", r"\1/\2", text)
    text = re.sub(r"\\[!,]", "", text).replace("{,}", ",").replace("\\$", "$").replace("\N{MINUS SIGN}", "-")
    boxed = _last_box(text)
    if boxed is None:
        numbers = list(NUMBER.finditer(text))
        return _value(numbers[-1]) if numbers else None
    unwrapped = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r" \1", boxed).strip().removeprefix("$")
    match = NUMBER.match(unwrapped)
    if match and re.fullmatch(r"\s*(\\?%|\^\\circ)?(\s+[A-Za-z]{2,})*\.?", unwrapped[match.end() :]):
        return _value(match)
    return "".join(unwrapped.split())


def _last_box(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:end]
    return None


def _value(match: re.Match[str]) -> Fraction | str:
    minus, digits, denominator = match.groups()
    if len(match[0]) > 1000:  # Python refuses to read much longer ones
        return match[0]
    value = Fraction(digits.replace(",", "")) / int(denominator or 1)
    return -value if minus else value


# JSON.


def _json_values(completions: list[Completion], expected: Expected) -> list[tuple[Any, Any]]:
    """A code fence is taken off only where the expected answer has one."""
    pairs = []
    for got, wanted in _answers(completions, expected):
        if FENCED.fullmatch(wanted):
            got, wanted = (FENCED.sub(r"\1", text) for text in (got, wanted))
        pairs.append((_parse(got), _parse(wanted)))
    return pairs


def _parse(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return NOT_JSON


def _field_score(got: Any, wanted: Any, field: str) -> float | None:
    if not isinstance(wanted, dict) or field not in wanted:
        return None
    return float(isinstance(got, dict) and field in got and _are_equal(got[field], wanted[field]))


def _are_equal(a: Any, b: Any) -> bool:
    """As `==`, to which 1 is 1.0, but true is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_are_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _count(value: Any, values: list[Any]) -> int:
    return sum(_are_equal(value, other) for other in values)
