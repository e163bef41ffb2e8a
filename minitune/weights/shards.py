"""A checkpoint's tensors, by name, from one safetensors file or from the shards that its index lists."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from minitune.errors import UserError, first_line
from minitune.files import read_json, read_start
from minitune.hub import ModelFiles

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]

    def read(self, name: str) -> Tensor:
        # The tensor is a view of the mapped file. Opening the file anew for each one lets its pages go
        # with the tensor; under one handle, the whole dense shard would end up in this process's memory.
        with _open(self.path) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def find_tensors(files: ModelFiles) -> dict[str, Stored]:
    """Downloads the weights if need be, and reads only their headers."""
    if single := files.find(SINGLE):  # as in transformers, it wins over an index left beside it
        return _contents(single)
    if not (index := files.find(INDEX)):
        raise files.lacks(f"{SINGLE} or {INDEX}")
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise UserError(f"{index}: weight_map does not map tensors to files. Download the file again.")
    # Only what the index lists is read: a folder may hold stale shards from an earlier save.
    shards = {shard: _contents(files.get(shard)) for shard in sorted(set(shard_of.values()))}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise UserError(
                f"{files.get(shard)}: {name} is missing, though {INDEX} lists it. Download the model again."
            )
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def _contents(path: Path) -> dict[str, Stored]:
    read_start(path)
    with _open(path) as file:
        return {name: Stored(path, tuple(file.get_slice(name).get_shape())) for name in file.keys()}  # noqa: SIM118


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise UserError(f"{path}: cut off or damaged ({first_line(error)}). Delete it and download it again.") from None
