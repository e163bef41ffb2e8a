"""Rows in memory -> lines of JSON, which are then read as any other data is.

A run writes them to a file. A generator is then consumed once, other processes can read what it gave, and the file's
name holds a hash of its contents, so the same rows meet the token cache again.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minitune.data.files.json_files import read_json_line
from minitune.data.files.record import WRITTEN_AS_TEXT, Record, as_plain_text, folded, is_turn
from minitune.data.images.files import as_data_url, is_pillow
from minitune.errors import UserError, first_line
from minitune.io.atomic import atomic_write

WRITTEN_ROWS = re.compile(r"(data|eval_data)-[0-9a-f]{16}\.rows\.jsonl")
ROW_EXAMPLE = '{"prompt": "2+2=", "completion": "4"}'


def records_of(rows: Iterable[Mapping[str, Any]], label: str) -> Iterator[Record]:
    for number, line in enumerate(_as_lines(rows, label), start=1):
        yield read_json_line(number, line.decode())


def write_rows(rows: Iterable[Mapping[str, Any]], label: str, folder: Path) -> Path:
    """`label` is the argument that the rows were given as, `data` or `eval_data`. Messages call row 3 `data:3`."""
    # The name is known only after the last row. Until then the file has one that no other process can choose.
    folder.mkdir(parents=True, exist_ok=True)
    unnamed = folder / f"{label}-{uuid.uuid4().hex}"
    digest = hashlib.sha256()
    with atomic_write(unnamed) as partial, partial.open("wb") as file:
        for line in _as_lines(rows, label):
            digest.update(line)
            file.write(line)
    return unnamed.replace(folder / f"{label}-{digest.hexdigest()[:16]}.rows.jsonl")


def copy_rows(source: Path, target: Path, columns: Collection[str] | None) -> None:
    """With only these columns, by their folded names, or with all."""
    target.parent.mkdir(exist_ok=True)
    with atomic_write(target) as partial, source.open("rb") as lines, partial.open("wb") as file:
        for line in lines:
            row = json.loads(line)
            kept = {name: cell for name, cell in row.items() if columns is None or folded(name) in columns}
            file.write(_as_line(kept, target.name))


def is_written_rows(path: str) -> bool:
    """Whether this is the path of a file that `write_rows` made."""
    return label_of(path) is not None


def label_of(path: str) -> str | None:
    """The label that `write_rows` was given for this file, or None for any other file."""
    match = WRITTEN_ROWS.fullmatch(Path(path).name)
    return match[1] if match else None


def _as_lines(rows: Iterable[Mapping[str, Any]], label: str) -> Iterator[bytes]:
    _check_is_rows(rows, label)
    features = getattr(rows, "features", None)  # as a datasets.Dataset has
    number = 0
    for number, row in enumerate(rows, start=1):
        if isinstance(features, Mapping) and isinstance(row, Mapping):
            row = {column: _without_added_nulls(cell, features.get(column)) for column, cell in row.items()}
        yield _as_line(row, f"{label}:{number}")
    if number == 0:
        raise UserError(f"{label}:1: there are no rows. Give at least one. A generator can be read only once.")


def _check_is_rows(rows: object, label: str) -> None:
    """Most of these can be iterated over, but give characters or the names of columns."""
    kinds = [kind.__name__ for kind in type(rows).__mro__]  # by name, since their libraries may not be installed
    if isinstance(rows, str | bytes | os.PathLike):
        setting = "data.eval" if label == "eval_data" else "data.train"
        problem = f"this is a text or a path, not rows. Give a list of dicts, or name the file in {setting}."
    elif "DatasetDict" in kinds or "IterableDatasetDict" in kinds:
        problem = 'this is a DatasetDict, which holds splits, not rows. Give one of them, as in dataset["train"].'
    elif isinstance(rows, Mapping):
        problem = f"this is one dict, not rows. Give a list with a dict for each row, such as [{ROW_EXAMPLE}]."
    elif "DataFrame" in kinds:
        problem = 'this is a DataFrame, not rows. Give frame.to_dict("records"), or in Polars, frame.to_dicts().'
    elif not isinstance(rows, Iterable) and not hasattr(rows, "__getitem__"):
        problem = f"this is of type {kinds[0]}, not rows. Give a list, a generator or another iterable of dicts."
    else:
        return
    raise UserError(f"{label}:1: {problem}")


def _as_line(row: object, source: str) -> bytes:
    if isinstance(row, list) and row and is_turn(row[0]):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise UserError(
            f"{source}: this row is of type {type(row).__name__}, not a dict. Make each row one, such as {ROW_EXAMPLE}."
        )
    cells = []
    for column, cell in row.items():
        try:
            cells.append(_as_json(str(column)) + b": " + _as_json(cell))
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(
                f"{source}: `{column}` holds what JSON cannot ({first_line(error)}). "
                "Make it text, a finite number, None, a list or a dict, or remove the column."
            ) from None
    return b"{" + b", ".join(cells) + b"}\n"


def _as_json(value: object) -> bytes:
    return json.dumps(_plain(value), ensure_ascii=False, allow_nan=False).encode()


def _plain(value: Any) -> Any:
    """The value that JSON would hold."""
    if value is None or isinstance(value, str | int):
        return value
    if is_pillow(value):
        return as_data_url(value)
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping) and isinstance(value.get("bytes"), bytes):  # an image, as `datasets` stores it
        return as_data_url(value["bytes"])
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]

    # An empty cell of pandas is NA, or else NaN or NaT, which do not equal themselves.
    if type(value).__name__ == "NAType" or (isinstance(value, (float, *WRITTEN_AS_TEXT)) and value != value):
        return None
    if isinstance(value, float):
        return value
    if isinstance(value, WRITTEN_AS_TEXT):
        return as_plain_text(value)

    if isinstance(value, np.generic | np.ndarray) and value.dtype.name in ("datetime64[ns]", "timedelta64[ns]"):
        # Python's times end at microseconds, so `tolist` would give a bare count of nanoseconds.
        value = value.astype(value.dtype.name.replace("[ns]", "[us]"))
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays, and tensors
        return _plain(value.tolist())
    raise TypeError(f"a value of type {type(value).__name__}")


def _without_added_nulls(value: Any, feature: Any) -> Any:
    """In Arrow, one schema serves all rows, so each tool call comes back with every other tool's arguments, null.

    `feature` is the value's type in `datasets`, if that is known. Its `Json` has no schema: those nulls are the user's.
    """
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: _without_added_nulls(item, fields.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_added_nulls(item, getattr(feature, "feature", None)) for item in value]
    return value
