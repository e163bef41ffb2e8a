"""Folders that are whole or absent, whenever the process is killed: only a rename ever gives one its name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minitune.errors import RunError, first_line


@contextmanager
def written_whole(path: Path, writes: bool = True) -> Iterator[Path | None]:
    """Yields an empty folder, which becomes `path` once it is on the disk. A rank that does not write gets None."""
    if not writes:
        yield None
        return
    partial = path.with_suffix(".partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        for written in (*partial.iterdir(), partial):
            flush(written)
        if path.exists():
            shutil.rmtree(path)  # a checkpoint that was found damaged
        partial.rename(path)
        flush(path.parent)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise RunError(
            f"{path} cannot be written ({first_line(error)}). Free some disk space, and run the same command "
            "again: it carries on from the last whole checkpoint, if there is one."
        ) from None


def discard(path: Path) -> None:
    if path.exists() and path.suffix != ".partial":
        shutil.rmtree(path.with_suffix(".partial"), ignore_errors=True)
        path = path.rename(path.with_suffix(".partial"))
    shutil.rmtree(path, ignore_errors=True)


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
