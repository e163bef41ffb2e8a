"""Causal attention over packed examples: softmax(q k^T scale) v, inside each segment.

No [tokens, tokens] mask is ever built. Flash attention takes the segments' offsets and does them all in
one launch; its twin gives PyTorch's attention one segment at a time.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from minitune.batch import Segments
from minitune.ops.backend import FLASH, TILED, Backend
from minitune.ops.fused.tiled_attention import TiledAttention

# Not cuDNN, which has been reported to give NaN gradients under an explicit mask.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    backend: Backend,
    window: int | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    """q: [queries, heads, width]. k and v: [keys, kv_heads, width], each shared by heads / kv_heads heads.

    With a `window`, a query sees only that many keys, its own included. With `slopes` (ALiBi), each head's
    scores fall by its slope for every token of distance.
    """
    if segments.key_index is not None:  # `embedding` is a gather whose backward adds rows up in a fixed order
        k, v = (F.embedding(segments.key_index, x.flatten(1)).unflatten(1, x.shape[1:]) for x in (k, v))
    if segments.query_index is not None:
        q = q.index_select(0, segments.query_index)
    v = v.contiguous()  # or saving it would keep the whole of the fused projection that it is a slice of
    if TILED in backend.fast:
        return cast(Tensor, TiledAttention.apply(q, k, v, segments, scale, window, slopes))
    width = v.shape[2]
    if width < k.shape[2]:  # latent attention's values are narrower, and the fast kernels take one width
        v = F.pad(v, (0, k.shape[2] - width))
    if FLASH in backend.fast and slopes is None:
        out = _flash(q, k, v, segments, scale, window)
    else:
        out = _per_segment(q, k, v, segments, scale, window, slopes)
    return out if width == out.shape[2] else out[..., :width]


def _per_segment(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None, slopes: Tensor | None
) -> Tensor:
    # Given fewer key heads, a T4 would fall back on the backend that stores every score.
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    pieces = q.split(segments.query_lengths), k.split(segments.key_lengths), v.split(segments.key_lengths)
    outputs = []
    with sdpa_kernel(BACKENDS):
        for queries, keys, values in zip(*pieces, strict=True):
            mask = _mask(queries, len(keys), window, slopes)
            q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))  # [1, heads, tokens, width]
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
            outputs.append(out.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _mask(q: Tensor, n_keys: int, window: int | None, slopes: Tensor | None) -> Tensor | None:
    """One segment's mask, or None where `is_causal` will do. That takes queries to be the first positions."""
    window = window or n_keys
    if len(q) == n_keys <= window and slopes is None:
        return None
    positions = torch.arange(n_keys, dtype=torch.int32, device=q.device)
    distance = positions[n_keys - len(q) :, None] - positions
    visible = (distance >= 0) & (distance < window)
    if slopes is None:
        return visible
    return (-slopes[None, :, None, None] * distance).masked_fill_(~visible, -torch.inf).to(q.dtype)


def _flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None) -> Tensor:
    offsets = segments.query_offsets, segments.key_offsets
    longest = max(segments.query_lengths), max(segments.key_lengths)
    # Keys to the left (-1 is all of them), and none to the right. The default is not causal.
    left = window - 1 if window and window < longest[1] else -1
    return _varlen_attn()(q, k, v, *offsets, *longest, scale=scale, window_size=(left, 0))


@cache
def _varlen_attn() -> Callable[..., Any]:
    """torch 2.11 takes grouped heads as they come. Later versions must be told."""
    from torch.nn.attention.varlen import varlen_attn

    must_be_told = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if must_be_told else varlen_attn
