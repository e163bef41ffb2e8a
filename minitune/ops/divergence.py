"""Distillation's loss: how far the student's distribution q is from the teacher's p, over the whole vocabulary.

                  a token's loss                                    d_logits, for the student's
    forward_kl    sum of p log(p / q)                               q - p
    reverse_kl    sum of q log(q / p)                               q (log(q / p) - KL(q || p))
    jsd           (KL(p || m) + KL(q || m)) / 2, m = (p + q) / 2    q (log(q / m) - KL(q || m)) / 2

Forward KL makes the student cover all that the teacher might write. Reverse KL makes it write only what the teacher
would. The fused form is that of minitune/ops/loss.py. It applies both heads to a chunk of tokens at a time, so of the
teacher it needs only the last hidden states and the head.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.edits import reference
from minitune.ops.loss import CHUNK_TOKENS, ChunkedLoss, pick_loss, soft_cap


class Predictions(NamedTuple):
    """A teacher's, in the form that takes the least memory. Its logits are soft_cap(hidden @ head.T, cap)."""

    hidden: Tensor  # [tokens, its own width]
    head: Tensor  # [vocabulary, its own width]. If the student's has more rows, those are padding.
    cap: float | None

    def at(self, temperature: float) -> "Predictions":
        """The head is linear, so this divides the logits."""
        return Predictions(self.hidden / temperature, self.head, self.cap and self.cap / temperature)


@reference("divergence", checksum="a4c12068")
def reference_divergences(logits: Tensor, teacher_logits: Tensor, kind: str) -> Tensor:
    """The reference. Both are [tokens, vocabulary] -> [tokens] in fp32."""
    log_q = logits.float().log_softmax(dim=1)
    log_p = teacher_logits.float().log_softmax(dim=1)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(dim=1)

    if kind == "forward_kl":
        return kl(log_p, log_q)
    if kind == "reverse_kl":
        return kl(log_q, log_p)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (kl(log_p, log_m) + kl(log_q, log_m)) / 2


def fused_divergences(
    hidden: Tensor,
    head: Tensor,
    teacher: Predictions,
    kind: str,
    backend: Backend,
    new_ids: Tensor | None = None,
    new_weights: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """The reference's losses for the student's logits `hidden @ head.T`. The rest is as in `fused_token_losses`."""
    kernel = pick_loss("divergence", divergence, backend)
    vocab = len(teacher.head)

    def losses_of(logits: Tensor, chunk: slice, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        teacher_logits = teacher.hidden[chunk] @ teacher.head.T
        losses, _ = kernel(logits[:, :vocab], teacher_logits, scales, kind, cap, teacher.cap)
        logits[:, vocab:] = 0  # padding has no gradient
        return losses, logits

    return ChunkedLoss.apply(hidden, head, new_weights, new_ids, losses_of, CHUNK_TOKENS, torch.is_grad_enabled())


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    scales: Tensor | None,
    kind: str,
    cap: float | None = None,
    teacher_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss and, given `scales`, its d_logits times its scale, written over `logits`.

    It is the PyTorch fallback of kernels/divergence.py.
    """
    capped = soft_cap(logits, cap)
    log_q = capped.log_softmax(dim=1, dtype=torch.float32)
    log_p = soft_cap(teacher_logits, teacher_cap).log_softmax(dim=1, dtype=torch.float32)
    if kind == "forward_kl":
        p = log_p.exp()
        losses = log_p.sub_(log_q).mul_(p).sum(dim=1)
        d_logits = log_q.exp_().sub_(p)
    else:
        log_other = log_p if kind == "reverse_kl" else torch.logaddexp(log_p, log_q).sub_(math.log(2))
        q = log_q.exp()
        terms = log_q.sub_(log_other).mul_(q)
        losses = terms.sum(dim=1)
        d_logits = terms.sub_(q.mul_(losses[:, None]))
        if kind == "jsd":
            losses = (losses + (log_p.exp() * (log_p - log_other)).sum(dim=1)) / 2
            d_logits /= 2

    if scales is not None:
        if cap is not None:  # the cap's own derivative is 1 - tanh^2
            d_logits *= 1 - (capped / cap).square()
        logits.copy_(d_logits.mul_(scales[:, None]))
    return losses, logits
