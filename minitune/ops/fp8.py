"""Matmuls in 8-bit floats, which GPUs from compute capability 8.9 run at twice the rate of 16-bit ones.

    codes = fp8(x / scale)      scale = max |x| / the type's largest number      a b^T = scale_a scale_b (A B^T)

The scale is found anew for each tensor. Activations and weights are e4m3, for its precision, and gradients are
e5m2, for its range. A linear layer has three matmuls, and each sums over another dimension:

    y = x W^T  over inputs        dx = dy W  over outputs        dW = dy^T x  over tokens

The hardware wants that dimension adjacent in memory in both operands, and every size a multiple of 16: the token
count too. So `cast` takes a matrix in any layout, and pads it with zeros, which add nothing to a sum.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend

VALUES = torch.float8_e4m3fn
GRADIENTS = torch.float8_e5m2
MULTIPLE = 16

Matrix = Callable[[torch.dtype], Tensor]  # gives W, which it may have to dequantise


class Scaled(NamedTuple):
    """A matrix in FP8. Its values are codes x scale."""

    codes: Tensor  # [rows, columns], each padded
    scale: Tensor  # [] fp32
    rows: int  # before padding


def to_fp8(x: Tensor, scale: Tensor, out: Tensor) -> None:
    """Fill `out`, which is no smaller than x, with x / scale and then zeros."""
    largest = torch.finfo(out.dtype).max  # past it, some versions of the cast give NaN
    scaled = (x.float() * scale.reciprocal()).clamp(-largest, largest)
    extra_rows = out.shape[0] - x.shape[0]
    extra_columns = out.shape[1] - x.shape[1]
    out.copy_(F.pad(scaled, (0, extra_columns, 0, extra_rows)))


def cast(x: Tensor, dtype: torch.dtype, backend: Backend, scale: Tensor | None = None) -> Scaled:
    """A `scale` found before, for x's transpose, saves a pass."""
    if scale is None:
        scale = _find_scale(x, dtype)
    codes = x.new_empty([_padded(size) for size in x.shape], dtype=dtype)
    fill = backend.pick("fp8", to_fp8)
    fill(x, scale, codes)
    return Scaled(codes, scale, len(x))


def matmul(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """a b^T, without the padding."""
    product = torch._scaled_mm(a.codes, b.codes.T, a.scale, b.scale, out_dtype=dtype)
    return product[: a.rows, : b.rows]


def add_outputs(outputs: Sequence[Tensor], x: Tensor, weights: Sequence[Matrix], backend: Backend) -> None:
    """The fused linear layer's y += x W^T, for each layer. An adapter's small matmuls are never in FP8."""
    x8 = cast(x, VALUES, backend)
    for weight, y in zip(weights, outputs, strict=True):
        y += matmul(x8, cast(weight(x.dtype), VALUES, backend), x.dtype)


def gradients(
    dy: Tensor, x: Tensor | None, weight: Matrix, dx: Tensor | None, needs_dx: bool, backend: Backend
) -> tuple[Tensor | None, Tensor | None]:
    """dx + dy W if `needs_dx`, and dW = dy^T x if `x` is given."""
    dy_scale = None
    if needs_dx:
        dy8 = cast(dy, GRADIENTS, backend)
        dy_scale = dy8.scale
        share = matmul(dy8, cast(weight(dy.dtype).T, VALUES, backend), dy.dtype)
        dx = share if dx is None else dx.add_(share)
    if x is None:
        return dx, None
    transposed_dy8 = cast(dy.T, GRADIENTS, backend, dy_scale)
    transposed_x8 = cast(x.T, VALUES, backend)
    return dx, matmul(transposed_dy8, transposed_x8, dy.dtype)


def _find_scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.numel() == 0:  # an idle expert has no rows
        peak = x.new_zeros(())
    else:
        extremes = torch.stack(x.aminmax())  # unlike x.abs(), this makes no copy of x
        peak = extremes.abs().max()
    scale = peak.float() / torch.finfo(dtype).max
    return scale.clamp(min=1e-18)  # a dummy batch's gradients are all zero


def _padded(size: int) -> int:
    return MULTIPLE * max(1, math.ceil(size / MULTIPLE))
