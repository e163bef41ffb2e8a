"""8-bit AdamW's update of one parameter, in one launch and with no scratch. See minitune/ops/adamw8bit.py.

A tile's row is one block of weights, which shares a scale for m and one for v.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv, next_power_of_2, tile_rows

TILE = 1024  # weights for one program. Each needs many registers.


@triton.jit
def _encode(share: tl.tensor, threshold: tl.tensor, TOP: tl.constexpr, POWER: tl.constexpr) -> tl.tensor:
    """The code below `share` or the one above, so that over all thresholds the mean is `share`."""
    if POWER == 2:
        target = share * (1.0 * TOP * TOP)
        below = tl.floor(tl.sqrt(target))
        low = below * below
        high = (below + 1) * (below + 1)
    else:
        target = share * (1.0 * TOP * TOP * TOP * TOP)
        below = tl.floor(tl.sqrt(tl.sqrt(target)))
        low = (below * below) * (below * below)
        high = ((below + 1) * (below + 1)) * ((below + 1) * (below + 1))
    rounds_up = (target - low) / (high - low) > threshold
    return tl.minimum(tl.where(rounds_up, below + 1, below), TOP)


@triton.jit
def _update(
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    m_codes_ptr: tl.tensor,
    m_scale_ptr: tl.tensor,
    v_codes_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    n_blocks: tl.tensor,
    decay: tl.tensor,
    size: tl.tensor,
    v_correction: tl.tensor,
    threshold: tl.tensor,
    m_rate: tl.tensor,
    v_rate: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS_IN_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tile_rows(tl.program_id(0), ROWS)
    cols = blocks % BLOCKS_IN_ROW * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = blocks // BLOCKS_IN_ROW * WIDTH + cols
    is_block = blocks < n_blocks
    inside = is_block & (cols < WIDTH)

    # Decode the moments.
    grad = tl.load(grad_ptr + index, mask=inside, other=0.0).to(tl.float32)
    m = tl.load(m_codes_ptr + index, mask=inside, other=0).to(tl.float32) / 127
    v = tl.load(v_codes_ptr + index, mask=inside, other=0).to(tl.float32) / 255
    m = m * tl.abs(m) * tl.load(m_scale_ptr + blocks, mask=is_block, other=0.0).to(tl.float32)
    v = (v * v) * (v * v) * tl.load(v_scale_ptr + blocks, mask=is_block, other=0.0).to(tl.float32)

    # AdamW's own step.
    m += m_rate * (grad - m)
    v += v_rate * (grad * grad - v)
    weight = tl.load(weight_ptr + index, mask=inside, other=0.0).to(tl.float32)
    weight = weight * decay - size * (m / (tl.sqrt(v / v_correction) + eps))

    # Encode the moments.
    m_scale = tl.max(tl.abs(m), axis=1)[:, None]
    v_scale = tl.max(v, axis=1)[:, None]
    m_codes = _encode(tl.abs(m) / tl.maximum(m_scale, 1e-37), threshold, 127, 2)
    v_codes = _encode(v / tl.maximum(v_scale, 1e-37), threshold, 255, 4)

    tl.debug_barrier()  # many threads read a block's old scale, and one overwrites it
    tl.store(weight_ptr + index, weight, mask=inside)
    tl.store(m_scale_ptr + blocks, m_scale, mask=is_block)
    tl.store(v_scale_ptr + blocks, v_scale, mask=is_block)
    tl.store(m_codes_ptr + index, tl.where(m < 0, -m_codes, m_codes).to(tl.int32), mask=inside)
    tl.store(v_codes_ptr + index, tl.maximum(v_codes, 4).to(tl.int32), mask=inside)


def update(rows: Sequence[Tensor], step: Sequence[float]) -> None:
    """Takes the fallback's `Rows` and `Step`."""
    dense = [matrix.contiguous() for matrix in rows]
    weight, _, _, m_scale, _, _ = dense
    *numbers, block = step
    width = weight.shape[1]
    block = min(int(block), next_power_of_2(width))
    blocks_in_tile = max(1, TILE // block)
    _update[(cdiv(m_scale.numel(), blocks_in_tile),)](
        *dense,
        m_scale.numel(),
        *(float(number) for number in numbers),
        WIDTH=width,
        BLOCKS_IN_ROW=m_scale.shape[1],
        ROWS=blocks_in_tile,
        BLOCK=block,
    )
    for matrix, changed in zip(rows, dense, strict=True):
        if changed is not matrix:
            matrix.copy_(changed)
