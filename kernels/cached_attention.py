"""A decoding step's attention, which reads the KV cache in place. See minitune/ops/decode_attention.py.

A program takes one head of one query through its keys, a block at a time, and finds each key's row in a table. It keeps
the largest score so far, and rescales its sums whenever that grows: an online softmax. All that changes from step to
step is read from the device, so a CUDA graph can replay it.
"""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import adjacent_columns, next_power_of_2

TILE = 4096  # numbers in a block of keys


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    q = tl.load(q_ptr + query * query_stride + head * head_stride + cols, mask=cols < WIDTH, other=0.0).to(tl.float32)
    own_table = table_ptr + tl.load(slots_ptr + query) * table_width
    position = tl.load(positions_ptr + query).to(tl.int32)
    first = tl.maximum(position + 1 - WINDOW, 0)

    largest = tl.full([], -1e30, tl.float32)
    denominator = tl.zeros([], tl.float32)
    if sinks_ptr is not None:  # a sink is a first score, with no value
        largest = tl.load(sinks_ptr + head).to(tl.float32)
        denominator += 1.0
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(first, position + 1, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_seen = keys <= position
        rows = tl.load(own_table + keys, mask=is_seen, other=0).to(tl.int64)
        places = (rows[:, None] * KV_HEADS + head // (HEADS // KV_HEADS)) * WIDTH + cols[None, :]
        inside = is_seen[:, None] & (cols < WIDTH)[None, :]

        k = tl.load(k_ptr + places, mask=inside, other=0.0).to(tl.float32)
        scores = tl.sum(k * q[None, :], axis=1) * scale
        if slopes_ptr is not None:
            scores -= tl.load(slopes_ptr + head).to(tl.float32) * (position - keys)
        scores = tl.where(is_seen, scores, -float("inf"))

        new_largest = tl.maximum(largest, tl.max(scores, axis=0))
        weights = tl.exp(scores - new_largest)
        shrink = tl.exp(largest - new_largest)
        v = tl.load(v_ptr + places, mask=inside, other=0.0).to(tl.float32)
        total = total * shrink + tl.sum(v * weights[:, None], axis=0)
        denominator = denominator * shrink + tl.sum(weights, axis=0)
        largest = new_largest
    tl.store(out_ptr + (query * HEADS + head) * WIDTH + cols, total / denominator, mask=cols < WIDTH)


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """k and v are a layer's whole cache. minitune/ops/decode_attention.py explains the next three."""
    q = adjacent_columns(q)
    n_queries, heads, width = q.shape
    block = next_power_of_2(width)
    out = q.new_empty(q.shape)
    _attend[n_queries, heads](
        q,
        k.contiguous(),
        v.contiguous(),
        table,
        slots,
        positions,
        None if slopes is None else slopes.contiguous(),
        None if sinks is None else sinks.contiguous(),
        out,
        q.stride(0),
        q.stride(1),
        table.shape[1],
        scale,
        HEADS=heads,
        KV_HEADS=k.shape[1],
        WIDTH=width,
        WINDOW=min(window or 2**30, 2**30),
        KEYS=max(1, TILE // block),
        BLOCK=block,
    )
    return out
