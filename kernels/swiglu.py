"""SwiGLU, with no intermediate tensor. The maths and the fallbacks are in minitune/ops/swiglu.py."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import adjacent_columns, cdiv, tile_rows, tile_shape


@triton.jit
def _forward(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), ROWS)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < n_rows) & (cols < WIDTH)
    gate = tl.load(gate_ptr + rows * gate_stride + cols, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + cols, mask=inside, other=0.0).to(tl.float32)
    tl.store(y_ptr + rows * WIDTH + cols, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _backward(
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_up_ptr: tl.tensor,
    dy_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tile_rows(tl.program_id(0), ROWS)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < n_rows) & (cols < WIDTH)
    dy = tl.load(dy_ptr + rows * dy_stride + cols, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + rows * gate_stride + cols, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + cols, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(d_gate_ptr + rows * 2 * WIDTH + cols, dy * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
    tl.store(d_up_ptr + rows * 2 * WIDTH + cols, dy * gate * sigmoid, mask=inside)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    y = gate.new_empty(gate.shape)
    gate = adjacent_columns(gate)
    up = adjacent_columns(up)
    n_rows, width = gate.shape
    grid, rows, block = _tiling(n_rows, width)
    _forward[grid](gate, up, y, gate.stride(0), up.stride(0), n_rows, WIDTH=width, ROWS=rows, BLOCK=block, num_warps=8)
    return y


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up = gate.new_empty(len(gate), 2, gate.shape[1]).unbind(1)  # side by side, as in the fallback
    dy = adjacent_columns(dy)
    gate = adjacent_columns(gate)
    up = adjacent_columns(up)
    n_rows, width = dy.shape
    grid, rows, block = _tiling(n_rows, width)
    _backward[grid](
        dy,
        gate,
        up,
        d_gate,
        d_up,
        dy.stride(0),
        gate.stride(0),
        up.stride(0),
        n_rows,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        num_warps=8,
    )
    return d_gate, d_up


def _tiling(n_rows: int, width: int) -> tuple[tuple[int, int], int, int]:
    """The grid, and a tile's rows and columns. No element needs another, so a tile may be narrower than a row."""
    rows, block = tile_shape(min(width, 512))
    grid = (cdiv(n_rows, rows), cdiv(width, block))
    return grid, rows, block
