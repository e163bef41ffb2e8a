"""Attention for a CPU with bf16 units, where PyTorch's own is several times slower than its matmuls.

A tile is a few of one segment's queries, against the keys that they can see:

    p = softmax(q k^T scale + mask)      out = p v
    dv += p^T d_out      ds = p (dp - sum(p dp)), with dp = d_out v^T      dq = ds k scale      dk += ds^T q scale

Backward finds p again, so memory stays linear in the tokens. Heads that share a key head are folded into the rows.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from minitune.batch import Segments
from minitune.hardware import is_traced

TILE = 128  # queries


class Tile(NamedTuple):
    """The rows of q, and of k and v, that are worked on together. The last key is the last query's own."""

    queries: slice
    keys: slice

    @property
    def n_queries(self) -> int:
        return int(self.queries.stop - self.queries.start)

    @property
    def n_scores(self) -> int:
        return self.n_queries * int(self.keys.stop - self.keys.start)


class TiledAttention(torch.autograd.Function):
    """`ops.attention.attention`, a tile at a time. q: [queries, heads, width]. k and v: [keys, kv_heads, width]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        scale: float,
        window: int | None,
        slopes: Tensor | None,
    ) -> Tensor:
        tiles = _cut_into_tiles(segments, window)
        if is_traced(q):  # only the largest tile shows in the peak
            tiles = [max(tiles, key=lambda tile: tile.n_scores)]
        ctx.save_for_backward(q, k, v)
        ctx.tiles = tiles
        ctx.scale = scale
        ctx.window = window
        ctx.slopes = slopes

        n_queries, heads, _ = q.shape
        _, kv_heads, value_width = v.shape
        out = q.new_empty(n_queries, heads, value_width)
        k = k.transpose(0, 1)  # [kv_heads, keys, width]
        v = v.transpose(0, 1)
        for tile in tiles:
            tile_q = _read_rows(q, tile, kv_heads)
            tile_k = k[:, tile.keys].contiguous()
            p = _probabilities(tile_q, tile_k, tile.n_queries, scale, window, slopes)
            del tile_q, tile_k  # copies, which need not live on beside the product
            _write_rows(out, tile, torch.bmm(p, v[:, tile.keys]))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        k = k.transpose(0, 1)  # [kv_heads, keys, width]
        v = v.transpose(0, 1)
        kv_heads = len(k)
        dq = q.new_empty(q.shape)
        dk = k.new_zeros(k.shape, dtype=torch.float32)  # sums over many tiles, where 16 bits would add error
        dv = v.new_zeros(v.shape, dtype=torch.float32)

        for tile in ctx.tiles:
            tile_q = _read_rows(q, tile, kv_heads)
            tile_d_out = _read_rows(d_out, tile, kv_heads)
            tile_k = k[:, tile.keys].contiguous()
            p = _probabilities(tile_q, tile_k, tile.n_queries, ctx.scale, ctx.window, ctx.slopes)
            dp = torch.bmm(tile_d_out, v[:, tile.keys].contiguous().mT)
            ds = torch._softmax_backward_data(dp, p, 2, p.dtype)
            del dp  # or it would live on beside the next tile's
            _write_rows(dq, tile, torch.bmm(ds, tile_k))
            dk[:, tile.keys].add_(torch.bmm(ds.mT, tile_q))
            dv[:, tile.keys].add_(torch.bmm(p.mT, tile_d_out))

        dq.mul_(ctx.scale)
        dk.mul_(ctx.scale)
        return dq, dk.transpose(0, 1).to(q.dtype), dv.transpose(0, 1).to(q.dtype), None, None, None, None


def _cut_into_tiles(segments: Segments, window: int | None) -> list[Tile]:
    tiles = []
    query_start = 0
    key_start = 0
    for n_queries, n_keys in zip(segments.query_lengths, segments.key_lengths, strict=True):
        query_end = query_start + n_queries
        key_end = key_start + n_keys
        offset = key_end - query_end  # from a query's row to its own key's
        for start in range(query_start, query_end, TILE):
            stop = min(start + TILE, query_end)
            first_key = key_start
            if window:
                first_key = max(key_start, start + offset - window + 1)
            tiles.append(Tile(queries=slice(start, stop), keys=slice(first_key, stop + offset)))
        query_start = query_end
        key_start = key_end
    return tiles


def _probabilities(
    q: Tensor, k: Tensor, n_queries: int, scale: float, window: int | None, slopes: Tensor | None
) -> Tensor:
    """q: [kv_heads, queries x group, width], k: [kv_heads, keys, width] -> [kv_heads, queries x group, keys]."""
    kv_heads, n_rows, _ = q.shape
    n_keys = k.shape[1]
    scores = q.new_empty(kv_heads, n_rows, n_keys)
    scores.baddbmm_(q, k.mT, beta=0, alpha=scale)
    by_query = scores.unflatten(1, (n_queries, -1))  # a view: [kv_heads, queries, group, keys]
    _hide_future(by_query)
    if window and n_keys > window:
        _hide_past_window(by_query, window)
    if slopes is not None:
        _subtract_alibi(by_query, slopes)
    return scores.softmax(dim=2)


def _hide_future(scores: Tensor) -> None:
    """Only the last keys, the tile's own, can lie in a query's future."""
    n_queries = scores.shape[1]
    mask = scores.new_full((n_queries, n_queries), -torch.inf).triu_(1)
    scores[..., -n_queries:].add_(mask[:, None])


def _hide_past_window(scores: Tensor, window: int) -> None:
    _, n_queries, _, n_keys = scores.shape
    mask = scores.new_full((n_queries, n_keys), -torch.inf).tril_(n_keys - n_queries - window)
    scores.add_(mask[:, None])


def _subtract_alibi(scores: Tensor, slopes: Tensor) -> None:
    kv_heads, n_queries, group, n_keys = scores.shape
    distance = torch.arange(n_keys - n_queries, n_keys)[:, None] - torch.arange(n_keys)  # [queries, keys]
    scores.sub_(slopes.view(kv_heads, 1, group, 1) * distance[:, None])


def _read_rows(x: Tensor, tile: Tile, kv_heads: int) -> Tensor:
    """A tile's part of x: [all queries, heads, width] -> [kv_heads, queries x group, width]."""
    return _by_key_head(x[tile.queries], kv_heads).flatten(1, 2)


def _write_rows(x: Tensor, tile: Tile, rows: Tensor) -> None:
    """The reverse of `_read_rows`."""
    target = _by_key_head(x[tile.queries], kv_heads=len(rows))
    target.copy_(rows.view(target.shape))


def _by_key_head(x: Tensor, kv_heads: int) -> Tensor:
    """[queries, heads, width] -> a view, [kv_heads, queries, group, width]."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1)
