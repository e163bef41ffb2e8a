"""JSON in any layout -> records: an object on each line, an array, or indented objects one after another.

A row is an object, or a bare list of turns. A file that is one object may be a whole table (json_tables.py).
The contents decide, not the file's name. All are read as a stream, and no schema is forced on the rows.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from minitune.data.files.json_tables import find_table
from minitune.data.files.record import Record, folded, is_turn
from minitune.data.files.text_files import MAX_RECORD, NOT_UTF8, TOO_BIG, has_undecoded_bytes, lines_of
from minitune.data.notes import Notes
from minitune.errors import UserError

BLOCK = 2**16  # characters
MAX_DEPTH = 100  # a tool's schema has about 10
TOO_DEEP = f"this record nests over {MAX_DEPTH} levels deep, which is the limit. Flatten it."
NOT_A_ROW = (
    'this line is JSON, but not an object or a list of turns. Each row must be one, such as {"text": "..."}. '
    'In pandas, use orient="records".'
)
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
SURROGATE = re.compile("[\ud800-\udfff]")
SPACE = re.compile(r"[\s\ufeff]+")  # files joined by `cat` have a byte-order mark at each seam


def read_json_records(file: TextIO, name: str, usable_columns: Collection[str], notes: Notes) -> Iterator[Record]:
    start = file.read(BLOCK).lstrip()
    file.seek(0)
    if start.startswith("["):
        records = _read_lists(file, name, usable_columns)
    elif _has_a_row_on_each_line(start):
        records = read_json_lines(file, name)
    else:
        records = _read_stream(file, name)

    # A file that is one object may be a whole table. In an array, an object with a usable column is a row.
    head = list(islice(records, 2))
    if len(head) != 1:
        return chain(head, records)
    source = f"{name}:{head[0].line}"
    could_be_row = _has_usable_column(head[0].columns, usable_columns)
    table = None if could_be_row and start.startswith("[") else find_table(head[0].columns, usable_columns, source)
    if table is None:
        return iter(head)
    notes.add(name, f"the rows are taken from {table.layout}. Places are given by their number.")
    return (_as_row(number, row) for number, row in enumerate(table.rows, start=1))


def _has_usable_column(row: dict[str, Any], usable_columns: Collection[str]) -> bool:
    return any(folded(column) in usable_columns for column in row)


def _read_lists(file: TextIO, name: str, usable_columns: Collection[str]) -> Iterator[Record]:
    """A file that starts with `[` has arrays of rows, or else lists of turns. Its first item tells which."""
    scanner = Scanner(file, name)
    scanner.peek()
    scanner.advance_to(scanner.position + 1)
    first = scanner.read_row().columns if scanner.peek() == "{" else {}
    file.seek(0)
    if not is_turn(first):
        return _read_stream(file, name)

    first_lines = list(islice(filter(str.strip, iter(lambda: file.readline(MAX_RECORD), "")), 2))
    file.seek(0)
    has_list_on_each_line = len(first_lines) == 2 and first_lines[1].lstrip("\ufeff ").startswith("[")
    # {"role": "user", "text": "Hi"} is a row in one long array, or where a mapping names its keys.
    may_be_turns = has_list_on_each_line and "messages" in usable_columns and "role" in first
    if _has_usable_column(first, usable_columns) and not may_be_turns:
        return _read_stream(file, name)
    if has_list_on_each_line:
        return read_json_lines(file, name)
    return _read_stream(file, name, lists_are_rows=True)


def _has_a_row_on_each_line(start: str) -> bool:
    lines = [line for line in start.split("\n") if line.strip()]
    if len(lines) < 2:
        return True
    first_is_left_open = lines[0].startswith("{") and not lines[0].rstrip().endswith("}")
    # If the next line starts another object, the first is a broken row, and no indented one.
    return not first_is_left_open or lines[1].startswith("{")


def read_json_lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file, name), start=1):
        text = line.strip().lstrip("\ufeff")
        if text:
            yield read_json_line(number, text)


def read_json_line(number: int, text: str) -> Record:
    try:
        return _record(number, json.loads(text), text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')}, column {error.colno}"
        return Record(number, {}, f"not valid JSON ({cause}). Mend the line: it must be one whole JSON object.")
    except RecursionError:
        return Record(number, {}, TOO_DEEP)
    except ValueError:  # Python's limit on an integer's digits
        return Record(number, {}, "a number is endless. Quote it.")


def _read_stream(file: TextIO, name: str, lists_are_rows: bool = False) -> Iterator[Record]:
    """Rows, alone or in arrays. Nothing says where the record after a fault starts, so a fault ends the file."""
    scanner = Scanner(file, name)
    expected = ["{", "["]
    in_array = False
    while True:
        character = scanner.peek()
        if not character and not in_array:
            return
        is_list_of_turns = character == "[" and "{" in expected and (in_array or lists_are_rows)
        if character not in expected and not is_list_of_turns:
            found = f"found {character!r}" if character else "the file ends"
            raise UserError(
                f"{name}:{scanner.line}: expected {' or '.join(expected)}, and {found}. "
                "Make it one whole JSON array of objects."
            )

        if character == "{" or is_list_of_turns:
            yield scanner.read_row()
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

    def read_row(self) -> Record:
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
    record = _as_row(line, value)
    problem = record.problem or problem_in(value, text)
    return Record(line, {}, problem) if problem else record


def _as_row(line: int, value: Any) -> Record:
    if isinstance(value, dict):
        return Record(line, value)
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return Record(line, {"messages": value})
    return Record(line, {}, NOT_A_ROW)


def problem_in(value: dict[str, Any] | list[Any], text: str) -> str | None:
    """`text` is what `value` was parsed from. A glance at it spares most rows the slow checks."""
    if has_undecoded_bytes(text):
        return NOT_UTF8
    if text.count("{") + text.count("[") > MAX_DEPTH and too_deep(value):
        return TOO_DEEP
    if SURROGATE_ESCAPE.search(text) and SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        return "a \\ud... escape is half of a character, as when an emoji is cut. Remove it."
    return None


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


def parse_if_text(value: Any, where: str) -> Any:
    """A CSV's cells, and many data sets' tools and arguments, hold JSON as a string."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise UserError(f"{where} is text, and not valid JSON: {value[:40]!r}. Write it as JSON.") from None
    problem = problem_in([parsed], value)
    if problem:
        raise UserError(f"{where}: {problem}")
    return parsed
