"""Scale, clamp, cast to FP8, transpose and pad, in one pass. The maths and the fallback are in minitune/ops/fp8.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv, tile_rows

SIDE = 64  # a square tile reads a transposed matrix in whole lines of memory, and writes whole lines too


@triton.jit
def _round_to_odd(x: tl.tensor) -> tl.tensor:
    """Keeps 5 bits of the mantissa, and sets the last if any of the other 18 was set. It rounds to FP8 as x does.

    For sm89, Triton 3.6 truncates to fp16 on the way to FP8, so a value just past a tie would become the tie, and be
    rounded to even. These values pass through fp16 unchanged.
    """
    bits = x.to(tl.int32, bitcast=True)
    is_inexact = (bits & 0x3FFFF) != 0
    kept = (bits >> 18) | is_inexact.to(tl.int32)
    return (kept << 18).to(tl.float32, bitcast=True)


@triton.jit
def _cast(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    n_rows: tl.tensor,
    n_columns: tl.tensor,
    out_rows: tl.tensor,
    out_columns: tl.tensor,
    LARGEST: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), SIDE)
    cols = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (rows < n_rows) & (cols < n_columns)
    x = tl.load(x_ptr + rows * row_stride + cols * column_stride, mask=inside, other=0.0).to(tl.float32)
    scaled = tl.clamp(x * (1 / tl.load(scale_ptr)), -LARGEST, LARGEST)
    codes = _round_to_odd(scaled).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * out_columns + cols, codes, mask=(rows < out_rows) & (cols < out_columns))


def to_fp8(x: Tensor, scale: Tensor, out: Tensor) -> None:
    row_stride, column_stride = x.stride()
    n_rows, n_columns = x.shape
    out_rows, out_columns = out.shape
    grid = (cdiv(out_rows, SIDE), cdiv(out_columns, SIDE))
    _cast[grid](
        x,
        scale,
        out,
        row_stride,
        column_stride,
        n_rows,
        n_columns,
        out_rows,
        out_columns,
        LARGEST=torch.finfo(out.dtype).max,
        SIDE=SIDE,
        num_warps=8,
    )
