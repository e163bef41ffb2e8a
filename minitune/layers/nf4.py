"""A frozen matrix in 4 bits. minitune/ops/nf4.py explains the format.

It is a module, not a tensor, on purpose. Packed bytes that pass for a tensor can be copied somewhere
without their scales and multiplied as a [1, n] matrix. This cannot be multiplied at all until it is
dequantised, and wherever it goes, its shape and scales go with it.
"""

import math
from collections.abc import Callable
from typing import Self

import torch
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
    def placeholder(cls, shape: torch.Size, block: int = nf4.BLOCK) -> Self:
        """The sizes of a quantised matrix, on the meta device."""
        n_blocks = math.ceil(shape.numel() / block)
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
        return nf4.NF4Parts._make(map(self._buffers.get, nf4.NF4Parts._fields))  # `getattr` is slow on a module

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
