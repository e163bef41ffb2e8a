"""A frozen matrix in 4 bits. minitune/ops/nf4.py explains the format.

It is a module, not a tensor, on purpose. Packed bytes that pass for a tensor can be copied somewhere
without their scales and multiplied as a [1, n] matrix. This cannot be multiplied at all until it is
dequantised, and wherever it goes, its shape and scales go with it.
"""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from minitune.ops import nf4
from minitune.ops.backend import Backend


class NF4Weight(nn.Module):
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
        blocks = -(-shape.numel() // nf4.BLOCK)
        sizes = (-(-shape.numel() // 2), 16, blocks, 256, -(-blocks // nf4.GROUP), 1)
        dtypes = (torch.uint8, torch.float32, torch.uint8, torch.float32, torch.float32, torch.float32)
        parts = (torch.empty(size, dtype=dtype, device="meta") for size, dtype in zip(sizes, dtypes, strict=True))
        return cls(nf4.NF4Parts(*parts), shape)

    @property
    def parts(self) -> nf4.NF4Parts:
        return nf4.NF4Parts(*(getattr(self, name) for name in nf4.NF4Parts._fields))

    def dequantize_into(self, out: Tensor, backend: Backend) -> Tensor:
        backend.pick("nf4", nf4.dequantize)(*self.parts, out.view(self.shape.numel()))
        return out

    def dequantize(self, dtype: torch.dtype, backend: Backend) -> Tensor:
        return self.dequantize_into(self.parts.packed.new_empty(self.shape, dtype=dtype), backend)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to(dtype)` and `.half()` come through here, and would round the scales. They leave bytes alone.
        return super()._apply(lambda part: fn(part.view(torch.uint8)).view(part.dtype), recurse)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}"
