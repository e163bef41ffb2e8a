"""Attention on a GPU: every segment in one launch, by PyTorch's variable-length flash attention.

It is the idea of attention.py's tiles, in a kernel whose scores never leave the chip.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from minitune.batch import Segments
from minitune.ops.backend import FLASH, SINKS, Backend

WIDEST = 256  # head. Gemma 4 has some layers with wider ones.
EVERY_KEY = -1
NO_DROPOUT = 0.0
IS_CAUSAL = True
# Each segment gathers a copy of the keys that it shares. For a chat of 200 turns, those copies would outweigh all its
# other activations. Past both of these limits, only one group's exist at a time, and backward gathers them again.
KEYS_PER_TOKEN = 8
LEAST_KEYS = 2**15


def can_use_flash(k: Tensor, backend: Backend, slopes: Tensor | None, sinks: Tensor | None) -> bool:
    path = FLASH if sinks is None else SINKS
    return path in backend.fast and slopes is None and k.shape[2] <= WIDEST


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """As `attention`, with q cut down to the queries."""
    most_keys = max(KEYS_PER_TOKEN * len(k), LEAST_KEYS)
    is_packed = type(segments) is Segments  # and not a step of decoding
    if not is_packed or sum(segments.key_lengths) <= most_keys:
        return _gather_and_attend(q, k, v, segments, scale, window, sinks)

    groups = _groups(segments, most_keys)
    queries = q.split([sum(group.query_lengths) for group in groups])
    outputs = []
    for own_q, group in zip(queries, groups, strict=True):
        arguments = (own_q, k, v, group, scale, window, sinks)
        outputs.append(checkpoint(_gather_and_attend, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs)


def _gather_and_attend(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    k = segments.gather_keys(k)
    v = segments.gather_keys(v)
    value_width = v.shape[2]
    if value_width < k.shape[2]:  # as in DeepSeek's models. The kernel takes one width.
        v = F.pad(v, (0, k.shape[2] - value_width))

    out: Tensor = FlashAttention.apply(q, k, v, None if sinks is None else sinks.float(), segments, scale, window)
    return out if value_width == out.shape[2] else out[..., :value_width]


def _keys_to_the_left(segments: Segments, window: int | None) -> int:
    return window - 1 if window and window < max(segments.key_lengths) else EVERY_KEY


class FlashAttention(torch.autograd.Function):
    """The two kernels behind PyTorch's `varlen_attn`, which takes the host several times as long, and hides `lse`.

    They know nothing of gpt-oss's sinks. A sink only adds to the softmax's denominator, whose log is `lse`:

        whole_lse = log(exp(lse) + exp(sink))        out = flash's output * exp(lse - whole_lse)

    Flash's backward finds each probability again as exp(score - lse), and the softmax's gradient from sum(out d_out).
    Given the whole `lse` and the shrunk output, both are right for the softmax with the sink. Autograd cannot be left
    to it, since flash sends no gradient through `lse`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        segments: Segments,
        scale: float,
        window: int | None,
    ) -> Tensor:
        longest = max(segments.query_lengths), max(segments.key_lengths)
        ctx.arguments = (segments.cu_seqlens_q, segments.cu_seqlens_k, *longest, NO_DROPOUT, IS_CAUSAL)
        ctx.options = {"scale": scale, "window_size_left": _keys_to_the_left(segments, window), "window_size_right": 0}
        flash = torch.ops.aten._flash_attention_forward.default
        out, lse, rng_state, unused, _ = flash(q, k, v, *ctx.arguments, return_debug_mask=False, **ctx.options)

        whole_lse = lse  # [heads, queries]
        if sinks is not None:
            whole_lse = torch.logaddexp(lse, sinks[:, None])
            out.mul_((lse - whole_lse).exp().T[..., None])
        ctx.save_for_backward(q, k, v, sinks, out, whole_lse, rng_state, unused)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, rng_state, unused = ctx.saved_tensors
        flash = torch.ops.aten._flash_attention_backward.default
        dq, dk, dv = flash(d_out.contiguous(), q, k, v, out, lse, *ctx.arguments, rng_state, unused, **ctx.options)

        d_sinks = None
        if ctx.needs_input_grad[3]:
            p_of_sink = (sinks[:, None] - lse).exp()
            d_sinks = -(p_of_sink * (out.float() * d_out).sum(dim=2).T).sum(dim=1)
        return dq, dk, dv, d_sinks, None, None, None


def _groups(segments: Segments, most_keys: int) -> list[Segments]:
    assert segments.key_index is not None
    key_starts = [0, *accumulate(segments.key_lengths)]
    n_segments = len(segments.key_lengths)
    groups = []
    first = 0
    for end in range(1, n_segments + 1):
        if end < n_segments and key_starts[end + 1] - key_starts[first] <= most_keys:
            continue
        group = Segments(
            query_lengths=segments.query_lengths[first:end],
            key_lengths=segments.key_lengths[first:end],
            cu_seqlens_q=segments.cu_seqlens_q[first : end + 1] - segments.cu_seqlens_q[first],
            cu_seqlens_k=segments.cu_seqlens_k[first : end + 1] - segments.cu_seqlens_k[first],
            key_index=segments.key_index[key_starts[first] : key_starts[end]],
        )
        groups.append(group)
        first = end
    return groups
