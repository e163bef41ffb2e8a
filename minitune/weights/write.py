"""Tensors -> safetensors files, one tensor at a time.

The format is a JSON header, which gives each tensor's type, shape and place, and then their bytes. The header
follows from the shapes alone, so it can go first, and each tensor is fetched only when its turn comes. The
safetensors library wants a whole file's tensors in memory at once, which under FSDP no rank may have.
"""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from minitune.distributed.ranks import full_tensor
from minitune.errors import RunError
from minitune.io.atomic import write_json
from minitune.weights.rounding import Weights
from minitune.weights.shards import INDEX, SINGLE

METADATA = {"format": "pt", "minitune_format": "1"}
SHARD_BYTES = 4 * 2**30
TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class LazyTensors(NamedTuple):
    """Tensors whose shapes and types are known, and whose values are made only when they are asked for."""

    slots: dict[str, Tensor]  # on the meta device
    fetch: Callable[[str], Tensor]

    @classmethod
    def of(cls, tensors: dict[str, Tensor], dtype: torch.dtype) -> Self:
        """What was trained is saved as `dtype`, and what was not, such as V3's selection bias, as it is."""
        slots = {}
        for key, tensor in tensors.items():
            saved_type = dtype if tensor.requires_grad else tensor.dtype
            slots[key] = torch.empty(tensor.shape, dtype=saved_type, device="meta")

        def fetch(key: str) -> Tensor:
            whole = full_tensor(tensors[key].detach())
            if whole.dtype == torch.float32 and slots[key].itemsize < whole.itemsize:
                return Weights(whole.cpu(), base=None).rounded(dtype, key)
            return whole

        return cls(slots, fetch)

    def renamed(self, new_name: Callable[[str], str]) -> "LazyTensors":
        old_names = {new_name(key): key for key in self.slots}
        return LazyTensors(
            {new: self.slots[old] for new, old in old_names.items()}, lambda new: self.fetch(old_names[new])
        )


def write_files(
    folder: Path | None,
    slots: dict[str, Tensor],
    fetch: Callable[[str], Tensor],
    name: str | None = None,
    metadata: dict[str, str] | None = None,
) -> None:
    """`slots` give the shapes and types. They go in one file called `name`, or else in a model's usual shards.

    Fetching may be a gather, which every rank must join in the same order. Ranks with no `folder` do only that.
    """
    shards = {name: slots} if name else _split_into_shards(slots)
    files = {filename: _widest_type_first(contents) for filename, contents in shards.items()}
    tensors = (fetch(key) for contents in files.values() for key in contents)
    if folder is None:
        deque(tensors, maxlen=0)
        return
    try:
        for filename, contents in files.items():
            _write_file(folder / filename, contents, tensors, METADATA | (metadata or {}))
    except OSError:
        if torch.distributed.is_initialized():  # the other ranks must not be left waiting
            deque(tensors, maxlen=0)
        raise
    if len(files) > 1:
        _write_index(folder / INDEX, files)


def _split_into_shards(slots: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The slots of each file, under the names that transformers looks for."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, slot in slots.items():
        if shards[-1] and size + slot.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][key] = slot
        size += slot.nbytes
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, start=1)}


def _widest_type_first(slots: dict[str, Tensor]) -> dict[str, Tensor]:
    """In this order, each tensor starts at a multiple of its own element's size."""
    keys = sorted(slots, key=lambda key: slots[key].itemsize, reverse=True)
    return {key: slots[key] for key in keys}


def _write_index(path: Path, files: dict[str, dict[str, Tensor]]) -> None:
    shard_of = {}
    total_size = 0
    for filename, slots in files.items():
        for key, slot in slots.items():
            shard_of[key] = filename
            total_size += slot.nbytes
    write_json(path, {"metadata": {"total_size": total_size}, "weight_map": shard_of})


def _write_file(path: Path, slots: dict[str, Tensor], tensors: Iterator[Tensor], metadata: dict[str, str]) -> None:
    header = _header(slots, metadata)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little"))
        file.write(header)
        for key, slot in slots.items():
            values = next(tensors).to("cpu", slot.dtype)
            if slot.dtype == torch.float16 and not values.isfinite().all():
                raise RunError(f"{key} is not finite in fp16, so it is not saved. Lower train.lr, or use bf16 or fp32.")
            file.write(_bytes_of(values, slot))


def _header(slots: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for key, slot in slots.items():
        end = start + slot.nbytes
        entries[key] = {"dtype": TYPES[slot.dtype], "shape": slot.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    aligned_length = 8 * math.ceil(len(text) / 8)
    return text.ljust(aligned_length)  # with spaces, so that the tensors after it are aligned


def _bytes_of(tensor: Tensor, slot: Tensor) -> memoryview:
    values = tensor.reshape(slot.numel())
    if values.stride(0) != 1:  # `contiguous()` would pass a tensor of one value or none, whatever its stride
        values = values.clone(memory_format=torch.contiguous_format)
    return values.view(torch.uint8).numpy().data
