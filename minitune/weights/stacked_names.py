"""Files have each expert's adapter apart, and its optimizer's state too, even if they are stacked in memory.

So a run can go on with any hardware or layout. A key is a parameter's name, or `<parameter>:<part of its state>`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from minitune.layers.stacked_lora import StackedLoRA
from minitune.models.decoder import Decoder
from minitune.weights.write import LazyTensors


class StackedNames:
    """Goes between the keys in memory and those on disk. See minitune/layers/stacked_lora.py."""

    def __init__(self, model: Decoder, name_of: Callable[[str, str], str] = "{}.lora.{}".format) -> None:
        """`name_of` takes a layer and a part of its adapter."""
        layers = {lora: layer for layer, lora in model.loras().items()}
        self.on_disk: dict[str, list[str]] = {}  # for each stacked parameter, its experts' names
        for lora, layer in layers.items():
            if isinstance(lora, StackedLoRA) and lora.index == 0:
                for part in "AB":
                    self.on_disk[name_of(layer, f"all_{part}")] = [name_of(layers[one], part) for one in lora.stack]
        self.in_memory = {name: stacked for stacked, names in self.on_disk.items() for name in names}

    def split(self, tensors: LazyTensors) -> LazyTensors:
        """Each expert gets its own rows. A number, such as the count of steps, is the same for them all."""
        slots = {}
        places: dict[str, tuple[str, int, int]] = {}  # each piece's stack, its place there, and how many that has
        for key, slot in tensors.slots.items():
            owner, colon, part = key.partition(":")
            if owner not in self.on_disk:
                slots[key] = slot
                continue
            names = self.on_disk[owner]
            piece = _piece(slot, 0, len(names))
            for index, name in enumerate(names):
                slots[name + colon + part] = piece
                places[name + colon + part] = (key, index, len(names))

        fetch_stack = lru_cache(maxsize=1)(tensors.fetch)  # under FSDP it is a gather. Its pieces are fetched in a row.

        def fetch(key: str) -> Tensor:
            if key not in places:
                return tensors.fetch(key)
            stack, index, count = places[key]
            return _piece(fetch_stack(stack), index, count)

        return LazyTensors(slots, fetch)

    def join(self, stored: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The other way. Each stack is given as soon as all its pieces have been read."""
        waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in stored:
            name, colon, part = key.partition(":")
            if name not in self.in_memory:
                yield key, tensor
                continue
            owner = self.in_memory[name]
            whole_key = owner + colon + part
            waiting[whole_key][name] = tensor
            if len(waiting[whole_key]) == len(self.on_disk[owner]):
                pieces = waiting.pop(whole_key)
                yield whole_key, torch.cat([pieces[one] for one in self.on_disk[owner]]) if tensor.ndim else tensor


def _piece(stack: Tensor, index: int, count: int) -> Tensor:
    return stack.unflatten(0, (count, -1))[index] if stack.ndim else stack
