"""Causal attention over packed examples. Inside each segment, and for each head:

    forward     p = softmax(q k^T scale + mask)      out = p v
    backward    dv = p^T d_out      dp = d_out v^T      ds = p (dp - sum(p dp))
                dq = ds k scale     dk = ds^T q scale

The reference writes out p, [queries, keys], and autograd keeps it, so its memory is quadratic in the example's length.
The fused form takes a tile of queries at a time, keeps only q, k and v, and finds p again in backward. Flash attention
does much the same on a GPU in one kernel.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.batch import Segments
from minitune.device import is_traced
from minitune.ops.backend import BF16_SCORES, Backend
from minitune.ops.decode_attention import CachedSegments, can_read_in_place, decode_attention
from minitune.ops.edits import reference
from minitune.ops.flash_attention import can_use_flash, flash_attention

TILE = 128  # queries


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    backend: Backend,
    window: int | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q: [tokens, heads, width]. k and v: [tokens, kv_heads, width], each shared by heads / kv_heads heads.

    Llama has none of the rest. With a sliding `window`, a query sees only that many keys, its own included. With
    `slopes` (ALiBi), each head's scores fall by its slope for every token of distance. With `sinks` (gpt-oss), each
    head has one more score, which is learned and belongs to no key, so the head can attend to nothing at all.
    """
    group = segments.group
    if group:  # context parallelism: each rank attends over all the tokens, for a few of the heads
        q, k, v = map(group.tokens_to_heads, (q, k, v))
        slopes, sinks = (None if x is None else group.own(x) for x in (slopes, sinks))
        own_heads = attention(q, k, v, replace(segments, group=None), scale, backend, window, slopes, sinks)
        own_tokens: Tensor = group.heads_to_tokens(own_heads)
        return own_tokens

    q = segments.select_queries(q)
    learns_slopes = slopes is not None and slopes.requires_grad  # only autograd would give them a gradient
    if not backend.fuses("attention") or learns_slopes:
        return reference_attention(q, k, v, segments, scale, window, slopes, sinks)
    if isinstance(segments, CachedSegments) and can_read_in_place(k, v, segments, backend):
        return decode_attention(q, k, v, segments, scale, backend, window, slopes, sinks)

    v = v.contiguous()  # v is a view of q, k and v side by side. Without a copy, backward would keep all three.
    if can_use_flash(k, backend, slopes, sinks):
        return flash_attention(q, k, v, segments, scale, window, sinks)
    dtype = q.dtype if BF16_SCORES in backend.fast and sinks is None else torch.float32
    return TiledAttention.apply(q, k, v, sinks, segments, Scoring(scale, window, slopes, dtype))


@reference("attention", checksum="ca4285ab")
def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    group = q.shape[1] // k.shape[1]  # each head gets a copy of its group's keys and values
    all_queries = q.float().split(segments.query_lengths)
    all_keys = segments.gather_keys(k).float().repeat_interleave(group, dim=1).split(segments.key_lengths)
    all_values = segments.gather_keys(v).float().repeat_interleave(group, dim=1).split(segments.key_lengths)

    outputs = []
    for queries, keys, values in zip(all_queries, all_keys, all_values, strict=True):
        scores = scale * torch.einsum("qhd,khd->hqk", queries, keys)  # [heads, queries, keys]
        distance = _distances(len(queries), len(keys), q.device)
        if slopes is not None:
            scores = scores - slopes[:, None, None] * distance
        is_hidden = (distance < 0) | (distance >= (window or len(keys)))
        scores = scores.masked_fill(is_hidden, -torch.inf)
        p = scores.softmax(dim=2) if sinks is None else _softmax_with_sinks(scores, sinks[:, None, None])
        outputs.append(torch.einsum("hqk,khd->qhd", p, values))
    return torch.cat(outputs).to(q.dtype)


@reference("attention", checksum="85b9fb14")
def _distances(n_queries: int, n_keys: int, device: torch.device) -> Tensor:
    """[queries, keys]: how far each key lies before each query. The queries are at the last of the keys' positions."""
    positions = torch.arange(n_keys, dtype=torch.int32, device=device)
    return positions[n_keys - n_queries :, None] - positions


@reference("attention", checksum="b1508717")
def _softmax_with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    sink_scores = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sink_scores], dim=-1).softmax(dim=-1)[..., :-1]


class Scoring(NamedTuple):
    """How a query and a key make a score."""

    scale: float
    window: int | None
    slopes: Tensor | None
    dtype: torch.dtype


class Tile(NamedTuple):
    """A few of one segment's queries, and the keys that they can see. The last key is the last query's own."""

    queries: slice  # in q
    keys: slice | Tensor  # in k and v
    n_queries: int
    n_keys: int


