"""RoPE, one program for each token's heads. The maths and the fallback are in minitune/ops/rope.py."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import adjacent_columns, cdiv, next_power_of_2, tile_shape


@triton.jit
def _rotate(
    x_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    y_ptr: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    SIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (cols < HALF)
    cos = tl.load(cos_ptr + token * HALF + cols, mask=cols < HALF, other=0.0).to(tl.float32)
    sin = tl.load(sin_ptr + token * HALF + cols, mask=cols < HALF, other=0.0).to(tl.float32) * SIGN
    source = x_ptr + token * token_stride + heads * head_stride + cols
    a = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    target = y_ptr + (token * HEADS + heads) * (2 * HALF) + cols
    tl.store(target, a * cos - b * sin, mask=inside)
    tl.store(target + HALF, b * cos + a * sin, mask=inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """x: [tokens, heads, width]. A `sign` of -1 rotates the other way, which is the backward pass."""
    x = adjacent_columns(x)
    tokens, heads, width = x.shape
    half = width // 2
    rows, block = tile_shape(half)
    rows = min(rows, next_power_of_2(heads))
    y = x.new_empty(x.shape)
    grid = (tokens, cdiv(heads, rows))
    _rotate[grid](
        x,
        cos.contiguous(),
        sin.contiguous(),
        y,
        x.stride(0),
        x.stride(1),
        HEADS=heads,
        HALF=half,
        SIGN=sign,
        ROWS=rows,
        BLOCK=block,
    )
    return y
