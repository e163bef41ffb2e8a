"""Parquet -> records, a few hundred rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minitune.data.files.record import Record
from minitune.data.files.text_files import open_bytes
from minitune.errors import UserError, first_line

MAGIC = b"PAR1\x15"


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise UserError(f"{name}: reading Parquet needs pyarrow. Run `pip install pyarrow`.") from None
    try:
        with open_bytes(path) as file:
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            number = 0
            for batch in table.iter_batches(256, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield Record(number, without_nested_nulls(row))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{name}: cut off or damaged Parquet ({first_line(error)}). Export or download it again."
        ) from None


def without_nested_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """One schema serves all rows, so each tool call comes back with every other tool's arguments, null."""
    return {column: _without_nulls(cell) for column, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
