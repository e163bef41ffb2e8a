"""Attention with sinks, by flash attention, which knows nothing of them.

Flash gives its output, and `lse`, the log of its softmax's denominator. A sink only adds to that denominator:

    whole_lse = log(exp(lse) + exp(sink))        out = flash's output * exp(lse - whole_lse)

Flash's backward finds each probability again as exp(score - lse), and the softmax's gradient from sum(out d_out). Given
the whole `lse` and the shrunk output, both are right for the softmax with the sink. Autograd cannot be left to it,
since flash sends no gradient through `lse`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.batch import Segments
from minitune.ops.fused.flash_attention import keys_to_the_left

NO_DROPOUT = 0.0
IS_CAUSAL = True


class FlashWithSinks(torch.autograd.Function):
    """`ops.sinks.attention_with_sinks`, as one node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, segments: Segments, scale: float, window: int | None
    ) -> Tensor:
        longest = max(segments.query_lengths), max(segments.key_lengths)
        ctx.arguments = (segments.query_offsets, segments.key_offsets, *longest, NO_DROPOUT, IS_CAUSAL)
        ctx.options = {"scale": scale, "window_size_left": keys_to_the_left(segments, window), "window_size_right": 0}
        flash = torch.ops.aten._flash_attention_forward
        out, lse, rng_state, unused, _ = flash(q, k, v, *ctx.arguments, return_debug_mask=False, **ctx.options)

        whole_lse = torch.logaddexp(lse, sinks[:, None])  # [heads, queries]
        out.mul_((lse - whole_lse).exp().T[..., None])
        ctx.save_for_backward(q, k, v, sinks, out, whole_lse, rng_state, unused)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, rng_state, unused = ctx.saved_tensors
        flash = torch.ops.aten._flash_attention_backward
        dq, dk, dv = flash(d_out.contiguous(), q, k, v, out, lse, *ctx.arguments, rng_state, unused, **ctx.options)

        d_sinks = None
        if ctx.needs_input_grad[3]:
            p_of_sink = (sinks[:, None] - lse).exp()
            d_sinks = -(p_of_sink * (out.float() * d_out).sum(dim=2).T).sum(dim=1)
        return dq, dk, dv, d_sinks, None, None, None
