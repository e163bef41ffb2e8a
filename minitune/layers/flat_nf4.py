"""An NF4 matrix whose parts lie in one tensor, for code that moves it whole: FSDP, and a stack of experts."""

from functools import cache
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.ops import nf4
from minitune.ops.nf4 import NF4Weight


class Place(NamedTuple):
    """Where one part lies among a `FlatNF4`'s bytes."""

    start: int
    end: int
    dtype: torch.dtype


class FlatNF4(NF4Weight):
    """An `NF4Weight` with its parts end to end in `words`."""

    words: Tensor

    def __init__(self, words: Tensor, places: tuple[Place, ...], shape: torch.Size) -> None:
        nn.Module.__init__(self)
        self.shape = shape
        self.places = places
        self.register_buffer("words", words)

    @staticmethod
    def of(weight: NF4Weight) -> "FlatNF4":
        if isinstance(weight, FlatNF4):
            return weight
        padded = []
        places = []
        start = 0
        for part in weight.parts:
            padded.append(F.pad(part.view(torch.uint8), (0, -part.nbytes % 16)))  # aligned, for wide loads
            places.append(Place(start, start + part.nbytes, part.dtype))
            start += len(padded[-1])
        return FlatNF4(torch.cat(padded), tuple(places), weight.shape)

    @classmethod
    def placeholder(cls, shape: torch.Size, block: int = nf4.BLOCK) -> Self:
        n_bytes, places = _flat_layout(shape, block)
        return cls(torch.empty(n_bytes, dtype=torch.uint8, device="meta"), places, shape)

    @property
    def parts(self) -> nf4.NF4Parts:
        return self.parts_in(self.words)

    def parts_in(self, words: Tensor) -> nf4.NF4Parts:
        """`words` may be a stack of those of like matrices. Then each part has a row for each matrix."""
        data = words.view(torch.uint8)
        return nf4.NF4Parts(*(data[..., start:end].view(dtype) for start, end, dtype in self.places))


@cache  # a model may have tens of thousands of experts' matrices, in two shapes
def _flat_layout(shape: torch.Size, block: int) -> tuple[int, tuple[Place, ...]]:
    flat = FlatNF4.of(NF4Weight.placeholder(shape, block))
    return len(flat.words), flat.places
