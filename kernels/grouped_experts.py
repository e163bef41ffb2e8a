"""A matmul for every expert in one launch. The definitions are in minitune/ops/grouped_matmul.py.

The host does not know how many rows each expert has. So it starts enough programs for any routing, and each works out
from the bounds whose rows it has. NF4 weights are dequantised a tile at a time, and never written to memory.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .nf4 import block_and_group, read_weights
from .tiles import LEAST_DOT, adjacent_columns, cdiv, dot, next_power_of_2

SIDE_BYTES = 256  # of a side of the result's tile: 128 numbers in 16 bits
DEPTH_BYTES = 128  # of the terms that are added at once
LEAST_EXPERTS = 256  # that a program looks through, so that one compiled kernel serves most models
NF4_OPTIONS = {
    "enable_fp_fusion": False,  # as in nf4.py
    "num_stages": 1,  # with more, Triton would fetch every look-up of a level ahead, through shared memory
}


@triton.jit
def _whose_tile(
    bounds_ptr: tl.tensor, tile: tl.tensor, n_experts: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's rows are cut into tiles. Returns this tile's expert, and which of that expert's tiles it is."""
    experts = tl.arange(0, EXPERTS)
    starts = tl.load(bounds_ptr + experts, mask=experts < n_experts, other=0)
    ends = tl.load(bounds_ptr + experts + 1, mask=experts < n_experts, other=0)
    n_tiles = tl.cdiv(ends - starts, ROWS)
    is_before = tl.cumsum(n_tiles, axis=0) <= tile
    return tl.sum(is_before.to(tl.int32), axis=0), tile - tl.sum(tl.where(is_before, n_tiles, 0), axis=0)


@triton.jit
def _read_matrix(
    stack: tl.tuple,
    shift: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """These rows of one matrix, from column `left` on: [rows, COLUMNS]. A dense stack has no BLOCK."""
    firsts = rows[:, None] * width + left
    if BLOCK is not None:
        tile = read_weights(stack, shift, firsts, height * width // 2, COLUMNS, BLOCK, GROUP)
    else:
        columns = tl.arange(0, COLUMNS)[None, :]
        inside = (rows[:, None] < height) & (left + columns < width)
        tile = tl.load(stack[0] + shift + firsts + columns, mask=inside, other=0.0)
    return tile


@triton.jit(do_not_specialize=["n_experts", "adds"])
def _matmul(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stack: tl.tuple,
    bounds_ptr: tl.tensor,
    x_stride: tl.tensor,
    matrix_stride: tl.tensor,
    x_width: tl.tensor,
    out_width: tl.tensor,
    n_experts: tl.tensor,
    scale: tl.tensor,
    adds: tl.tensor,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs have the same rows of x, and find them in the cache.
    tiles_across = tl.cdiv(out_width, COLUMNS)
    expert, tile = _whose_tile(bounds_ptr, tl.program_id(0) // tiles_across, n_experts, EXPERTS, ROWS)
    if expert >= n_experts:
        return
    rows = (tl.load(bounds_ptr + expert) + tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    is_own = rows < tl.load(bounds_ptr + expert + 1)
    left = tl.program_id(0) % tiles_across * COLUMNS
    columns = left + tl.arange(0, COLUMNS)
    shift = expert.to(tl.int64) * matrix_stride

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, x_width, DEPTH):
        terms = start + tl.arange(0, DEPTH)
        x = tl.load(x_ptr + rows * x_stride + terms[None, :], mask=is_own & (terms[None, :] < x_width), other=0.0)
        if TRANSPOSED:
            matrix = tl.trans(_read_matrix(stack, shift, columns, start, out_width, x_width, DEPTH, BLOCK, GROUP))
        else:
            matrix = _read_matrix(stack, shift, terms, left, x_width, out_width, COLUMNS, BLOCK, GROUP)
        total = dot(x, matrix.to(x.dtype), total)

    out = out_ptr + rows * out_width + columns[None, :]
    inside = is_own & (columns[None, :] < out_width)
    total *= scale
    if adds:
        total += tl.load(out, mask=inside).to(tl.float32)
    tl.store(out, total, mask=inside)


@triton.jit
def _outer(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes one tile of one expert's matrix through all that expert's tokens, so no two add to one place."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    expert = tl.program_id(2).to(tl.int64)
    end = tl.load(bounds_ptr + expert + 1)

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.load(bounds_ptr + expert), end, DEPTH):
        tokens = (start + tl.arange(0, DEPTH)).to(tl.int64)[:, None]
        dy = tl.load(dy_ptr + tokens * dy_stride + rows[None, :], (tokens < end) & (rows[None, :] < height), 0.0)
        x = tl.load(x_ptr + tokens * x_stride + columns[None, :], (tokens < end) & (columns[None, :] < width), 0.0)
        total = dot(tl.trans(dy), x, total)

    out = out_ptr + (expert * height + rows[:, None]) * width + columns[None, :]
    tl.store(out, scale * total, mask=(rows[:, None] < height) & (columns[None, :] < width))


def grouped_matmul(
    x: Tensor, out: Tensor, stack: Tensor | Sequence[Tensor], bounds: Tensor, transposed: bool, scale: float, adds: bool
) -> None:
    x = adjacent_columns(x)
    n_rows, x_width = x.shape
    out_width = out.shape[1]
    n_experts = bounds.numel() - 1
    side = SIDE_BYTES // x.itemsize
    columns = _side_for(out_width, side)
    depth = _side_for(x_width, DEPTH_BYTES // x.itemsize)
    # A taller tile reads each weight less often, but is half empty unless the experts have enough rows.
    is_tall = n_rows >= side * n_experts and min(x_width, out_width) >= side
    rows = side if is_tall else side // 2

    parts: tuple[Tensor, ...]
    if isinstance(stack, Tensor):
        parts = (stack.contiguous(),)
        matrix_stride = x_width * out_width
        block = group = None
    else:
        parts = tuple(stack)
        matrix_stride = parts[0].stride(0)
        block, group = block_and_group(parts)
        if transposed:  # a tile has one scale for each of a matrix's rows
            depth = math.gcd(depth, block, x_width)
        else:
            columns = math.gcd(columns, block, out_width)

    most_tiles = n_rows // rows + min(n_experts, n_rows)  # each expert may have one that is not full
    _matmul[(most_tiles * cdiv(out_width, columns),)](
        x,
        out,
        parts,
        bounds,
        x.stride(0),
        matrix_stride,
        x_width,
        out_width,
        n_experts,
        float(scale),
        int(adds),
        TRANSPOSED=transposed,
        BLOCK=block,
        GROUP=group,
        EXPERTS=max(LEAST_EXPERTS, next_power_of_2(n_experts)),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=8 if is_tall else 4,
        **({} if block is None else NF4_OPTIONS),
    )


def grouped_outer(dy: Tensor, x: Tensor, out: Tensor, bounds: Tensor, scale: float) -> None:
    dy = adjacent_columns(dy)
    x = adjacent_columns(x)
    n_experts, height, width = out.shape
    side = SIDE_BYTES // x.itemsize
    rows = _side_for(height, side)
    columns = _side_for(width, side)
    _outer[cdiv(height, rows), cdiv(width, columns), n_experts](
        dy,
        x,
        out,
        bounds,
        dy.stride(0),
        x.stride(0),
        height,
        width,
        float(scale),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=DEPTH_BYTES // x.itemsize,
        num_warps=8 if rows == columns == side else 4,
    )


def _side_for(size: int, most: int) -> int:
    return max(LEAST_DOT, min(most, next_power_of_2(size)))
