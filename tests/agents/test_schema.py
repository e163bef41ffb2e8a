"""A tool's schema against transformers', in the order of its keys too, since templates print it."""

import json
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import pytest

import minitune


class Unit(Enum):
    C = "celsius"
    F = "fahrenheit"


def plain() -> None:
    """Takes nothing."""


async def search(query: str, top: int = 5, exact: bool | None = None) -> list[str]:
    """Searches the manual,
    and its index.

    A second paragraph.

    Args:
        query (str): What to look for. It may go on
            over lines, such as this one.
            note: which is no argument.

        top: How many (choices: [1, 5])
        exact:
            Whether words must match.

    Returns:
        The pages,
        the best first.

    Raises:
        KeyError: Never.
    """


def nested(
    a: list[dict[str, float]], b: tuple[int, str], c: str | int, d: list[int] | str | None, e: Any, f: dict, g: list
) -> Path:
    """Many types.

    Args:
        a: One.
        b: Two.
        c: Three.
        d: Four.
        e: Five.
        f: Six.
        g: Seven.
    """


def choices(unit: Unit, mode: Literal["fast", 2, True], tea: str = "green"):
    """Chooses.

    Args:
        unit: One.
        mode: Two.
        tea: Three. (Choices: ["green", " black"])
    """


class Desk:
    def ask(self, text: str) -> str:
        """Asks.

        Args:
            text: The question.
        Returns:
            The reply.
        """


@pytest.mark.parametrize("function", [plain, search, nested, choices, Desk().ask])
def test_it_is_transformers(function):
    expected = pytest.importorskip("transformers.utils").get_json_schema(function)
    assert json.dumps(minitune.tool_schema(function)) == json.dumps(expected)


def no_docstring(a: int):
    pass


def no_type(a):
    """Args:
    a: One.
    """


def no_description(a: int):
    """Does it."""


def no_json_type(a: Path):
    """Does it.

    Args:
        a: One.
    """


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (no_docstring, "has no docstring"),
        (no_type, "`a` has no type"),
        (no_description, "does not describe `a`"),
        (no_json_type, "JSON has no type .*Path"),
    ],
)
def test_a_refusal_names_the_tool_and_the_cause(function, cause):
    with pytest.raises(minitune.UserError, match=f"the tool {function.__name__} .*{cause}"):
        minitune.tool_schema(function)
