"""A checkpoint's raw tensors, by name: from safetensors or old `.bin` files, whole or in shards.

A shard is downloaded when one of its tensors is first asked about, so those with nothing we need never are.
"""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minitune.errors import UserError, first_line
from minitune.io.files import read_json, read_start
from minitune.io.hub import ModelFiles

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# In transformers' order, which matters in a folder that has been saved to more than once.
MODEL_FILES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
AGAIN = "Delete it and download it again."
MANY_TENSORS = 500  # in one file, whose header then takes longer to parse than a tensor does to read
MOST_MAPPED = 2**28  # bytes that are read from such a file before it is opened anew


class Shards:
    """The files that hold a checkpoint's tensors, and which tensor is in which."""

    def __init__(self, files: ModelFiles, candidates: tuple[str, ...] = MODEL_FILES) -> None:
        self.files = files
        self._shapes: dict[str, dict[str, tuple[int, ...]]] = {}  # by shard, and then by tensor
        self._kept_open: _OpenFile | _Pickle | None = None  # a pickle, or a file with many tensors
        self.origin = _find_first(files, candidates)  # an index, or the only shard
        if self.origin.suffix == ".json":
            self.shard_of = _read_index(self.origin)
        else:
            self.shard_of = dict.fromkeys(self._shapes_in(self.origin.name), self.origin.name)

    def __contains__(self, name: str) -> bool:
        return name in self.shard_of

    def path(self, name: str) -> Path:
        return self.files.folder / self.shard_of[name]

    def shape(self, name: str) -> tuple[int, ...]:
        shapes = self._shapes_in(self.shard_of[name])
        if name not in shapes:
            raise UserError(f"{self.path(name)}: {name} is missing, though {self.origin.name} lists it. {AGAIN}")
        return shapes[name]

    def read(self, name: str) -> Tensor:
        self.shape(name)  # fetches the shard, and checks that the tensor is in it
        return self._open(self.path(name), len(self._shapes_in(self.shard_of[name]))).read(name)

    def _open(self, path: Path, n_tensors: int) -> "_OpenFile | _Pickle":
        # A tensor is a view of the mapped file. Opening the file anew for each one lets its pages go
        # with the tensor; under one handle, the whole dense shard would end up in this process's memory.
        file = self._kept_open
        if file is None or file.path != path or file.bytes_read > MOST_MAPPED:
            self._kept_open = file = None  # before the next is read
            file = _OpenFile(path) if path.suffix == ".safetensors" else _Pickle(path)
        if n_tensors > MANY_TENSORS or isinstance(file, _Pickle):
            self._kept_open = file
        return file

    def _shapes_in(self, shard: str) -> dict[str, tuple[int, ...]]:
        if shard not in self._shapes:
            self._shapes[shard] = self._read_shapes(self.files.get(shard))
        return self._shapes[shard]

    def _read_shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        read_start(path)  # refuses a Git LFS pointer as such, and not as a damaged file
        file = self._open(path, n_tensors=0)
        if isinstance(file, _Pickle):
            return {name: tuple(tensor.shape) for name, tensor in file.tensors.items()}
        names = file.handle.keys()
        return {name: tuple(file.handle.get_slice(name).get_shape()) for name in names}


class _Pickle:
    """A file from `torch.save`. Opening it builds every tensor, so that is not done for each."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes_read = 0
        self.is_mapped = zipfile.is_zipfile(path)  # not those from before torch 1.6, which are read whole
        try:
            # A pickle is a program. `weights_only` refuses to run any but the parts that build tensors.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=self.is_mapped)
        except Exception as error:  # what a damaged pickle raises depends on where it breaks
            if "not in the zipfile format" in str(error):
                raise UserError(
                    f"{path}: this file is damaged, or is from before torch 1.6, which torch {torch.__version__} "
                    "cannot read safely. Choose a model in safetensors, or install torch 2.13."
                ) from None
            problem = "cut off or damaged"
            if "GLOBAL" in str(error):
                problem = "holds more than tensors, and is not safe to load"
            raise UserError(f"{path}: {problem}. Download it again, or choose a model in safetensors.") from None
        if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise UserError(f"{path}: expected tensors by name. Name a model in Hugging Face's format.")
        self.tensors: dict[str, Tensor] = tensors

    def read(self, name: str) -> Tensor:
        self.bytes_read += self.tensors[name].nbytes if self.is_mapped else 0
        return self.tensors[name]


def read_metadata(path: Path) -> dict[str, str]:
    return dict(_OpenFile(path).handle.metadata() or {}) if path.suffix == ".safetensors" else {}


def _find_first(files: ModelFiles, candidates: tuple[str, ...]) -> Path:
    for candidate in candidates:
        path = files.find(candidate)
        if path is not None:
            return path
    single_files = [name for name in candidates if not name.endswith(".json")]
    raise files.lacks(" or ".join(single_files))


def _read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard. Only what the index lists is read: a folder may hold stale shards from an earlier save."""
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise UserError(f"{path}: weight_map does not map tensors to files. {AGAIN}")
    return shard_of


class _OpenFile:
    """A mapped safetensors file. It closes when it and the tensors that were read from it are let go."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes_read = 0
        with _naming_damage(path):
            self.handle: Any = safe_open(path, framework="pt")

    def read(self, name: str) -> Tensor:
        with _naming_damage(self.path):
            tensor: Tensor = self.handle.get_tensor(name)
        self.bytes_read += tensor.nbytes
        return tensor


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise UserError(f"{path}: cut off or damaged ({first_line(error)}). {AGAIN}") from None
