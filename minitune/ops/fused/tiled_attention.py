"""Attention for a CPU with bf16 units, where PyTorch's own is several times slower than its matmuls.

A tile is a few of one segment's queries, against the keys that they can see:

    p = softmax(q k^T scale + mask)      out = p v
    dv += p^T d_out      ds = p (dp - sum(p dp)), with dp = d_out v^T      dq = ds k scale      dk += ds^T q scale

Backward finds p again, so memory stays linear in the tokens. Heads that share a key head are folded into the rows.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from minitune.batch import Segments
from minitune.hardware import is_traced

TILE = 128


def _tiles(segments: Segments, window: int | None) -> Iterator[tuple[slice, slice]]:
    query_end = key_end = 0
    for n_queries, n_keys in zip(segments.query_lengths, segments.key_lengths, strict=True):
        query_end, key_end = query_end + n_queries, key_end + n_keys
        ahead = key_end - query_end  # from a query's row to its own key's
        for start in range(query_end - n_queries, query_end, TILE):
            stop, first_key = min(start + TILE, query_end), key_end - n_keys
            first_key = max(first_key, start + ahead - window + 1) if window else first_key
            yield slice(start, stop), slice(first_key, stop + ahead)


def _probabilities(
    q: Tensor, k: Tensor, n_queries: int, scale: float, window: int | None, slopes: Tensor | None
) -> Tensor:
    """q: [kv_heads, queries x group, width], k: [kv_heads, keys, width] -> [kv_heads, queries x group, keys]."""
    scores = q.new_empty(*q.shape[:2], k.shape[1]).baddbmm_(q, k.mT, beta=0, alpha=scale)
    by_query, n_keys = scores.unflatten(1, (n_queries, -1)), k.shape[1]
    by_query[..., -n_queries:].add_(q.new_full((n_queries, n_queries), -torch.inf).triu_(1)[:, None])
    if window and n_keys > window:
        by_query.add_(q.new_full((n_queries, n_keys), -torch.inf).tril_(n_keys - n_queries - window)[:, None])
    if slopes is not None:
        distance = torch.arange(n_keys - n_queries, n_keys)[:, None, None] - torch.arange(n_keys)
        by_query.sub_(slopes.view(len(q), 1, -1, 1) * distance)
    return scores.softmax(dim=2)


class TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, *how: Any) -> Tensor:
        ctx.tiles, ctx.how = list(_tiles(segments, window=how[1])), how
        if is_traced(q):  # only the largest tile shows in the peak
            ctx.tiles = [max(ctx.tiles, key=lambda tile: math.prod(side.stop - side.start for side in tile))]
        ctx.save_for_backward(q, k, v)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        qs, outs, ks, vs = _folded(q, k), _folded(out, k), k.transpose(0, 1), v.transpose(0, 1)
        for rows, keys in ctx.tiles:
            p = _probabilities(qs[:, rows].flatten(1, 2), ks[:, keys].contiguous(), rows.stop - rows.start, *how)
            outs[:, rows] = torch.bmm(p, vs[:, keys]).unflatten(1, (-1, qs.shape[2]))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq, (dk, dv) = q.new_empty(q.shape), (x.new_zeros(x.transpose(0, 1).shape, dtype=torch.float32) for x in (k, v))
        (qs, d_outs, dqs), ks, vs = (_folded(x, k) for x in (q, d_out, dq)), k.transpose(0, 1), v.transpose(0, 1)
        for rows, keys in ctx.tiles:
            tile_q, tile_d_out = qs[:, rows].flatten(1, 2), d_outs[:, rows].flatten(1, 2)
            tile_k = ks[:, keys].contiguous()
            p = _probabilities(tile_q, tile_k, rows.stop - rows.start, *ctx.how)
            ds = torch._softmax_backward_data(torch.bmm(tile_d_out, vs[:, keys].contiguous().mT), p, 2, p.dtype)
            dqs[:, rows] = torch.bmm(ds, tile_k).unflatten(1, (-1, qs.shape[2]))
            dk[:, keys].add_(torch.bmm(ds.mT, tile_q))
            dv[:, keys].add_(torch.bmm(p.mT, tile_d_out))
        dk, dv = (x.transpose(0, 1).to(q.dtype) for x in (dk.mul_(ctx.how[0]), dv))
        return dq.mul_(ctx.how[0]), dk, dv, *[None] * 4


def _folded(x: Tensor, k: Tensor) -> Tensor:
    """[queries, heads, width] -> a view, [kv_heads, queries, group, width]."""
    return x.unflatten(1, (k.shape[1], -1)).transpose(0, 1)
