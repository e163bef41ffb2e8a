"""Matmuls in 8-bit floats, which cards from compute capability 8.9 run at twice the rate of 16-bit ones.

    codes = fp8(x / scale)      scale = max |x| / the type's largest number      a b^T = scale_a scale_b (A B^T)

The scale is found anew for each tensor. Activations and weights are e4m3, for its precision, and gradients are
e5m2, for its range. A linear layer has three matmuls, and each sums over another dimension:

    y = x W^T  over inputs        dx = dy W  over outputs        dW = dy^T x  over tokens

The hardware wants that dimension adjacent in memory in both operands, and every size a multiple of 16: the token
count too. So `cast` takes a matrix in any layout, and pads it with zeros, which add nothing to a sum.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
MULTIPLE = 16


class Scaled(NamedTuple):
    codes: Tensor  # [rows, columns], each padded
    scale: Tensor  # [] fp32
    rows: int  # before padding


def to_fp8(x: Tensor, scale: Tensor, out: Tensor) -> None:
    """Fill `out`, which is no smaller than x, with x / scale and then zeros."""
    largest = torch.finfo(out.dtype).max  # past it, some versions of the cast give NaN
    scaled = (x.float() * scale.reciprocal()).clamp(-largest, largest)
    out.copy_(F.pad(scaled, (0, out.shape[1] - x.shape[1], 0, len(out) - len(x))))


def cast(x: Tensor, dtype: torch.dtype, backend: Backend, scale: Tensor | None = None) -> Scaled:
    """A `scale` found before, for x's transpose, saves a pass."""
    if scale is None:  # an idle expert has no rows, and a filler batch's gradients are all zero
        peak = torch.stack(x.aminmax()).abs().max() if x.numel() else x.new_zeros(())
        scale = (peak.float() / torch.finfo(dtype).max).clamp(min=1e-18)
    codes = x.new_empty([max(MULTIPLE, size + -size % MULTIPLE) for size in x.shape], dtype=dtype)
    backend.pick("fp8", to_fp8)(x, scale, codes)
    return Scaled(codes, scale, len(x))


def matmul(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """a b^T."""
    return torch._scaled_mm(a.codes, b.codes.T, a.scale, b.scale, out_dtype=dtype)[: a.rows, : b.rows]
