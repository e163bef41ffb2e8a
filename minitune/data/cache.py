"""Examples on disk, mapped into memory as they are needed. A folder holds:

    tokens.bin    uint32, every example end to end. The top bit says that a token is supervised, and the next
                  that it begins a further branch.
    index.bin     a row of INDEX for each example
    numbers.bin   float64, [examples, numeric columns]
    prompts.bin   uint64, each example's prompts as hashes, by which a fraction is held out
    rows.bin      JSON, each example's row, if scorers will need it
    images.bin    JSON, the images that the tokens stand for, if there are any: see images/stored.py
    about.json    the files' and the numeric columns' names, the notes, and which token ids occur
    checksum      of those. A folder that the disk has damaged is made again.

It is written under another name and then renamed, so a folder that exists is whole. Its name is a hash of
everything that decides the examples, so it is never out of date, and deleting it loses nothing but time.
Of several processes that want the same folder, one writes it, and the others wait and then read it.
"""

import atexit
import copy
import functools
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from minitune.batch import Example
from minitune.data.held_out import prompt_groups
from minitune.data.images.stored import StoredImages, any_file_has_changed
from minitune.data.images.table import ImageTable
from minitune.data.messages import Row
from minitune.data.packing import Packing, Tree
from minitune.errors import logger
from minitune.image_ids import Ids, is_image, text_ids
from minitune.io.atomic import atomic_write, discard, write_json
from minitune.io.files import cache_folder, read_json

ENTRIES = "tokens"  # two folders, side by side in the cache
LOCKS = "locks"
PARTS = ("tokens.bin", "index.bin", "numbers.bin", "prompts.bin", "rows.bin", "images.bin")
CHECKSUM = "checksum"
TOKEN = np.dtype("<u4")
HASH = np.dtype("<u8")
NUMBER = np.dtype("<f8")
SUPERVISED = np.uint32(2**31)
NEW_BRANCH = np.uint32(2**30)
INDEX = np.dtype(
    [
        ("end", "<i8"),  # where its tokens end in tokens.bin
        ("prompts_end", "<i8"),  # the same, in prompts.bin
        ("row_end", "<i8"),  # and in rows.bin
        ("hash", "<u8"),  # of its tokens and their supervision
        ("length", "<i4"),
        ("longest", "<i4"),  # of its branches
        ("distinct", "<i4"),  # its tokens, if those that branches share count once
        ("supervised", "<i4"),  # how many of its tokens are
        ("file", "<i4"),  # a place in about.json's list
        ("line", "<u4"),
    ]
)
BLOCK = 256  # examples that are written at once
MOST_KINDS = 1000

Prepared = tuple[Example, list[int]]  # with its `prompt_hashes`


