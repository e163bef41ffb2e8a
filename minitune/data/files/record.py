"""What every reader of files yields: a row, and where it is in its file."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

FIRST_RECORDS = 1000  # a file's columns are those of this many rows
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

    @property
    def is_whole(self) -> bool:
        return self.starts and self.ends


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A column's name, whatever its case and the spaces around it."""
    words = name.replace("\ufeff", "").split()
    return " ".join(words).casefold()


def is_turn(value: Any) -> bool:
    """Whether this looks like a message of a chat: it has a speaker, and something that is reported."""
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return not keys.isdisjoint(SPEAKER_KEYS) and not keys.isdisjoint(CONTENT_KEYS)


def column_spellings(records: Iterable[Record]) -> dict[str, str]:
    """Every column that any of the records has: its folded name -> its name as they spell it."""
    spellings = {}
    for record in records:
        for column in record.columns:
            spellings[folded(column)] = column
    return spellings
