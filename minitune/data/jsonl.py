"""A JSONL file -> records. Each line is plain JSON: no schema is forced on the rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minitune.errors import UserError
from minitune.files import encoding_of

ONE_A_LINE = "Each line must be one whole JSON object."


class Record(NamedTuple):
    source: str  # file:line
    columns: dict[str, Any]


def read_jsonl(path: Path) -> Iterator[Record]:
    try:
        # Bytes that do not decode are let through, so that the error can name their line.
        with path.open(encoding=encoding_of(path), errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield Record(f"{path}:{number}", _parse(line, f"{path}:{number}"))
    except UnicodeDecodeError:
        raise UserError(f"{path}: this UTF-16 file is damaged. Save it again, as UTF-8.") from None


def _parse(line: str, source: str) -> dict[str, Any]:
    if "\0" in line or not _is_unicode(line):
        raise UserError(f"{source}: this is not UTF-8 text. Save the data as JSONL, in UTF-8.")
    try:
        value = json.loads(line.strip().lstrip("\ufeff"))  # files joined by `cat` have a mark at each seam
    except json.JSONDecodeError as error:
        raise UserError(f"{source}: not valid JSON ({error.msg}, column {error.colno}). {ONE_A_LINE}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{source}: this JSON nests too deeply, or has an endless number. Mend the line.") from None
    if not isinstance(value, dict):
        raise UserError(f"{source}: this line is JSON, but not an object. {ONE_A_LINE}")
    if "\\ud" in line.lower() and not _is_unicode(json.dumps(value, ensure_ascii=False)):
        raise UserError(f"{source}: a \\ud... escape is half of a character, as when an emoji is cut. Remove it.")
    return value


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
