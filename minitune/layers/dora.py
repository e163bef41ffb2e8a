"""DoRA learns the length of each row of a matrix apart from its direction (Liu et al., 2024).

    W' = gain * (W + scale B A)        gain = magnitude / |W + scale B A|, one number for each row

The magnitudes start as the lengths of W's rows, so every gain starts at 1. As in the paper and in PEFT, the length
counts as a constant in backward. So no matrix of W's size is kept, and a 4-bit model stays 4-bit.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.linear import Linear, fused_linears
from minitune.layers.lora import LoRA
from minitune.ops.edits import reference

CHUNK_WEIGHTS = 2**24  # so many weights are in fp32 at a time


class DoRA(LoRA):
    """A LoRA that also rescales its layer's outputs. Like any adapter, it gives what is to be added to them."""

    def __init__(self, linear: Linear, rank: int, alpha: float, dropout: float) -> None:
        super().__init__(linear.inputs, linear.outputs, rank, alpha, dropout)
        self.magnitude_vector = nn.Parameter(torch.empty(linear.outputs, device="meta"))
        self.linear: Linear
        vars(self)["linear"] = linear  # plain assignment would make the layer a part of its own adapter

    @reference("dora", checksum="606561a2")
    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """`y` is x W^T + b, if the caller has it."""
        if y is not None and self.linear.bias is not None:
            y = y - self.linear.bias.to(y.dtype)
        gain = gains(self, self.magnitude_vector, self.linear.matrix(x.dtype))
        return dora_output(self, gain, x, y, self._times_weight)

    def add_to(self, y: Tensor, x: Tensor) -> Tensor:
        return y + self(x, y)  # it rescales y, which it would otherwise find a second time

    def start_magnitudes(self, dtype: torch.dtype) -> None:
        """From W as the layer will use it: dequantised, and in the activations' type."""
        chunks = _in_chunks(self.linear.matrix(dtype))
        self.magnitude_vector = nn.Parameter(torch.cat([rows.float().norm(dim=1) for rows in chunks]))

    def _times_weight(self, x: Tensor) -> Tensor:
        """x W^T. The fused form dequantises W again in backward, where autograd would keep it."""
        linear = self.linear
        if not (linear.backend.fuses("linear") or linear.fp8):
            return F.linear(x, linear.matrix(x.dtype))
        (y,) = fused_linears(x, [linear], [None])
        return y if linear.bias is None else y - linear.bias.to(y.dtype)


@reference("dora", checksum="439f98ba")
def dora_output(
    lora: LoRA, gain: Tensor, x: Tensor, base: Tensor | None, times_weight: Callable[[Tensor], Tensor]
) -> Tensor:
    """drop(x) (W' - W)^T. `base` is x W^T, which saves a matmul if nothing is dropped."""
    keep = lora.keep_mask(x)
    x = lora.drop(x, keep)
    if base is None or keep is not None:
        base = times_weight(x)
    update = lora.scale * F.linear(F.linear(x, lora.A.to(x.dtype)), lora.B.to(x.dtype))
    return update + (gain - 1).to(x.dtype) * (base + update)  # in 16 bits, a gain near 1 would round to 1


def gains(lora: LoRA, magnitudes: Tensor, weight: Tensor) -> Tensor:
    """[outputs], in fp32. Only the magnitudes get a gradient from it."""
    with torch.no_grad():
        chunks = _in_chunks(weight)
        lengths = []
        for rows, b in zip(chunks, lora.B.split([len(rows) for rows in chunks]), strict=True):
            adapted = torch.addmm(rows.to(b.device, torch.float32), b, lora.A, alpha=lora.scale)
            lengths.append(adapted.norm(dim=1))
        length = torch.cat(lengths)
        length = length.masked_fill(length == 0, 1)  # a row of zeros has no direction, and stays zero
    return magnitudes / length


def _in_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, CHUNK_WEIGHTS // weight.shape[1]))
