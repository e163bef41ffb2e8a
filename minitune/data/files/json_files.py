"""JSON in any layout -> records: an object on each line, an array, or indented objects one after another.

The contents decide, not the file's name. All are read as a stream, and no schema is forced on the rows.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from minitune.data.files.record import Record, folded
from minitune.data.files.text_files import MAX_RECORD, NOT_UTF8, TOO_BIG, has_undecoded_bytes, lines_of
from minitune.data.notes import Notes
from minitune.errors import UserError

BLOCK = 2**16  # characters
MAX_DEPTH = 100  # a tool's schema has about 10
TOO_DEEP = f"this record nests over {MAX_DEPTH} levels deep, which is the limit. Flatten it."
WRAPPER_KEYS = ("data", "rows", "records", "examples", "instances", "items", "train")
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
SURROGATE = re.compile("[\ud800-\udfff]")
SPACE = re.compile(r"[\s\ufeff]+")  # files joined by `cat` have a byte-order mark at each seam


def read_json_records(file: TextIO, name: str, usable_columns: Collection[str], notes: Notes) -> Iterator[Record]:
    start = file.read(BLOCK).lstrip()
    file.seek(0)
    records = read_json_lines(file, name) if _has_a_row_on_each_line(start) else _read_stream(file, name)

    # A file that is one object may be a wrapper around the rows, as in {"data": [...]}.
    head = list(islice(records, 2))
    if len(head) == 1:
        key = _wrapper_key(head[0].columns, usable_columns)
        if key is not None:
            notes.add(name, f"the rows are taken from its list `{key}`. Places are given by their number in it.")
            return (Record(number, row) for number, row in enumerate(head[0].columns[key], start=1))
    return chain(head, records)


def _has_a_row_on_each_line(start: str) -> bool:
    if start.startswith("["):
        return False
    lines = [line for line in start.split("\n") if line.strip()]
    if len(lines) < 2:
        return True
    first_is_left_open = lines[0].startswith("{") and not lines[0].rstrip().endswith("}")
    # If the next line starts another object, the first is a broken row, and no indented one.
    return not first_is_left_open or lines[1].startswith("{")


def _wrapper_key(whole: dict[str, Any], usable_columns: Collection[str]) -> str | None:
    """The key under which this object has a list of rows, unless it is a row itself."""
    if any(folded(column) in usable_columns for column in whole):
        return None
    keys = [key for key in WRAPPER_KEYS if isinstance(whole.get(key), list)]
    if len(keys) == 1 and all(isinstance(row, dict) for row in whole[keys[0]]):
        return keys[0]
    return None


def read_json_lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file, name), start=1):
        text = line.strip().lstrip("\ufeff")
        if not text:
            continue
        try:
            yield _record(number, json.loads(text), text)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')}, column {error.colno}"
            yield Record(number, {}, f"not valid JSON ({cause}). Mend the line: it must be one whole JSON object.")
        except RecursionError:
            yield Record(number, {}, TOO_DEEP)
        except ValueError:  # Python's limit on an integer's digits
            yield Record(number, {}, "a number is endless. Quote it.")


def _read_stream(file: TextIO, name: str) -> Iterator[Record]:
    """Objects, alone or in arrays. Nothing says where the record after a fault starts, so a fault ends the file."""
    scanner = Scanner(file, name)
    expected = ["{", "["]
    in_array = False
    while True:
        character = scanner.peek()
        if not character and not in_array:
            return
        if character not in expected:
            found = f"found {character!r}" if character else "the file ends"
            raise UserError(
                f"{name}:{scanner.line}: expected {' or '.join(expected)}, and {found}. "
                "Make it one whole JSON array of objects."
            )

        if character == "{":
            yield scanner.read_object()
            expected = [",", "]"] if in_array else ["{", "["]
        else:
            scanner.advance_to(scanner.position + 1)
            in_array = character != "]"
            expected = ["{", "]"] if in_array else ["{", "["]


class Scanner:
    """A window that slides over a JSON file, and grows until it holds a whole object."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file = file
        self.name = name
        self.decoder = json.JSONDecoder()
        self.text = ""
        self.position = 0  # in `text`
        self.line = 1  # of that position, in the file

    def peek(self) -> str:
        """Moves past any whitespace, and returns the next character, or "" at the file's end."""
        while True:
            space = SPACE.match(self.text, self.position)
            if space:
                self.advance_to(space.end())
            if self.position < len(self.text):
                return self.text[self.position]
            if not self._read_more():
                return ""

    def advance_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def read_object(self) -> Record:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                self._read_more_or_fail(error)
            except (RecursionError, ValueError):
                raise UserError(f"{self.name}:{self.line}: {TOO_DEEP}") from None
        record = _record(self.line, value, self.text[self.position : end])
        self.advance_to(end)
        return record

    def _read_more_or_fail(self, error: json.JSONDecodeError) -> None:
        """An error at the window's end, or in a string that runs up to it, may only mean that the object goes on."""
        line = self.line + self.text.count("\n", self.position, error.pos)
        is_at_windows_end = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
        if is_at_windows_end:
            if len(self.text) - self.position > MAX_RECORD:
                raise UserError(f"{self.name}:{self.line}: {TOO_BIG}") from None
            if self._read_more():
                return
        cause = error.msg.removesuffix(" at")
        raise UserError(f"{self.name}:{line}: not valid JSON ({cause}). Mend the file.") from None

    def _read_more(self) -> bool:
        unread = self.text[self.position :]
        more = self.file.read(max(BLOCK, len(unread)))  # the window doubles, so a long record is not quadratic
        self.text = unread + more
        self.position = 0
        return bool(more)


def _record(line: int, value: Any, text: str) -> Record:
    """`text` is what `value` was parsed from. A glance at it spares most rows the slow checks."""
    if not isinstance(value, dict):
        problem = 'this line is JSON, but not an object. Each row must be an object, such as {"text": "..."}.'
    elif has_undecoded_bytes(text):
        problem = NOT_UTF8
    elif text.count("{") + text.count("[") > MAX_DEPTH and too_deep(value):
        problem = TOO_DEEP
    elif SURROGATE_ESCAPE.search(text) and SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        problem = "a \\ud... escape is half of a character, as when an emoji is cut. Remove it."
    else:
        return Record(line, value)
    return Record(line, {}, problem)


def too_deep(value: dict[str, Any] | list[Any]) -> bool:
    """It goes a level at a time, since recursion is what so deep a value would break."""
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            next_level += [item for item in items if isinstance(item, dict | list)]
        if not next_level:
            return False
        level = next_level
    return True
