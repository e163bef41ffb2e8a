"""Cells that go into JSON, as in `data.response: '{"summary": "{summary}"}'`, are written so that it stays JSON.

The JSON is found in the setting itself, with a digit in place of each column: a digit is valid both inside a string
and as a value. So it may be the whole setting, or be in a fence or a sentence.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from minitune.data.messages import as_text

STAND_IN = "1"
OPENING = re.compile(r"[{\[]")
STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)

Place = Literal[
    "text",  # outside any JSON, or a part of a number
    "string",  # {"a": "{x}"}
    "value",  # {"a": {x}}
    "item",  # {"a": [0, {x}]}
    "all items",  # {"a": [{x}]}
]


def find_places(texts: Sequence[str]) -> list[Place]:
    """Where each column is, given the texts before, between and after the columns."""
    sample = STAND_IN.join(texts)
    positions = []
    position = 0
    for text in texts[:-1]:
        position += len(text)
        positions.append(position)
        position += len(STAND_IN)

    places: list[Place] = ["text"] * len(positions)
    for start, end in _json_spans(sample):
        strings = [match.span() for match in STRING.finditer(sample, start, end)]
        if not strings:  # `[{channel}]` is a word in brackets
            continue
        for i, position in enumerate(positions):
            if any(opening < position < closing for opening, closing in strings):
                places[i] = "string"
            elif start < position < end:
                places[i] = _place_between(sample[start:position], sample[position + len(STAND_IN) : end])
    return places


def _json_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where each outermost object or array starts and ends."""
    decoder = json.JSONDecoder(strict=False)
    end = 0
    for opening in OPENING.finditer(text):
        if opening.start() < end:
            continue
        try:
            _, end = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        yield opening.start(), end


def _place_between(before: str, after: str) -> Place:
    previous = before.rstrip()[-1]
    following = after.lstrip()[0]
    if previous not in ":[," or following not in ",]}":
        return "text"
    if previous == ":":
        return "value"
    if previous == "[" and following == "]":
        return "all items"
    return "item"


def write_cell(cell: Any, place: Place) -> str:
    text = as_text(cell)
    if place == "text":
        return text
    if place == "string":
        is_quoted_already = not isinstance(cell, str) and text.startswith('"')  # a date, say
        quoted = text if is_quoted_already else json.dumps(text, ensure_ascii=False)
        return quoted[1:-1]

    if not text.strip():
        return text if place == "all items" else "null"
    # A CSV has only text, so a text that is JSON already, such as 42 or true, is taken for that value.
    if _is_json(text if place == "value" else f"[{text}]"):
        return text
    if isinstance(cell, str):
        return json.dumps(text, ensure_ascii=False)
    finite = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or Infinity
    return json.dumps(finite, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str, parse_constant=int)  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True
