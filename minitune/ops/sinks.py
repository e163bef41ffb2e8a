"""Attention with sinks, as in gpt-oss. Each head has one more score, which is learned and belongs to no key.

    p = softmax([q k^T scale, sink])        out = p v, without the sink's column

So a head can attend to nothing at all. PyTorch's own attention has no place for a sink, so the plain code writes the
scores out, for a few queries at a time.
"""

from functools import partial

import torch
from torch import Tensor

from minitune.batch import Segments
from minitune.ops.backend import SINKS, Backend
from minitune.ops.fused.chunked_attention import CHUNK, ChunkedAttention
from minitune.ops.fused.flash_sinks import FlashWithSinks


def attention_with_sinks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor,
    segments: Segments,
    scale: float,
    backend: Backend,
    window: int | None,
) -> Tensor:
    """As `attention`, once that has laid each segment's keys and values end to end. sinks: [heads]."""
    sinks = sinks.float()
    if SINKS in backend.fast:
        return FlashWithSinks.apply(q, k, v, sinks, segments, scale, window)

    attend = partial(_attend, scale=scale, window=window)
    all_queries = q.split(segments.query_lengths)
    all_keys = k.split(segments.key_lengths)
    all_values = v.split(segments.key_lengths)
    outputs = []
    for queries, keys, values in zip(all_queries, all_keys, all_values, strict=True):
        if len(keys) <= CHUNK:
            outputs.append(attend(queries, keys, values, sinks))
        else:  # it keeps no scores for backward
            outputs.append(ChunkedAttention.apply(attend, queries, keys, values, window, sinks))
    return torch.cat(outputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, scale: float, window: int | None) -> Tensor:
    """One segment. g counts the key heads, and h the query heads that share each."""
    n_keys, kv_heads, _ = k.shape
    scores = torch.einsum("qghd,kgd->ghqk", scale * q.unflatten(1, (kv_heads, -1)), k).float()

    key_positions = torch.arange(n_keys, device=q.device)
    distance = key_positions[n_keys - len(q) :, None] - key_positions  # [queries, keys]
    scores = scores.masked_fill((distance < 0) | (distance >= (window or n_keys)), -torch.inf)

    sink_scores = sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
    p = torch.cat([scores, sink_scores], dim=3).softmax(dim=3)[..., :-1]
    return torch.einsum("ghqk,kgd->qghd", p.to(v.dtype), v).flatten(1, 2)
