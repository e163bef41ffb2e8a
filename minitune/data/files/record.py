"""What every reader of files yields: a row, and where it is in its file.

A record holds only what JSON can, wherever it came from. So one row gives one text, in every format.
"""

from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple
from uuid import UUID

FIRST_RECORDS = 1000  # a file's columns are those of this many rows,
FIRST_CHARACTERS = 2**22  # or of fewer, if they are long
WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, UUID)
SPEAKER_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "tool_calls")


class Record(NamedTuple):
    """One row of a data file, or the reason why it could not be read."""

    line: int  # where it starts. In Parquet, Arrow or a table in JSON, the row's number.
    columns: dict[str, Any]
    problem: str | None = None  # why this record could not be read. The file goes on after it.
    # A text file is one row, which comes in parts so that it never has to fit in memory.
    starts: bool = True
    ends: bool = True
    is_all_text: bool = False  # as in a CSV, where a list or an object has to be JSON in a cell

    @property
    def is_whole(self) -> bool:
        return self.starts and self.ends


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A column's name, whatever its case and the spaces around it."""
    words = name.replace("\ufeff", "").split()
    return " ".join(words).casefold()


def is_turn(value: Any) -> bool:
    """Whether this looks like a message of a chat: it has a speaker, and something that is said."""
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return not keys.isdisjoint(SPEAKER_KEYS) and not keys.isdisjoint(CONTENT_KEYS)


def peek_records(records: Iterator[Record]) -> tuple[list[Record], Iterator[Record]]:
    """The first ones, which show a file's columns, and all of them."""
    first = []
    characters = 0
    for record in islice(records, FIRST_RECORDS):
        first.append(record)
        characters += len(str(record.columns))
        if characters > FIRST_CHARACTERS:
            break
    return first, chain(first, records)


def column_spellings(records: Iterable[Record]) -> dict[str, str]:
    """Every column that any of the records has: its folded name -> its name as they spell it."""
    spellings = {}
    for record in records:
        for column in record.columns:
            spellings[folded(column)] = column
    return spellings


def as_plain_text(value: Any) -> str:
    """One of WRITTEN_AS_TEXT."""
    if isinstance(value, Decimal):
        return format(value, "f")  # `str` writes 0.00000000 as 0E-8
    return str(value)


def has_nan(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_nan, value.values()))
    if isinstance(value, list):
        return any(map(has_nan, value))
    return value != value


def nan_as_null(value: Any) -> Any:
    """NaN is what pandas puts in an empty cell."""
    if isinstance(value, dict):
        return {key: nan_as_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [nan_as_null(item) for item in value]
    return None if value != value else value
