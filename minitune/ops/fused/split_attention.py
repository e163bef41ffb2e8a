"""Attention for a CPU in fp32, with no mask and no kept copy of a shared prefix's keys.

A segment with fewer queries than keys would need a mask. Split its keys in two, and neither part does:

              earlier   own
    query 0   x x x x   x . .       Every query sees all the earlier keys,
    query 1   x x x x   x x .       and its own are an ordinary causal square.
    query 2   x x x x   x x x

PyTorch's kernel gives each part's output, and the log of its softmax's denominator (`lse`). The whole output is the
parts', weighted by their denominators. Backward needs only the whole output and `lse`, and the parts' gradients add up.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.batch import Segments

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def can_split(
    k: Tensor, v: Tensor, segments: Segments, window: int | None, slopes: Tensor | None, sinks: Tensor | None
) -> bool:
    hides_no_key = window is None or window >= max(segments.key_lengths)
    return k.shape == v.shape and hides_no_key and slopes is None and sinks is None


class SplitAttention(torch.autograd.Function):
    """`ops.attention.attention`. q: [queries, heads, width]. k and v: [rows, kv_heads, width], not yet gathered."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        out = q.new_empty(q.shape)
        lse = q.new_empty(q.shape[:2])
        for queries, keys, is_own in _parts(segments):
            inputs = map(_heads_first, (q[queries], k[keys], v[keys]))
            part_out, part_lse = map(_rows_first, _forward(*inputs, is_causal=is_own, scale=scale))
            if is_own:
                out[queries] = part_out
                lse[queries] = part_lse
            else:
                share = torch.sigmoid(part_lse - lse[queries])  # of the whole denominator
                out[queries].lerp_(part_out, share[..., None])
                lse[queries] = torch.logaddexp(lse[queries], part_lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.segments = segments
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dq = q.new_zeros(q.shape)
        dk = k.new_zeros(k.shape)
        dv = v.new_zeros(v.shape)
        for queries, keys, is_own in _parts(ctx.segments):
            inputs = map(_heads_first, (d_out[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]))
            part_dq, part_dk, part_dv = map(_rows_first, _backward(*inputs, 0.0, is_own, scale=ctx.scale))
            dq[queries] += part_dq
            dk[keys] += part_dk  # no part reads a row twice
            dv[keys] += part_dv
        return dq, dk, dv, None, None


def _parts(segments: Segments) -> Iterator[tuple[slice, slice | Tensor, bool]]:
    """The rows of q, the rows of k and v, and whether those are the queries' own. A segment's own come first."""

    def rows(start: int, stop: int) -> slice | Tensor:
        return slice(start, stop) if segments.key_index is None else segments.key_index[start:stop]

    query_end = 0
    key_end = 0
    for n_queries, n_keys in zip(segments.query_lengths, segments.key_lengths, strict=True):
        query_end += n_queries
        key_end += n_keys
        queries = slice(query_end - n_queries, query_end)
        yield queries, rows(key_end - n_queries, key_end), True
        if n_keys > n_queries:
            yield queries, rows(key_end - n_keys, key_end - n_queries), False


def _heads_first(x: Tensor) -> Tensor:
    """[rows, heads, ...] -> [1, heads, rows, ...]."""
    return x.transpose(0, 1)[None]


def _rows_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)
