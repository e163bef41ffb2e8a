"""RMSNorm, reading each row once. The maths and the fallbacks are in minitune/ops/rmsnorm.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import adjacent_columns, cdiv, tile_rows, tile_shape, warps_for


@triton.jit
def _forward(
    x_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    total_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_stride: tl.tensor,
    update_stride: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), ROWS)
    cols = tl.arange(0, BLOCK)[None, :]
    inside = (rows < n_rows) & (cols < WIDTH)
    x = tl.load(x_ptr + rows * x_stride + cols, mask=inside, other=0.0).to(tl.float32)
    if update_ptr is not None:
        x += tl.load(update_ptr + rows * update_stride + cols, mask=inside, other=0.0).to(tl.float32)
        total = x.to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + rows * WIDTH + cols, total, mask=inside)
        x = total.to(tl.float32)  # as rounded, which is what backward will read
    weight = tl.load(weight_ptr + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / WIDTH + eps)
    tl.store(y_ptr + rows * WIDTH + cols, x * inverse_rms * weight, mask=inside)


@triton.jit
def _backward(
    dy_ptr: tl.tensor,
    d_residual_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    dy_stride: tl.tensor,
    d_residual_stride: tl.tensor,
    x_stride: tl.tensor,
    n_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(weight_ptr + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    d_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        rows = tile_rows(program * TILES + tile, ROWS)
        inside = (rows < n_rows) & (cols < WIDTH)
        x = tl.load(x_ptr + rows * x_stride + cols, mask=inside, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + rows * dy_stride + cols, mask=inside, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / WIDTH + eps)
        unit = x * inverse_rms
        d_unit = dy * weight
        dx = inverse_rms * (d_unit - unit * (tl.sum(d_unit * unit, axis=1)[:, None] / WIDTH))
        if d_residual_ptr is not None:
            dx += tl.load(d_residual_ptr + rows * d_residual_stride + cols, mask=inside, other=0.0).to(tl.float32)
        tl.store(dx_ptr + rows * WIDTH + cols, dx, mask=inside)
        d_weight += dy * unit
    if partial_ptr is not None:
        tl.store(partial_ptr + program * WIDTH + cols, tl.sum(d_weight, axis=0)[None, :], mask=cols < WIDTH)


def rmsnorm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _run_forward(x, None, None, weight, eps)


def add_rmsnorm_forward(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return total, _run_forward(x, adjacent_columns(update), total, weight, eps)


def _run_forward(x: Tensor, update: Tensor | None, total: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    x = adjacent_columns(x)
    n_rows, width = x.shape
    rows, block = tile_shape(width)
    y = x.new_empty(x.shape)
    grid = (cdiv(n_rows, rows),)
    _forward[grid](
        x,
        update,
        weight.contiguous(),
        total,
        y,
        x.stride(0),
        0 if update is None else update.stride(0),
        n_rows,
        eps,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        num_warps=warps_for(block),
    )
    return y


def rmsnorm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, train_weight: bool, d_residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    dy = adjacent_columns(dy)
    d_residual = None if d_residual is None else adjacent_columns(d_residual)
    x = adjacent_columns(x)
    n_rows, width = x.shape
    rows, block = tile_shape(width)
    # The weight's gradient is a sum over all rows. Each program adds up its own tiles and PyTorch adds up
    # the programs: unlike atomic adds, that gives the same bits every time.
    tiles = 8 if train_weight else 1
    programs = cdiv(n_rows, rows * tiles)
    partial = x.new_empty((programs, width), dtype=torch.float32) if train_weight else None
    dx = x.new_empty(x.shape)
    _backward[(programs,)](
        dy,
        d_residual,
        x,
        weight.contiguous(),
        dx,
        partial,
        dy.stride(0),
        0 if d_residual is None else d_residual.stride(0),
        x.stride(0),
        n_rows,
        eps,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        TILES=tiles,
        num_warps=warps_for(block),
    )
    d_weight = None if partial is None else partial.sum(0)
    return dx, d_weight
