"""Files and folders that are whole or absent, whenever the process is killed: only a rename gives one its name."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from minitune.errors import RunError, first_line

# Whatever ends in this is ours to delete. A plain `.partial` may be the user's, or another program's.
PARTIAL = ".minitune.partial"


class WriteError(RunError):
    """A checkpoint or a result could not be written."""


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields an unused path. The file or folder that is made there replaces `path`, once it is on the disk."""
    partial = _partial(path)
    replaced = _partial(partial)
    try:
        _remove(partial)  # left by a process that was killed
        _remove(replaced)
        yield partial
        for written in (*partial.rglob("*"), partial):
            flush(written)
        if partial.is_dir() and path.is_dir():  # a rename replaces a file, but not a folder with contents
            path.rename(replaced)
        partial.replace(path)
        flush(path.parent)
    finally:
        _remove(partial)
        _remove(replaced)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """`atomic_write` for a checkpoint or a result. Yields an empty folder."""
    try:
        with atomic_write(path) as partial:
            partial.mkdir(parents=True)
            yield partial
    except OSError as error:
        raise WriteError(
            f"{path} cannot be written ({first_line(error)}). {remedy(error)}, and run the same command "
            "again. A run carries on from its last whole checkpoint, if there is one."
        ) from None


def remedy(error: OSError) -> str:
    """What to do about a write that failed, as the start of a sentence."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some disk space"
    return "Make sure that it can be"


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def discard(folder: Path) -> None:
    """Deletes a folder. It loses its name first, so that a half-deleted one is never taken for whole."""
    if folder.exists() and folder.suffix != ".partial":
        _remove(_partial(folder))
        folder = folder.rename(_partial(folder))
    _remove(folder)


def flush(path: Path) -> None:
    """From the system's cache to the disk, so that a power cut cannot undo it."""
    if os.name == "nt":  # it cannot open a folder, or flush a file that is open only for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems refuse this for a folder
            raise
    finally:
        os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
