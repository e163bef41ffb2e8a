"""Examples on disk, mapped into memory as they are needed. A folder holds:

    tokens.bin   uint32, every example end to end. The top bit says that a token is supervised.
    index.bin    a row of INDEX for each example
    about.json   the format, the files' names, the notes, and which token ids occur

It is written under another name and then renamed, so a folder that exists is whole. Its name is a hash of
everything that decides the tokens, so it is never out of date, and deleting it loses nothing but time.
"""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from minitune.data.example import Example
from minitune.errors import UserError
from minitune.io.atomic import write_json
from minitune.io.files import read_json

FORMAT = 1
SUPERVISED = np.uint32(2**31)
INDEX = np.dtype(
    [("end", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("supervised", "<i4"), ("file", "<i4"), ("line", "<u4")]
)


class Examples(Sequence[Example]):
    """The examples of a cache folder, or those of them that `order` lists."""

    def __init__(self, folder: Path, order: NDArray[np.int64] | None = None) -> None:
        self.folder, self.order, self.about = folder, order, read_json(folder / "about.json")
        self.rows = np.memmap(folder / "index.bin", INDEX, "r", shape=self.about["examples"])
        self.tokens = np.memmap(folder / "tokens.bin", np.dtype("<u4"), "r", shape=int(self.rows["end"][-1]))

    def __len__(self) -> int:
        return len(self.rows if self.order is None else self.order)

    @overload
    def __getitem__(self, at: int) -> Example: ...
    @overload
    def __getitem__(self, at: slice) -> list[Example]: ...
    def __getitem__(self, at: int | slice) -> Example | list[Example]:
        if isinstance(at, slice):
            return [self[i] for i in range(len(self))[at]]
        end, _, length, _, file, line = self.rows[at if self.order is None else self.order[at]].item()
        stored = np.asarray(self.tokens[end - length : end])
        return Example(
            (stored & ~SUPERVISED).astype(np.int32), stored >= SUPERVISED, f"{self.about['files'][file]}:{line}"
        )

    def column(self, name: str) -> NDArray[Any]:
        """One field of INDEX, for every example."""
        return np.asarray(self.rows[name] if self.order is None else self.rows[name][self.order])


def open_cache(folder: Path) -> Examples | None:
    try:
        examples = Examples(folder)
    except (UserError, OSError, ValueError, KeyError):  # it is not there, or someone has cut a file short
        return None
    return examples if examples.about.get("format") == FORMAT else None


def write_cache(folder: Path, examples: Iterable[Example], finish: Callable[[int], dict[str, Any]]) -> Examples:
    """`finish` gets the number of examples, and returns more to keep in about.json. If it raises, nothing is kept."""
    for stale in folder.parent.glob("partial-*"):  # left by a process that was killed
        with suppress(OSError):
            if time.time() - (stale / "tokens.bin").stat().st_mtime > 24 * 3600:
                shutil.rmtree(stale)
    partial = Path(tempfile.mkdtemp(prefix="partial-", dir=folder.parent))
    try:
        about = _write_examples(partial, iter(examples))
        write_json(partial / "about.json", about | finish(about["examples"]))
        if folder.exists() and open_cache(folder) is None:
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # another process has written the same examples meanwhile
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Examples(folder)


def _write_examples(folder: Path, examples: Iterator[Example]) -> dict[str, Any]:
    files: dict[str, int] = {}
    read, written = set[int](), set[int]()
    count, end, largest = 0, 0, (-1, "")
    with (folder / "tokens.bin").open("wb") as tokens_file, (folder / "index.bin").open("wb") as index_file:
        while block := list(islice(examples, 256)):
            tokens, supervised = (
                np.concatenate([getattr(e, part) for e in block]) for part in ("tokens", "supervised")
            )
            stored = (tokens.astype("<u4") | supervised * SUPERVISED).tobytes()
            rows, at = [], 0
            for example in block:
                name, _, line = example.source.rpartition(":")
                digest = hashlib.blake2b(stored[4 * at : 4 * (at := at + len(example))], digest_size=8).digest()
                file = files.setdefault(name, len(files))
                rows.append((end + at, int.from_bytes(digest), len(example), example.n_supervised, file, int(line)))
            tokens_file.write(stored)
            index_file.write(np.array(rows, dtype=INDEX).tobytes())
            count, end = count + len(block), end + at

            if tokens.max() > largest[0]:
                largest = int(tokens.max()), max(block, key=lambda example: example.tokens.max()).source
            # A token is read if a loss depends on it: if a later token of its example is supervised.
            later = np.cumsum(supervised)
            is_read = np.repeat(later[np.cumsum([len(e) for e in block]) - 1], [len(e) for e in block]) > later
            read.update(np.flatnonzero(np.bincount(tokens[is_read])).tolist())
            written.update(np.flatnonzero(np.bincount(tokens[supervised])).tolist())
        for file_ in (tokens_file, index_file):
            file_.flush()
            os.fsync(file_.fileno())  # or a power cut could leave a folder with the right name and no contents
    ids = {"read": sorted(read), "written": sorted(written), "largest": largest}
    return {"format": FORMAT, "examples": count, "files": list(files)} | ids
