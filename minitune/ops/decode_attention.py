"""Attention while decoding: one query for each sequence, whose keys are read where they lie in the KV cache.

Any other form would gather those keys, and so copy the cache for every token. On a GPU this is a Triton kernel. On a
CPU it is cascade attention, which reads a shared prefix once for all its readers:

              prefix    slot 0   slot 1
    query 0   x x x x   x x x               The slots are one call, as a batch.
    query 1   x x x x            x x .      Each prefix is another, in which many queries make a real matmul.

The parts' outputs are then weighted by their softmax denominators, whose logs are `lse`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from minitune.batch import Segments
from minitune.ops.backend import CACHED, CASCADE, Backend, kernel_file

HIDDEN = -1e30  # not infinity, since a window may hide all of a block
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class KeyBlock(NamedTuple):
    """Neighbouring rows of the cache: a shared prefix that all `queries` read, or a slot for each of them."""

    queries: slice | Tensor
    first_row: int
    slot_rows: int  # from one slot to the next, or 0 for a prefix
    distances: Tensor  # [queries, keys] from each key's position up to the query's. Below 0, there is no key yet.

    @property
    def is_shared(self) -> bool:
        return self.slot_rows == 0


@dataclass(frozen=True, kw_only=True)
class CachedSegments(Segments):
    """Where each query's keys are, as a table for the kernel and as blocks for a CPU. sampling/passes.py makes it."""

    table: Tensor  # [slots, longest] the cache's row for each position of the sequence in each slot
    slots: Tensor  # [queries]
    positions: Tensor  # [queries]
    blocks: list[KeyBlock]  # the slots come first, and in the queries' order
    masks: dict[object, Tensor | None] = field(default_factory=dict)  # the first layer makes them for the others


def can_read_in_place(k: Tensor, v: Tensor, segments: CachedSegments, backend: Backend) -> bool:
    has_path = CACHED in backend.fast or (CASCADE in backend.fast and bool(segments.blocks))
    return has_path and k.shape == v.shape


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: CachedSegments,
    scale: float,
    backend: Backend,
    window: int | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """As `attention`. k and v are a layer's whole cache."""
    if CACHED not in backend.fast:
        return _cascade(q, k, v, segments, scale, window, slopes, sinks)
    kernel = kernel_file(CACHED).cached_attention
    out: Tensor = kernel(q, k, v, segments.table, segments.slots, segments.positions, scale, window, slopes, sinks)
    return out


def _cascade(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: CachedSegments,
    scale: float,
    window: int | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    parts = []
    for number, block in enumerate(segments.blocks):
        key = (number, q.shape[1], k.shape[1], window, slopes)
        if key not in segments.masks:
            segments.masks[key] = _mask(block, *key[1:])
        parts.append(_attend(q[block.queries], k, v, block, segments.masks[key], scale))
    if len(parts) == 1 and sinks is None:
        return parts[0][0]

    own = [part for part, block in zip(parts, segments.blocks, strict=True) if not block.is_shared]
    out = torch.cat([part_out for part_out, _ in own]).float()
    lse = torch.cat([part_lse for _, part_lse in own])
    for block, (part_out, part_lse) in zip(segments.blocks[len(own) :], parts[len(own) :], strict=True):
        so_far = lse[block.queries]
        share = torch.sigmoid(part_lse - so_far)  # of the whole denominator
        out[block.queries] = out[block.queries].lerp(part_out.float(), share)
        lse[block.queries] = torch.logaddexp(so_far, part_lse)
    if sinks is not None:  # a sink is one more part, whose output is zero
        out *= torch.sigmoid(lse - sinks.float()[:, None])
    return out.to(q.dtype)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, block: KeyBlock, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, like q, and `lse`, [queries, heads, 1]."""
    out, lse = _flash(_by_key_head(q, block, k.shape[1]), _view(k, block), _view(v, block), attn_mask=mask, scale=scale)
    if block.is_shared:
        out, lse = (x[0].unflatten(1, (len(q), -1)).transpose(0, 1) for x in (out, lse))
    return out.reshape(q.shape), lse.reshape(*q.shape[:2], 1)


def _view(cache: Tensor, block: KeyBlock) -> Tensor:
    """[slots, kv_heads, keys, width], where a prefix is one slot."""
    _, kv_heads, width = cache.shape
    n_queries, n_keys = block.distances.shape
    row = cache.stride(0)
    shape = (1 if block.is_shared else n_queries, kv_heads, n_keys, width)
    strides = (block.slot_rows * row, cache.stride(1), row, cache.stride(2))
    return cache.as_strided(shape, strides, cache.storage_offset() + block.first_row * row)


def _mask(block: KeyBlock, heads: int, kv_heads: int, window: int | None, slopes: Tensor | None) -> Tensor | None:
    """What is added to the scores, or None if that is nothing."""
    distances = block.distances[:, None]  # [queries, 1, keys]
    is_hidden = (distances < 0) | (distances >= window) if window else distances < 0
    if slopes is None and not is_hidden.any():
        return None
    bias = torch.where(is_hidden, HIDDEN, 0.0 if slopes is None else -slopes.float()[:, None] * distances)
    return _by_key_head(bias.expand(-1, heads, -1), block, kv_heads)


def _by_key_head(x: Tensor, block: KeyBlock, kv_heads: int) -> Tensor:
    """[queries, heads, width] -> [slots, kv_heads, every head of every query that reads those keys, width]."""
    grouped = x.unflatten(1, (kv_heads, -1))
    return grouped.transpose(0, 1).flatten(1, 2)[None] if block.is_shared else grouped
