"""JSON in any layout -> records: an object on each line, an array, or indented objects one after another.

The contents decide, not the file's name. All are read as a stream, and no schema is forced on the rows.
"""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from minitune.data.files.record import Record, folded
from minitune.data.files.text_files import MAX_RECORD, NOT_UTF8, TOO_BIG, UNDECODED, lines_of
from minitune.data.notes import Notes
from minitune.errors import UserError

MAX_DEPTH = 100  # a tool's schema has about 10
TOO_DEEP = f"this record nests over {MAX_DEPTH} levels deep, which is the limit. Flatten it."
WRAPPERS = ("data", "rows", "records", "examples", "instances", "items", "train")
HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")
SPACE = re.compile(r"[\s\ufeff]*")  # files joined by `cat` have a byte-order mark at each seam


def read_json_records(file: TextIO, name: str, known: Collection[str], notes: Notes) -> Iterator[Record]:
    start = file.read(2**16).lstrip()
    file.seek(0)
    first, second = [*(line for line in start.split("\n") if line.strip()), "", ""][:2]
    indented = first.startswith("{") and not first.rstrip().endswith("}") and second and not second.startswith("{")
    records = _stream(file, name) if first.startswith("[") or indented else _lines(file, name)

    head = list(islice(records, 2))
    lists = [key for key in WRAPPERS if len(head) == 1 and isinstance(head[0].columns.get(key), list)]
    is_a_row = any(folded(column) in known for record in head for column in record.columns)
    if len(lists) == 1 and not is_a_row and all(isinstance(row, dict) for row in head[0].columns[lists[0]]):
        notes.add(name, f"the rows are taken from its list `{lists[0]}`. Places are given by their number in it.")
        return (Record(number, row) for number, row in enumerate(head[0].columns[lists[0]], start=1))
    return chain(head, records)


def _lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file, name), start=1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            yield _record(number, json.loads(line), line)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')}, column {error.colno}"
            yield Record(number, {}, f"not valid JSON ({cause}). Mend the line: it must be one whole JSON object.")
        except (RecursionError, ValueError) as error:
            yield Record(
                number, {}, TOO_DEEP if isinstance(error, RecursionError) else "a number is endless. Quote it."
            )


def _stream(file: TextIO, name: str) -> Iterator[Record]:
    """After a fault, nothing says where the next record starts, so here a fault ends the file."""
    decoder, text, at, line = json.JSONDecoder(), "", 0, 1
    expected, in_array = "{[", False

    def read_more() -> bool:
        nonlocal text, at
        more = file.read(max(2**16, len(text) - at))  # twice as much each time, so a long record is not quadratic
        text, at = text[at:] + more, 0
        return bool(more)

    def advance(to: int) -> None:
        nonlocal at, line
        at, line = to, line + text.count("\n", at, to)

    while True:
        advance(space.end() if (space := SPACE.match(text, at)) else at)
        if at == len(text) and read_more():
            continue
        if at == len(text) and not in_array:
            return
        if (char := text[at : at + 1]) not in [*expected]:
            found = f"found {char!r}" if char else "the file ends"
            raise UserError(
                f"{name}:{line}: expected {' or '.join(expected)}, and {found}. "
                "Make it one whole JSON array of objects."
            )
        if char != "{":
            expected, in_array = {"[": "{]", ",": "{]", "]": "{["}[char], char != "]"
            advance(at + 1)
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if ran_out and len(text) - at > MAX_RECORD:
                raise UserError(f"{name}:{line}: {TOO_BIG}") from None
            place = line + text.count("\n", at, error.pos)
            if ran_out and read_more():
                continue
            raise UserError(
                f"{name}:{place}: not valid JSON ({error.msg.removesuffix(' at')}). Mend the file."
            ) from None
        except (RecursionError, ValueError):
            raise UserError(f"{name}:{line}: {TOO_DEEP}") from None
        yield _record(line, value, text[at:end])
        expected = ",]" if in_array else "{["
        advance(end)


def _record(line: int, value: Any, text: str) -> Record:
    problem = None
    if not isinstance(value, dict):
        problem = 'this line is JSON, but not an object. Each row must be an object, such as {"text": "..."}.'
    elif not text.isascii() and UNDECODED.search(text):
        problem = NOT_UTF8
    elif text.count("{") + text.count("[") > MAX_DEPTH and too_deep(value):
        problem = TOO_DEEP
    elif HALF_CHARACTER.search(text) and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        problem = "a \\ud... escape is half of a character, as when an emoji is cut. Remove it."
    return Record(line, {} if problem else value, problem)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
