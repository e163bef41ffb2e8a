"""Causal attention over packed examples: softmax(q k^T scale) v, inside each segment.

No [tokens, tokens] mask is ever built. Flash attention takes the segments' offsets and does them all in
one launch; its twin gives PyTorch's attention one segment at a time.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minitune.batch import Segments
from minitune.ops.paths import FLASH, Paths

# Not cuDNN, which has been reported to give NaN gradients under an explicit mask.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, paths: Paths) -> Tensor:
    """q: [queries, heads, width]. k and v: [keys, kv_heads, width], each shared by heads / kv_heads heads."""
    if segments.key_index is not None:
        k, v = k.index_select(0, segments.key_index), v.index_select(0, segments.key_index)
    return (_flash if FLASH in paths.fast else _per_segment)(q, k, v, segments, scale)


def _per_segment(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    # Given fewer key heads, a T4 would fall back on the backend that stores every score.
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    pieces = q.split(segments.query_lengths), k.split(segments.key_lengths), v.split(segments.key_lengths)
    with sdpa_kernel(BACKENDS):
        return torch.cat([_one_segment(*qkv, scale) for qkv in zip(*pieces, strict=True)])


def _one_segment(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    mask = None
    if len(q) < len(k):  # `is_causal` would take the queries for the first positions, and they are the last
        mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, width]
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale)
    return out.squeeze(0).transpose(0, 1)


def _flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    offsets = segments.query_offsets, segments.key_offsets
    longest = max(segments.query_lengths), max(segments.key_lengths)
    # The window is every key to the left and none to the right. The default is not causal.
    return _varlen_attn()(q, k, v, *offsets, *longest, scale=scale, window_size=(-1, 0))


@cache
def _varlen_attn() -> Callable[..., Any]:
    """torch 2.11 takes grouped heads as they come. Later versions must be told."""
    from torch.nn.attention.varlen import varlen_attn

    must_be_told = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if must_be_told else varlen_attn
