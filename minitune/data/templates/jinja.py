"""Runs a chat template as transformers does, but in MiniJinja.

A template is a program that comes with a download. MiniJinja charges it fuel for each step and for the text that it
makes, so a runaway loop or a string that keeps doubling ends in an error.
"""

import json
import re
from collections.abc import Iterable, Sized
from datetime import datetime
from typing import Any, NoReturn

from minitune.errors import UserError

MOST_SOURCE = 200_000  # characters
FUEL = 1_000_000  # for any chat. A long one gets more.
MOST_INDENT = 100


class OutOfFuel(Exception):
    """A template has done far more work than its chat calls for."""


class Program:
    """A template's source, compiled."""

    def __init__(self, source: str, name: str, now: datetime) -> None:
        import minijinja

        if len(source) > MOST_SOURCE:
            raise UserError(
                f"{name}: the chat template has {len(source):,} characters, and the most is {MOST_SOURCE:,}. "
                "Shorten it, or set data.chat_template."
            )
        # Some templates wrap answers in {% generation %}, for trainers that need it. It writes nothing.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
        self.environment = minijinja.Environment(
            trim_blocks=True,
            lstrip_blocks=True,
            debug=False,
            globals={"raise_exception": _fail, "strftime_now": lambda form: now.strftime(form[:100])},
            # These follow Python, in which a dict is a sequence and a small number is written as 1e-07.
            tests={
                "iterable": lambda value: isinstance(value, Iterable),
                "sequence": lambda value: isinstance(value, Sized),
                "number": lambda value: isinstance(value, int | float),
            },
            filters={"tojson": _to_json, "string": str},
            finalizer=lambda value: str(value) if isinstance(value, float) else NotImplemented,
        )
        try:
            self.environment.add_template("chat", source.replace("\r\n", "\n"))
        except minijinja.TemplateError as error:
            raise UserError(
                f"{name}:{error.line}: the chat template is not valid Jinja ({error.detail}). Mend it."
            ) from None
        # The variables that it reads. It may give one a default of its own.
        self.names = self.environment.undeclared_variables_in_template("chat") | set(re.findall(r"set (\w+)", source))

    def run(self, variables: dict[str, Any]) -> str:
        """May raise OutOfFuel, or whatever the template's own code does."""
        try:
            return self._run(variables, FUEL)
        except OutOfFuel:  # some stock templates look at every later message, for each message
            n_characters = len(json.dumps(variables, default=str))
            return self._run(variables, FUEL + 10 * n_characters + 50 * len(variables["messages"]) ** 2)

    def _run(self, variables: dict[str, Any], fuel: int) -> str:
        self.environment.fuel = fuel
        messages = [dict(message) for message in variables["messages"]]  # a template could change them
        try:
            return self.environment.render_template("chat", **variables | {"messages": messages})
        except RuntimeError as error:
            if getattr(error, "kind", None) == "OutOfFuel":
                raise OutOfFuel from None
            raise


def _fail(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Python runs this, and is charged no fuel. So what it repeats for each item is bounded."""
    if (indent or 0) > MOST_INDENT or len("".join(separators or ())) > MOST_INDENT:
        raise OutOfFuel
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def as_literal(value: Any) -> str:
    """Jinja's are JSON's, but for `none`. A brace in a string is text there, so users' text cannot end the tag."""
    if value is None:
        return "none"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_literal(key)}: {as_literal(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
