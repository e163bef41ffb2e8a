"""Causal attention over packed examples: softmax(q k^T scale) v, inside each segment.

No [tokens, tokens] mask is ever built. The plain code gives PyTorch's attention one segment at a time, and a long
segment in chunks. Flash attention takes the segments' offsets, and does them all in one launch.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minitune.batch import Segments
from minitune.ops.backend import SPLIT, Backend
from minitune.ops.fused.attention import attend_fastest
from minitune.ops.fused.cached_attention import attend_in_place, can_read_in_place
from minitune.ops.fused.split_attention import SplitAttention, can_split
from minitune.ops.fused.wide_attention import attend_in_groups, is_wide

# Not cuDNN, which has been reported to give NaN gradients under an explicit mask.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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

    With a `window`, a query sees only that many keys, its own included. With `slopes` (ALiBi), each head's
    scores fall by its slope for every token of distance. sinks.py explains gpt-oss's `sinks`.
    """
    if can_read_in_place(k, v, segments, backend):  # a faster form, for generating
        return attend_in_place(q, k, v, segments, scale, backend, window, slopes, sinks)
    if segments.query_index is not None:
        q = q.index_select(0, segments.query_index)
    v = v.contiguous()  # v is a view of q, k and v side by side. Without a copy, backward would keep all three.

    if SPLIT in backend.fast and can_split(k, v, segments, window, slopes, sinks):  # a faster form, for CPUs in fp32
        return SplitAttention.apply(q, k, v, segments, scale)

    if is_wide(segments, len(k)):  # this same code, on a few segments at a time
        attend = partial(attention, scale=scale, backend=backend, window=window, slopes=slopes, sinks=sinks)
        return attend_in_groups(attend, q, k, v, segments)

    # Lay each segment's keys and values end to end, and attend within each.
    if segments.key_index is not None:
        k = _gather_rows(k, segments.key_index)
        v = _gather_rows(v, segments.key_index)

    # By the function below, or by a faster form of it.
    return attend_fastest(_attend_in_each_segment, q, k, v, segments, scale, backend, window, slopes, sinks)


def _attend_in_each_segment(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None, slopes: Tensor | None
) -> Tensor:
    # Each head gets a copy of its group's keys. PyTorch can group heads itself, but on older cards
    # only with its slowest kernel, which keeps all [queries, keys] scores.
    group = q.shape[1] // k.shape[1]
    if group > 1:
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)

    all_queries = q.split(segments.query_lengths)
    all_keys = k.split(segments.key_lengths)
    all_values = v.split(segments.key_lengths)
    outputs = []
    with sdpa_kernel(SDPA_KERNELS):
        for queries, keys, values in zip(all_queries, all_keys, all_values, strict=True):
            mask = _mask(queries, len(keys), window, slopes)
            out = F.scaled_dot_product_attention(
                _heads_first(queries),
                _heads_first(keys),
                _heads_first(values),
                mask,
                is_causal=mask is None,
                scale=scale,
            )
            outputs.append(out.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _mask(queries: Tensor, n_keys: int, window: int | None, slopes: Tensor | None) -> Tensor | None:
    """One segment's mask, or None where `is_causal` will do.

    `is_causal` lines the queries up with the first keys. Ours line up with the last, so fewer queries need a mask.
    """
    window = window or n_keys
    if len(queries) == n_keys and n_keys <= window and slopes is None:
        return None
    key_positions = torch.arange(n_keys, dtype=torch.int32, device=queries.device)
    query_positions = key_positions[n_keys - len(queries) :]
    distance = query_positions[:, None] - key_positions  # [queries, keys]
    visible = (distance >= 0) & (distance < window)
    if slopes is None:
        return visible
    bias = -slopes[None, :, None, None] * distance.to(slopes.dtype)
    return bias.masked_fill_(~visible, -torch.inf).to(queries.dtype)


def _heads_first(x: Tensor) -> Tensor:
    """[tokens, heads, width] -> [1, heads, tokens, width]."""
    return x.transpose(0, 1)[None]


def _gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """x[index]. `embedding` is a gather whose backward adds rows up in a fixed order, so results repeat."""
    return F.embedding(index, x.flatten(1)).unflatten(1, x.shape[1:])
