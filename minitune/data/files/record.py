"""What every reader of files yields."""

from functools import lru_cache
from typing import Any, NamedTuple


class Record(NamedTuple):
    line: int  # where it starts. In Parquet, the row's number.
    columns: dict[str, Any]
    problem: str | None = None  # why this record could not be read. The file goes on after it.
    # A text file is one record, which comes in parts so that it never has to fit in memory.
    starts: bool = True
    ends: bool = True


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A column's name, whatever its case and the spaces around it."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()
