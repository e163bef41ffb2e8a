"""Parquet and Arrow files -> records, a few hundred rows at a time. pyarrow reads both as batches with a schema."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from minitune.data.files.json_files import problem_in
from minitune.data.files.record import WRITTEN_AS_TEXT, Record, as_plain_text, folded
from minitune.data.files.text_files import open_bytes
from minitune.data.images.files import as_data_url
from minitune.errors import UserError, first_line

# Arrow has a layout for streams, which `datasets` writes, and one for files, which is also called Feather.
ARROW_FILE = b"ARROW1"
MAGIC = {b"PAR1\x15": "Parquet", b"\xff\xff\xff\xff": "Arrow", ARROW_FILE + b"\0\0": "Arrow"}
EXTENSIONS = {"parquet": "Parquet", "arrow": "Arrow"}
BATCH = 256  # rows

Decoder = Callable[[Any], Any]  # a value as pyarrow gives it, not null -> the value that JSON would hold


def table_format(path: Path, extension: str) -> str | None:
    """Parquet, Arrow, or None for any other file."""
    with open_bytes(path) as file:
        start = file.read(8)
    for magic, kind in MAGIC.items():
        if start.startswith(magic):
            return kind
    return EXTENSIONS.get(extension)


def read_table(path: Path, name: str, kind: str, usable_columns: Collection[str]) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        with open_bytes(path) as file:
            for batch in _parquet_batches(file) if kind == "Parquet" else _arrow_batches(file):
                decoders = {field.name: _decoder(field) for field in batch.schema}
                for row in batch.to_pylist():
                    number += 1
                    yield _record(number, row, decoders, usable_columns)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"{name}: cut off or damaged {kind} ({first_line(error)}). Export or download it again."
        ) from None


def whole_table(path: Path, kind: str) -> Any:
    """As pyarrow has it, with its own types."""
    import pyarrow

    with open_bytes(path) as file:
        return pyarrow.Table.from_batches(_parquet_batches(file) if kind == "Parquet" else _arrow_batches(file))


def _parquet_batches(file: IO[bytes]) -> Iterator[Any]:
    from pyarrow import parquet

    return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH, use_threads=False)


def _arrow_batches(file: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc

    is_stream = file.read(len(ARROW_FILE)) != ARROW_FILE
    file.seek(0)
    if is_stream:
        batches = ipc.open_stream(file)
    else:
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        batch.validate(full=True)  # pyarrow trusts the offsets in an Arrow file, and would crash on damaged ones
        for start in range(0, len(batch), BATCH):
            yield batch.slice(start, BATCH)


def _record(number: int, row: dict[str, Any], decoders: dict[str, Decoder | None], usable: Collection[str]) -> Record:
    for column, stored in row.items():
        try:
            row[column] = _apply(decoders[column], stored)
        except (ValueError, RecursionError) as error:
            if folded(column) in usable:  # an image, say, does no harm in a column that is not used
                return Record(number, {}, f"`{column}` is neither text nor valid JSON ({first_line(error)}). Mend it.")
    return Record(number, row)


def _decoder(field: Any) -> Decoder | None:
    """None if the values are right as they are, so that texts and long lists of ids cost nothing."""
    import pyarrow
    from pyarrow import types

    kind = field.type
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _decode_json
    if types.is_struct(kind) and {child.name for child in kind} == {"bytes", "path"}:  # as `datasets` has an image
        return lambda image: as_data_url(image["bytes"]) if image["bytes"] else image["path"]
    if types.is_struct(kind):
        decoders = {child.name: _decoder(child) for child in kind}
        # One schema serves all rows, so a null here is only the schema's.
        return lambda value: {key: _apply(decoders[key], item) for key, item in value.items() if item is not None}
    if types.is_map(kind):
        decode = _decoder(kind.item_field)
        return lambda pairs: {str(key): _apply(decode, item) for key, item in pairs}
    if hasattr(kind, "value_field"):  # any kind of list
        decode = _decoder(kind.value_field)
        return None if decode is None else lambda items: [_apply(decode, item) for item in items]
    if types.is_integer(kind) or types.is_floating(kind) or kind in (pyarrow.string(), pyarrow.large_string()):
        return None
    return _decode_scalar


def _apply(decode: Decoder | None, value: Any) -> Any:
    return value if decode is None or value is None else decode(value)


def _decode_json(text: str) -> Any:
    value = json.loads(text)
    problem = problem_in([value], text)
    if problem:
        raise ValueError(problem)
    return value


def _decode_scalar(value: Any) -> Any:
    if isinstance(value, bytes):  # some writers do not mark their text as text
        return value.decode()
    return as_plain_text(value) if isinstance(value, WRITTEN_AS_TEXT) else value
