"""The plain attention on a long segment, a chunk of queries at a time, so that memory is linear in its length.

A mask is [queries, keys], and autograd keeps it: 4 GB a layer at 32,000 tokens. But a query's output depends on no
other query, and a run of queries with the keys that they can see is itself a segment with fewer queries than keys:

              keys
    chunk 0   x . . . . .       queries 0 1, keys 0 1
              x x . . . .
    chunk 1   x x x . . .       queries 2 3, keys 0 1 2 3
              x x x x . .

So the plain code runs on each chunk. Nothing of that is kept, or the chunks' masks would add up to half of the whole
one. Backward runs each chunk again, and adds up what they send to the keys and values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention

from minitune.batch import Segments
from minitune.hardware import is_traced
from minitune.ops.fused.tiled_attention import Tile

LONG = 2048  # keys. Up to here a mask is small, and keeping it is faster than running twice.
CHUNK = 256  # queries


def is_long(segments: Segments) -> bool:
    return max(segments.key_lengths) > LONG


def attend_in_chunks(
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    slopes: Tensor | None,
) -> Tensor:
    """`attend(q, k, v, segments, ...)`, with chunks for each long segment that would take quadratic memory."""
    attend_to_one = partial(_as_one_segment, attend, scale=scale, window=window, slopes=slopes)
    learns_slopes = slopes is not None and slopes.requires_grad  # chunks would give them no gradient

    all_queries = q.split(segments.query_lengths)
    all_keys = k.split(segments.key_lengths)
    all_values = v.split(segments.key_lengths)
    outputs = []
    for queries, keys, values in zip(all_queries, all_keys, all_values, strict=True):
        if len(keys) > LONG and _is_quadratic(queries, values, window, slopes) and not learns_slopes:
            outputs.append(ChunkedAttention.apply(attend_to_one, queries, keys, values, window))
        else:
            outputs.append(attend_to_one(queries, keys, values))
    return torch.cat(outputs)


class ChunkedAttention(torch.autograd.Function):
    """`attend(q, k, v, *learned)` on one segment. q: [queries, heads, width]. k and v: [keys, kv_heads, width]."""

    @staticmethod
    def forward(
        ctx: Any, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, window: int | None, *learned: Tensor
    ) -> Tensor:
        chunks = _cut_into_chunks(len(q), len(k), window)
        if is_traced(q):  # only the largest chunk shows in the peak
            chunks = chunks[:1]
        ctx.save_for_backward(q, k, v, *learned)
        ctx.attend = attend
        ctx.chunks = chunks

        n_queries, heads, _ = q.shape
        out = q.new_empty(n_queries, heads, v.shape[2])
        for chunk in chunks:
            out[chunk.queries] = attend(q[chunk.queries], k[chunk.keys], v[chunk.keys], *learned)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *learned = ctx.saved_tensors
        dq = q.new_empty(q.shape)
        wide = torch.promote_types(k.dtype, torch.float32)  # sums over many chunks, where 16 bits would add error
        dk = k.new_zeros(k.shape, dtype=wide)
        dv = v.new_zeros(v.shape, dtype=wide)
        d_learned = [torch.zeros_like(x) for x in learned]

        for chunk in ctx.chunks:
            inputs = [x.detach().requires_grad_() for x in (q[chunk.queries], k[chunk.keys], v[chunk.keys], *learned)]
            with torch.enable_grad():
                out = ctx.attend(*inputs)
            chunk_dq, chunk_dk, chunk_dv, *chunk_d_learned = torch.autograd.grad(out, inputs, d_out[chunk.queries])
            dq[chunk.queries] = chunk_dq
            dk[chunk.keys].add_(chunk_dk)
            dv[chunk.keys].add_(chunk_dv)
            for total, share in zip(d_learned, chunk_d_learned, strict=True):
                total += share
            del out, chunk_dq, chunk_dk, chunk_dv  # or they would live on beside the next chunk's

        return None, dq, dk.to(k.dtype), dv.to(v.dtype), None, *d_learned


def _as_one_segment(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return attend(q, k, v, Segments.of([len(q)], [len(k)]), **options)


def _is_quadratic(q: Tensor, v: Tensor, window: int | None, slopes: Tensor | None) -> bool:
    """The plain code would build a mask for this segment, or PyTorch's only kernel for it keeps all the scores."""
    n_keys = len(v)
    needs_mask = len(q) < n_keys or n_keys > (window or n_keys) or slopes is not None
    if needs_mask or v.shape[2] != q.shape[2]:
        return True
    if q.is_cpu:
        return False
    x = q.transpose(0, 1)[None]  # the keys and values will have this shape too
    # No mask, no dropout, causal, and no grouped heads. It is false on MPS, and on CUDA for an odd head size.
    return not can_use_efficient_attention(SDPAParams(x, x, x, None, 0.0, True, False))


def _cut_into_chunks(n_queries: int, n_keys: int, window: int | None) -> list[Tile]:
    """From the end, so that the largest is first, and each of the others fits in the memory that it leaves."""
    offset = n_keys - n_queries  # from a query's row to its own key's
    chunks = []
    for stop in range(n_queries, 0, -CHUNK):
        start = max(0, stop - CHUNK)
        first_key = max(0, start + offset - window + 1) if window else 0
        chunks.append(Tile(queries=slice(start, stop), keys=slice(first_key, stop + offset)))
    return chunks