class TiledAttention(torch.autograd.Function):
    """Attention in memory that is linear in the tokens, for a CPU and wherever else flash attention cannot run.

    Each matmul is batched over the key heads. The query heads that share one are laid out as more queries.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, segments: Segments, scoring: Scoring
    ) -> Tensor:
        tiles = _cut_into_tiles(segments, scoring.window)
        if is_traced(q):  # the planner only wants the peak of memory
            tiles = [max(tiles, key=lambda tile: tile.n_queries * tile.n_keys)]
        ctx.save_for_backward(q, k, v, sinks)
        ctx.tiles = tiles
        ctx.scoring = scoring

        n_queries, heads, _ = q.shape
        _, kv_heads, value_width = v.shape
        out = q.new_empty(n_queries, heads, value_width)
        for tile in tiles:
            p = _probabilities(_read_queries(q, tile, kv_heads), _read_keys(k, tile), tile, scoring, sinks)
            _write_queries(out, tile, torch.bmm(p.to(v.dtype), _read_keys(v, tile)))
            del p  # or it would live on beside the next tile's
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        kv_heads = k.shape[1]
        dq = q.new_empty(q.shape)
        dk = k.new_zeros(k.shape, dtype=torch.float32)  # sums over many tiles, where 16 bits would add error
        dv = v.new_zeros(v.shape, dtype=torch.float32)
        d_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)

        for tile in ctx.tiles:
            tile_q = _read_queries(q, tile, kv_heads)
            tile_k = _read_keys(k, tile)
            tile_d_out = _read_queries(d_out, tile, kv_heads)
            p = _probabilities(tile_q, tile_k, tile, ctx.scoring, sinks)
            _add_to_keys(dv, tile, torch.bmm(p.to(v.dtype).mT, tile_d_out))

            dp = torch.bmm(tile_d_out, _read_keys(v, tile).mT).to(p.dtype)
            ds = torch._softmax_backward_data(dp, p, 2, p.dtype)  # p (dp - sum(p dp))
            del p, dp
            if d_sinks is not None:  # a softmax's gradients add up to zero, so the sink has what the keys lack
                d_sinks -= ds.sum(dim=2).unflatten(1, (tile.n_queries, -1)).sum(dim=1).flatten()
            ds = ds.to(q.dtype)
            _write_queries(dq, tile, torch.bmm(ds, tile_k))
            _add_to_keys(dk, tile, torch.bmm(ds.mT, tile_q))
            del ds

        dq.mul_(ctx.scoring.scale)
        dk.mul_(ctx.scoring.scale)
        return dq, dk.to(k.dtype), dv.to(v.dtype), d_sinks, None, None


def _cut_into_tiles(segments: Segments, window: int | None) -> list[Tile]:
    tiles = []
    query_start = 0
    key_start = 0
    for n_queries, n_keys in zip(segments.query_lengths, segments.key_lengths, strict=True):
        query_end = query_start + n_queries
        key_end = key_start + n_keys
        offset = key_end - query_end  # from a query's place to its own key's
        for start in range(query_start, query_end, TILE):
            stop = min(start + TILE, query_end)
            first_key = max(key_start, start + offset - window + 1) if window else key_start
            keys = slice(first_key, stop + offset)
            in_k = keys if segments.key_index is None else segments.key_index[keys]
            tiles.append(Tile(slice(start, stop), in_k, stop - start, keys.stop - keys.start))
        query_start = query_end
        key_start = key_end
    return tiles


def _probabilities(q: Tensor, k: Tensor, tile: Tile, scoring: Scoring, sinks: Tensor | None) -> Tensor:
    """q: [kv_heads, queries x group, width], k: [kv_heads, keys, width] -> p: [kv_heads, queries x group, keys]."""
    kv_heads, n_rows, _ = q.shape
    n_queries = tile.n_queries
    scores = q.new_empty(kv_heads, n_rows, tile.n_keys, dtype=scoring.dtype)
    scores.baddbmm_(q.to(scoring.dtype), k.to(scoring.dtype).mT, beta=0, alpha=scoring.scale)
    by_query = scores.unflatten(1, (n_queries, -1))  # a view: [kv_heads, queries, group, keys]

    # The causal mask. Only the last keys, the tile's own, can lie in a query's future.
    future = scores.new_full((n_queries, n_queries), -torch.inf).triu_(1)
    by_query[..., -n_queries:].add_(future[:, None])

    if scoring.window and tile.n_keys > scoring.window:
        too_far = scores.new_full((n_queries, tile.n_keys), -torch.inf).tril_(tile.n_keys - n_queries - scoring.window)
        by_query.add_(too_far[:, None])
    if scoring.slopes is not None:
        distance = _distances(n_queries, tile.n_keys, q.device)
        by_query.sub_(scoring.slopes.view(kv_heads, 1, -1, 1) * distance[:, None])
    if sinks is not None:
        return _softmax_with_sinks(by_query, sinks.view(kv_heads, 1, -1, 1)).flatten(1, 2)
    return scores.softmax(dim=2)


def _read_queries(x: Tensor, tile: Tile, kv_heads: int) -> Tensor:
    """[all queries, heads, width] -> [kv_heads, the tile's queries x group, width]."""
    return _by_key_head(x[tile.queries], kv_heads).flatten(1, 2)


def _write_queries(x: Tensor, tile: Tile, values: Tensor) -> None:
    target = _by_key_head(x[tile.queries], kv_heads=len(values))
    target.copy_(values.view(target.shape))


def _by_key_head(x: Tensor, kv_heads: int) -> Tensor:
    """[queries, heads, width] -> a view, [kv_heads, queries, group, width]."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1)


def _read_keys(x: Tensor, tile: Tile) -> Tensor:
    """[all keys, kv_heads, width] -> [kv_heads, the tile's keys, width]."""
    keys = x[tile.keys] if isinstance(tile.keys, slice) else x.index_select(0, tile.keys)
    return keys.transpose(0, 1).contiguous()


def _add_to_keys(x: Tensor, tile: Tile, values: Tensor) -> None:
    """A prefix that several segments share gets a gradient from each."""
    if isinstance(tile.keys, slice):
        x[tile.keys].add_(values.transpose(0, 1))
    else:
        x.index_add_(0, tile.keys, values.transpose(0, 1).to(x.dtype, memory_format=torch.contiguous_format))
