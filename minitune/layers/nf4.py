"""A frozen matrix in 4 bits. minitune/ops/nf4.py explains the format.

It is a module, not a tensor, on purpose. Packed bytes that pass for a tensor can be copied somewhere
without their scales and multiplied as a [1, n] matrix. This cannot be multiplied at all until it is
dequantised, and wherever it goes, its shape and scales go with it.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.ops import nf4
from minitune.ops.backend import Backend
from minitune.ops.fused import nf4 as fused_nf4


class NF4Weight(nn.Module):
    """A quantised matrix: its packed codes, their scales, and its true shape."""

    def __init__(self, parts: nf4.NF4Parts, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        for name, part in parts._asdict().items():
            self.register_buffer(name, part)

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        return cls(nf4.quantize(weight), weight.shape)

    @classmethod
    def placeholder(cls, shape: torch.Size) -> Self:
        """The sizes of a quantised matrix, on the meta device."""
        n_blocks = math.ceil(shape.numel() / nf4.BLOCK)
        with torch.device("meta"):
            parts = nf4.NF4Parts(
                packed=torch.empty(math.ceil(shape.numel() / 2), dtype=torch.uint8),
                levels=torch.empty(16, dtype=torch.float32),
                scale_codes=torch.empty(n_blocks, dtype=torch.uint8),
                scale_levels=torch.empty(256, dtype=torch.float32),
                group_scales=torch.empty(math.ceil(n_blocks / nf4.GROUP), dtype=torch.float32),
                offset=torch.empty(1, dtype=torch.float32),
            )
        return cls(parts, shape)

    @property
    def parts(self) -> nf4.NF4Parts:
        return nf4.NF4Parts(*(getattr(self, name) for name in nf4.NF4Parts._fields))

    def dequantize(self, dtype: torch.dtype, backend: Backend) -> Tensor:
        out = self.parts.packed.new_empty(self.shape, dtype=dtype)
        self.dequantize_into(out, backend)
        return out

    def dequantize_into(self, out: Tensor, backend: Backend) -> None:
        flat = out.view(self.shape.numel())
        if backend.fuses("nf4"):
            kernel = backend.pick("nf4", fused_nf4.dequantize)
            kernel(*self.parts, flat)
        else:
            flat.copy_(nf4.dequantize(self.parts, len(flat)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to(dtype)` and `.half()` come through here, and would round the scales. They cast only floats, so each
        # part passes as bytes.
        return super()._apply(lambda part: fn(part.view(torch.uint8)).view(part.dtype), recurse)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}"


class Place(NamedTuple):
    """Where one part lies among a `FlatNF4`'s bytes."""

    start: int
    end: int
    dtype: torch.dtype


class FlatNF4(NF4Weight):
    """The same, with its parts end to end in one tensor, `words`. FSDP can shard that, and experts can stack it."""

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
    def placeholder(cls, shape: torch.Size) -> Self:
        n_bytes, places = _flat_layout(shape)
        return cls(torch.empty(n_bytes, dtype=torch.uint8, device="meta"), places, shape)

    @property
    def parts(self) -> nf4.NF4Parts:
        return self.parts_in(self.words)

    def parts_in(self, words: Tensor) -> nf4.NF4Parts:
        """`words` may be a stack of those of like matrices. Then each part has a row for each matrix."""
        data = words.view(torch.uint8)
        return nf4.NF4Parts(*(data[..., start:end].view(dtype) for start, end, dtype in self.places))


@cache  # a model may have tens of thousands of experts' matrices, in two shapes
def _flat_layout(shape: torch.Size) -> tuple[int, tuple[Place, ...]]:
    flat = FlatNF4.of(NF4Weight.placeholder(shape))
    return len(flat.words), flat.places
