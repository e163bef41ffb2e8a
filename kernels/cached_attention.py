"""A decoding step's attention, which reads the KV cache in place. See minitune/ops/decode_attention.py.

A program takes the query heads that share one KV head, so each key is read once, and they are the rows of a matmul.
Where that would have no tensor cores, it takes one head. It goes through its keys a block at a time, and finds each
key's row in a table. It keeps the largest score so far, and rescales its sums whenever that grows: an online softmax.
With few sequences, most of the GPU would be idle. So each one's keys are split among several programs, and a second
kernel joins their results (Flash-Decoding).

All that changes from step to step is read from the device, so a CUDA graph can replay it.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from .tiles import LEAST_DOT, adjacent_columns, cdiv, dot, next_power_of_2

TILE = 4096  # numbers in a block of keys, in fp32
MOST_KEYS = 64  # in a block
PROGRAMS = 512  # enough to fill a GPU
MOST_SPLITS = 16
LEAST_SPLIT = 256  # keys
NO_SCORE = tl.constexpr(-1e30)  # not infinity, since a split may have no keys


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b."""
    if a.shape[0] == 1:
        total += tl.sum(tl.trans(a).to(tl.float32) * b.to(tl.float32), axis=0)[None, :]
    else:
        total = dot(a.to(b.dtype), b, total)
    return total


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    query_stride: tl.tensor,
    head_stride: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TAKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one split of the keys: each head's output, and the log of its softmax's denominator."""
    query = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1) * TAKEN // (HEADS // KV_HEADS)
    split = tl.program_id(2)
    heads = tl.program_id(1) * TAKEN + tl.arange(0, ROWS)
    is_head = tl.arange(0, ROWS) < TAKEN
    cols = tl.arange(0, BLOCK)[None, :]
    in_heads = is_head[:, None] & (cols < WIDTH)
    q = tl.load(q_ptr + query * query_stride + heads[:, None] * head_stride + cols, mask=in_heads, other=0.0)

    own_table = table_ptr + tl.load(slots_ptr + query) * table_width
    position = tl.load(positions_ptr + query).to(tl.int32)
    first = tl.maximum(position + 1 - WINDOW, 0)
    share = tl.cdiv(position + 1 - first, tl.num_programs(2))
    stop = tl.minimum(first + (split + 1) * share, position + 1)

    largest = tl.full([ROWS], NO_SCORE, tl.float32)
    denominator = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(first + split * share, stop, KEYS):
        keys = start + tl.arange(0, KEYS)
        rows = tl.load(own_table + keys, mask=keys < stop, other=0).to(tl.int64)
        places = (rows[:, None] * KV_HEADS + kv_head) * WIDTH + cols
        inside = (keys < stop)[:, None] & (cols < WIDTH)

        k = tl.load(k_ptr + places, mask=inside, other=0.0)
        scores = scale * _product(q, tl.trans(k), tl.zeros([ROWS, KEYS], tl.float32))
        if slopes_ptr is not None:
            slopes = tl.load(slopes_ptr + heads, mask=is_head, other=0.0).to(tl.float32)
            scores -= slopes[:, None] * (position - keys)[None, :]
        scores = tl.where((keys < stop)[None, :], scores, -float("inf"))

        new_largest = tl.maximum(largest, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_largest[:, None])
        shrink = tl.exp(largest - new_largest)
        v = tl.load(v_ptr + places, mask=inside, other=0.0)
        total = _product(weights, v, total * shrink[:, None])
        denominator = denominator * shrink + tl.sum(weights, axis=1)
        largest = new_largest

    denominator = tl.maximum(denominator, 1.0)  # it is less only if there was no key
    parts = (query * HEADS + heads) * tl.num_programs(2) + split
    tl.store(totals_ptr + parts[:, None] * WIDTH + cols, total / denominator[:, None], mask=in_heads)
    tl.store(lse_ptr + parts, largest + tl.log(denominator), mask=is_head)


@triton.jit(do_not_specialize=["n_splits"])
def _join(
    totals_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_splits: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One head's outputs, each weighted by its share of the whole denominator."""
    place = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    parts = place * n_splits + tl.arange(0, SPLITS)
    is_split = tl.arange(0, SPLITS) < n_splits
    cols = tl.arange(0, BLOCK)
    lse = tl.load(lse_ptr + parts, mask=is_split, other=NO_SCORE)
    sink = NO_SCORE  # a sink is one more split, whose output is zero
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + tl.program_id(1)).to(tl.float32)

    largest = tl.maximum(tl.max(lse, axis=0), sink)
    weights = tl.exp(lse - largest)
    denominator = tl.sum(weights, axis=0) + tl.exp(sink - largest)
    totals = tl.load(totals_ptr + parts[:, None] * WIDTH + cols[None, :], is_split[:, None] & (cols < WIDTH), 0.0)
    tl.store(out_ptr + place * WIDTH + cols, tl.sum(weights[:, None] * totals, axis=0) / denominator, mask=cols < WIDTH)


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
    kv_heads = k.shape[1]
    block = max(LEAST_DOT, next_power_of_2(width))
    window = min(window or 2**30, 2**30)
    longest = min(table.shape[1], window)
    uses_dot = q.itemsize == 2 and _dot_has_tensor_cores()
    taken = heads // kv_heads if uses_dot else 1  # heads, by a program
    n_splits = min(MOST_SPLITS, cdiv(PROGRAMS, n_queries * heads // taken), cdiv(longest, LEAST_SPLIT))

    totals = q.new_empty((n_queries, heads, n_splits, width), dtype=torch.float32)
    lse = totals.new_empty((n_queries, heads, n_splits))
    _attend[n_queries, heads // taken, n_splits](
        q,
        k.contiguous(),
        v.contiguous(),
        table,
        slots,
        positions,
        None if slopes is None else slopes.contiguous(),
        totals,
        lse,
        q.stride(0),
        q.stride(1),
        table.shape[1],
        scale,
        HEADS=heads,
        KV_HEADS=kv_heads,
        TAKEN=taken,
        WIDTH=width,
        WINDOW=window,
        ROWS=max(LEAST_DOT, next_power_of_2(taken)) if uses_dot else 1,
        KEYS=max(LEAST_DOT, min(MOST_KEYS, (2 * TILE if uses_dot else TILE) // block)),
        BLOCK=block,
        num_stages=2,
    )
    out = q.new_empty(q.shape)
    sinks = None if sinks is None else sinks.contiguous()
    _join[n_queries, heads](totals, lse, sinks, out, n_splits, WIDTH=width, SPLITS=MOST_SPLITS, BLOCK=block)
    return out


@cache
def _dot_has_tensor_cores() -> bool:
    return not target_info.is_cuda() or target_info.cuda_capability_geq(8)
