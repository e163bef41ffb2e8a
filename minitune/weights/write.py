"""Tensors -> safetensors files, one tensor at a time.

The format is a JSON header, which gives each tensor's type, shape and place, and then their bytes. The header
follows from the shapes alone, so it can go first, and each tensor is fetched only when its turn comes. The
safetensors library wants a whole file's tensors in memory at once, which under FSDP no rank may have.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from minitune.distributed.ranks import full_tensor
from minitune.io.atomic import write_json
from minitune.weights.shards import INDEX, SINGLE

METADATA = {"format": "pt", "minitune_format": "1"}
SHARD_BYTES = 4 * 2**30
TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int8: "I8", torch.uint8: "U8"}


def write_tensors(folder: Path | None, tensors: dict[str, Tensor], dtype: torch.dtype, name: str | None = None) -> None:
    """What was trained is saved as `dtype`, and what was not, such as V3's selection bias, as it is.

    Ranks with no `folder` write nothing, and only help to gather.
    """
    types = {key: dtype if x.requires_grad else x.dtype for key, x in tensors.items()}
    slots = {key: torch.empty(x.shape, dtype=types[key], device="meta") for key, x in tensors.items()}
    write_files(folder, slots, lambda key: full_tensor(tensors[key].detach()), name)


def write_files(
    folder: Path | None, slots: dict[str, Tensor], fetch: Callable[[str], Tensor], name: str | None = None
) -> None:
    """`slots` give the shapes and types. They go in one file called `name`, or else in a model's usual shards."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, slot in slots.items():
        if shards[-1] and size + slot.nbytes > SHARD_BYTES and name is None:
            shards, size = [*shards, {}], 0
        shards[-1][key] = slot
        size += slot.nbytes

    shard_of: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        filename = (name or SINGLE) if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard_of |= dict.fromkeys(shard, filename)
        shard = dict(sorted(shard.items(), key=lambda item: -item[1].itemsize))  # so that each is aligned
        if folder is None:
            for key in shard:
                fetch(key)
        else:
            _write_file(folder / filename, shard, fetch)
    if folder and len(shards) > 1:
        total = sum(slot.nbytes for slot in slots.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": shard_of})


def _write_file(path: Path, slots: dict[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
    header: dict[str, object] = {"__metadata__": METADATA}
    at = 0
    for key, slot in slots.items():
        header[key] = {"dtype": TYPES[slot.dtype], "shape": slot.shape, "data_offsets": [at, at := at + slot.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, slot in slots.items():
            file.write(fetch(key).to("cpu", slot.dtype).reshape(slot.numel()).view(torch.uint8).numpy().data)
