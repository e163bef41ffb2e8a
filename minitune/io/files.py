"""Small text and JSON files. Errors in those that users hand over name the place and the cause."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from minitune.errors import UserError


def read_start(path: Path) -> bytes:
    """A file's first bytes, once it is known to be readable and more than a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Relative paths start at {Path.cwd()}.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Name a readable file.") from None
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path}:1: this is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")
    return start


def encoding_of(path: Path) -> str:
    """UTF-8, unless a byte-order mark says otherwise. The codec returned drops the mark."""
    if read_start(path).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding=encoding_of(path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}:{error.lineno}: not valid JSON ({error.msg}). Mend the file, or download it again."
        ) from None
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object. Mend the file, or download it again.")
    return value


def cache_folder() -> Path:
    """Where prepared data is kept between runs."""
    chosen = os.environ.get("MINITUNE_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return user_cache.expanduser() / "minitune"
