"""A checkpoint has each expert's adapter apart, and its optimizer's state too, even if they are stacked in memory.

So a run can go on with any hardware or layout. A key is a parameter's name, or `<parameter>:<part of its state>`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from minitune.layers.stacked_lora import StackedLoRA
from minitune.models.decoder import Decoder


class StackedNames:
    """Goes between the keys in memory and those on disk. See minitune/layers/stacked_lora.py."""

    def __init__(self, model: Decoder) -> None:
        layers = {lora: layer for layer, lora in model.loras().items()}
        self.on_disk: dict[str, list[str]] = {}  # for each stacked parameter, its experts' names
        for lora, layer in layers.items():
            if isinstance(lora, StackedLoRA) and lora.index == 0:
                for matrix in "AB":
                    self.on_disk[f"{layer}.lora.all_{matrix}"] = [f"{layers[one]}.lora.{matrix}" for one in lora.stack]
        self.in_memory = {name: stacked for stacked, names in self.on_disk.items() for name in names}

    def split(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each expert gets its own rows. A number, such as the count of steps, is the same for them all."""
        apart = {}
        for key, tensor in tensors.items():
            owner, colon, part = key.partition(":")
            if owner not in self.on_disk:
                apart[key] = tensor
                continue
            names = self.on_disk[owner]
            pieces = tensor.chunk(len(names)) if tensor.ndim else [tensor] * len(names)
            apart |= {name + colon + part: piece for name, piece in zip(names, pieces, strict=True)}
        return apart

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