class Examples(Sequence[Example]):
    """The examples of a cache folder, or those of them that `order` lists."""

    def __init__(self, folder: Path, table: ImageTable | None = None) -> None:
        self.folder = folder
        listed = (folder / "images.bin").read_bytes()
        self.images = StoredImages.from_json(listed, table) if listed and table else None
        self.order: NDArray[np.int64] | None = None
        self.source_names: list[str] = []  # only if its sources are to be reported one by one
        self.about = read_json(folder / "about.json")
        self.entries = _mapped(folder / "index.bin", INDEX)
        self.tokens = _mapped(folder / "tokens.bin", TOKEN)
        self.number_names: list[str] = self.about["numbers"]
        self._numbers = _mapped(folder / "numbers.bin", NUMBER).reshape(len(self.entries), len(self.number_names))
        self._rows = _mapped(folder / "rows.bin", np.dtype(np.uint8))

    def at(self, places: NDArray[np.int64]) -> Self:
        """The examples at these places in the folder."""
        chosen = copy.copy(self)
        chosen.order = places
        return chosen

    def __len__(self) -> int:
        return len(self.entries if self.order is None else self.order)

    @overload
    def __getitem__(self, at: int) -> Example: ...
    @overload
    def __getitem__(self, at: slice) -> list[Example]: ...
    def __getitem__(self, at: int | slice) -> Example | list[Example]:
        if isinstance(at, slice):
            return [self[i] for i in range(len(self))[at]]
        place = range(len(self.entries))[at] if self.order is None else self.order[at]
        end, _, row_end, _, length, longest, _, _, file, line = self.entries[place].item()
        row = self._rows[self.entries["row_end"][place - 1] if place else 0 : row_end].tobytes()
        stored = np.asarray(self.tokens[end - length : end])
        tokens = (stored & ~(SUPERVISED | NEW_BRANCH)).astype(np.int32)
        cuts = np.flatnonzero(stored & NEW_BRANCH).tolist() if longest < length else []
        if self.images:
            tokens = np.concatenate([self.images.with_ids(branch) for branch in np.split(tokens, cuts)])
        return Example(
            tokens=tokens,
            supervised=stored >= SUPERVISED,
            source=f"{self.about['files'][file]}:{line}",
            columns=dict(zip(self.number_names, self._numbers[place].tolist(), strict=True)),
            cuts=tuple(cuts),
            row=Row.from_json(row) if row else None,
        )

    @property
    def form(self) -> str:
        """What the rows were read as: one of `ROW_FORMS`."""
        return str(self.about["form"])

    def column(self, name: str) -> NDArray[Any]:
        """One field of INDEX, for every example."""
        return self._chosen(self.entries[name])

    def numbers(self, name: str) -> NDArray[np.float64]:
        """`example.columns[name]`, for every example."""
        return self._chosen(self._numbers[:, self.number_names.index(name)])

    def places(self) -> NDArray[np.int64]:
        """Where in the folder each example is."""
        return np.arange(len(self.entries)) if self.order is None else self.order

    def prompt_groups(self) -> NDArray[np.uint64]:
        """For each example of the folder. Those that have the same number are held out together."""
        return prompt_groups(_mapped(self.folder / "prompts.bin", HASH), self.entries["prompts_end"])

    def source_numbers(self) -> NDArray[np.int64]:
        """For each example, its source's place in the config's list."""
        ends = np.cumsum(self.about["source_sizes"])  # a folder has one source after another
        return np.searchsorted(ends, self.places(), side="right")

    def by_source(self) -> dict[str, Self]:
        """Those of each of `source_names` that has any."""
        numbers = self.source_numbers()
        parts = {name: self.at(self.places()[numbers == number]) for number, name in enumerate(self.source_names)}
        return {name: part for name, part in parts.items() if part}

    def one_of_each_kind(self) -> list[Example]:
        """Between them, their rows have every column, and an expected answer if any row has one."""
        return self.at(np.array(self.about["kinds"], dtype=np.int64))[:]

    def _chosen(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values if self.order is None else values[self.order])


def _mapped(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)  # an empty file cannot be mapped


