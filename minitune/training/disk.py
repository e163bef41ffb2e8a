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
    partial = _partial(path)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        for written in (*partial.iterdir(), partial):
            flush(written)
        if path.exists():
            shutil.rmtree(path)  # a checkpoint that was found damaged, or an export to overwrite
        partial.rename(path)
        flush(path.parent)
    except OSError as error:
        raise RunError(
            f"{path} cannot be written ({first_line(error)}). Free some disk space, and run the same command "
            "again. A run carries on from its last whole checkpoint, if there is one."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def discard(path: Path) -> None:
    if path.exists() and path.suffix != ".partial":
        shutil.rmtree(_partial(path), ignore_errors=True)
        path = path.rename(_partial(path))
    shutil.rmtree(path, ignore_errors=True)


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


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