def entry_folder(key: str) -> Path:
    """Where the examples with this key are, or will be."""
    root = cache_folder()
    if not _can_write(root / ENTRIES) or not _can_write(root / LOCKS):
        logger.warning(
            f"{root / ENTRIES} cannot be written, so the tokens are not kept for the next run. "
            "Set MINITUNE_CACHE to keep them."
        )
        root = Path(tempfile.mkdtemp(prefix="minitune-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        (root / ENTRIES).mkdir()
        (root / LOCKS).mkdir()
    return root / ENTRIES / key


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def open_cache(folder: Path, table: ImageTable | None = None) -> Examples | None:
    """None if it is not there, or is not what was written, or if an image's file has changed."""
    is_usable = _is_intact(folder) and not any_file_has_changed((folder / "images.bin").read_bytes())
    return Examples(folder, table) if is_usable else None


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    crc = 0
    for name in (*PARTS, "about.json"):
        with (folder / name).open("rb") as file:
            for chunk in iter(functools.partial(file.read, 2**20), b""):
                crc = zlib.crc32(chunk, crc)
    return b"%08x" % crc


def write_cache(
    folder: Path,
    examples: Iterable[Prepared],
    number_names: list[str],
    finish: Callable[[int], dict[str, Any]],
    table: ImageTable | None = None,
) -> Examples:
    """`finish` gets the number of examples, and returns more to keep in about.json. If it raises, nothing is kept."""
    _remove_abandoned(folder.parent)
    with _only_writer(folder):
        written_meanwhile = open_cache(folder, table)
        if written_meanwhile is not None:
            return written_meanwhile
        if folder.exists() and not _is_intact(folder):
            logger.warning(f"The token cache in {folder} is damaged. Making it again.")
        with atomic_write(folder) as new, table.numbering_for_a_while() if table else nullcontext():
            new.mkdir(mode=0o700)  # the tokens are the user's data
            about = _write_examples(new, iter(examples), number_names, table)
            about |= finish(about["examples"])
            write_json(new / "about.json", about)
            (new / CHECKSUM).write_bytes(_checksum(new))
    return Examples(folder, table)


def _lock(folder: Path) -> FileLock:
    """Held by the process that writes this folder. The system lets go of it if that process is killed."""
    return FileLock(folder.parent.with_name(LOCKS) / f"{folder.name}.lock")


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    lock = _lock(folder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Another process is tokenising the same data. Waiting for it.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _remove_abandoned(parent: Path) -> None:
    """A half-written folder whose lock is free was left by a process that was killed."""
    for partial in parent.glob("*.partial"):
        entry = parent / partial.name.partition(".")[0]
        with suppress(Timeout, OSError), _lock(entry).acquire(blocking=False):
            discard(partial)


def _write_examples(
    folder: Path, examples: Iterator[Prepared], number_names: list[str], table: ImageTable | None
) -> dict[str, Any]:
    """Writes the .bin files, and returns what about.json must say of them."""
    files: dict[str, int] = {}  # a file's name -> its place in the list
    kinds: dict[object, int] = {}  # the first example of each
    usage = TokenUsage()
    images = StoredImages(table) if table else None
    count = 0
    ends = [0, 0, 0]  # of the tokens, the prompts and the rows
    with ExitStack() as stack:
        tokens_file, index_file, numbers_file, prompts_file, rows_file, images_file = (
            stack.enter_context((folder / name).open("wb")) for name in PARTS
        )
        while block := list(islice(examples, BLOCK)):
            index = []
            numbers = []
            for example, prompts in block:
                stored, digest = _as_stored(example, images)
                ends[0] += tokens_file.write(stored) // TOKEN.itemsize
                ends[1] += prompts_file.write(np.array(prompts or [digest], HASH).tobytes()) // HASH.itemsize
                if example.row is not None:
                    ends[2] += rows_file.write(example.row.as_json().encode())
                    if len(kinds) < MOST_KINDS:
                        kinds.setdefault((*example.row.columns, example.row.expected is None), count)
                file_name, _, line = example.source.rpartition(":")
                file = files.setdefault(file_name, len(files))
                index.append(
                    (*ends, digest, len(example), *_tree_sizes(example), example.n_supervised, file, int(line))
                )
                numbers.append([example.columns[name] for name in number_names])
                count += 1
            index_file.write(np.array(index, INDEX).tobytes())
            numbers_file.write(np.array(numbers, NUMBER).tobytes())
            usage.add([branch for example, _ in block for branch in (example.branches if example.cuts else [example])])
        if images and images.table.versions:
            images_file.write(images.as_json())

    return {
        "examples": count,
        "files": list(files),
        "numbers": number_names,
        "kinds": list(kinds.values()),
        "read": sorted(usage.read),
        "written": sorted(usage.written),
        "largest": (usage.largest, usage.largest_source),
    }


def _as_stored(example: Example, images: StoredImages | None) -> tuple[bytes, int]:
    """Its bytes, and a hash of them. In that, an image counts by its contents, wherever it is in the folder's list."""
    stored = hashed = _as_bytes(example, example.tokens)
    if images and is_image(example.tokens).any():
        tokens, keys = images.to_store(example.tokens)
        stored = _as_bytes(example, tokens)
        hashed = _as_bytes(example, text_ids(example.tokens)) + keys
    return stored, int.from_bytes(hashlib.blake2b(hashed, digest_size=8).digest())


def _as_bytes(example: Example, tokens: Ids) -> bytes:
    stored = tokens.astype(TOKEN) | example.supervised * SUPERVISED
    for cut in example.cuts:
        stored[cut] |= NEW_BRANCH
    return stored.tobytes()


def _tree_sizes(example: Example) -> tuple[int, int]:
    """Its `longest` and `distinct`."""
    if not example.cuts:
        return len(example), len(example)
    return max(map(len, example.branches)), Tree(example, Packing(share=True)).n_tokens


class TokenUsage:
    """Which token ids the examples have. It tells which added tokens need training, and whether all fit the model."""

    def __init__(self) -> None:
        self.read: set[int] = set()  # those that a loss depends on: a later token of their example is supervised
        self.written: set[int] = set()  # those that are supervised
        self.largest = -1
        self.largest_source = ""

    def add(self, block: list[Example]) -> None:
        # NumPy is called once for the block: for each example, the calls would cost more than the work.
        tokens = text_ids(np.concatenate([example.tokens for example in block]))
        supervised = np.concatenate([example.supervised for example in block])
        lengths = [len(example) for example in block]

        targets_so_far = np.cumsum(supervised)  # [tokens]
        last_positions = np.cumsum(lengths) - 1  # [examples]
        targets_at_examples_end = np.repeat(targets_so_far[last_positions], lengths)  # [tokens]
        has_later_target = targets_at_examples_end > targets_so_far
        self.read.update(_distinct(tokens[has_later_target]))
        self.written.update(_distinct(tokens[supervised]))

        largest = int(tokens.max())
        if largest > self.largest:
            self.largest = largest
            self.largest_source = next(example.source for example in block if largest in example.tokens)


def _distinct(ids: Ids) -> list[int]:
    """Counting is quicker than the sort in `np.unique`."""
    return np.flatnonzero(np.bincount(ids)).tolist()
