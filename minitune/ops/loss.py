"""The head and the cross-entropy loss as one operation, a chunk of rows at a time.

    logits = h W^T      loss = logsumexp(logits) - logits[target]      d_logits = softmax(logits) - onehot

The logits of 8,192 tokens over a vocabulary of 128,256 take 4 GiB in fp32, and autograd keeps several
such tensors. Here only one chunk's logits exist at a time, and none are kept.

A row's loss depends on that row of h alone. So forward can already find its slope, d_logits W, while the
logits are at hand, and backward just multiplies it by whatever weight the objective gave that row. The
head's own gradient mixes rows and needs their weights first, so a trained head computes its logits twice.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.paths import Paths

CHUNK_ROWS = 256
# Most probabilities are too small for fp16, and forward does not know the loss scale yet. So slopes are
# found this many times too large. It is a power of two, which costs no rounding.
SLOPE_SCALE = 1024.0


def cross_entropy(logits: Tensor, targets: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's loss and, given `scales`, its d_logits times its scale, written over `logits`."""
    log_p = torch.log_softmax(logits, dim=-1, dtype=torch.float32)
    log_p_target = log_p.gather(1, targets[:, None])
    if scales is not None:
        d_logits = log_p.exp_().scatter_(1, targets[:, None], log_p_target.expm1())
        logits.copy_(d_logits.mul_(scales[:, None]))
    return -log_p_target[:, 0], logits


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, head: Tensor, targets: Tensor, paths: Paths, chunk: int, grad: bool) -> Tensor:
        ctx.kernel = paths.pick("cross_entropy", cross_entropy)
        ctx.chunks = [slice(start, start + chunk) for start in range(0, len(h), chunk)]
        weight = head.to(h.dtype)
        losses = h.new_empty(len(h), dtype=torch.float32)
        slopes = torch.empty_like(h) if grad and ctx.needs_input_grad[0] else None
        for rows in ctx.chunks:
            scales = None if slopes is None else torch.full_like(losses[rows], SLOPE_SCALE)
            losses[rows], d_logits = ctx.kernel(h[rows] @ weight.T, targets[rows], scales)
            if slopes is not None:
                slopes[rows] = d_logits @ weight
            del d_logits  # or it would live on beside the next chunk's logits
        ctx.save_for_backward(slopes, h if ctx.needs_input_grad[1] else None, head, targets)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        slopes, h, head, targets = ctx.saved_tensors
        dh = d_head = None
        if slopes is not None:
            dh = (slopes * (d_losses / SLOPE_SCALE)[:, None]).to(slopes.dtype)
        if h is not None:
            weight = head.to(h.dtype)
            d_head = torch.zeros_like(head, dtype=torch.float32)  # in 16 bits, each chunk would add error
            for rows in ctx.chunks:
                d_head += ctx.kernel(h[rows] @ weight.T, targets[rows], d_losses[rows])[1].T @ h[rows]
        return dh, d_head, None, None, None, None


def token_losses(h: Tensor, head: Tensor, targets: Tensor, paths: Paths, chunk: int = CHUNK_ROWS) -> Tensor:
    """h: [rows, hidden], head: [vocabulary, hidden], targets: [rows] -> [rows] in fp32, differentiable."""
    if paths.plain:
        return F.cross_entropy((h @ head.to(h.dtype).T).float(), targets, reduction="none")
    return _HeadLoss.apply(h, head, targets, paths, chunk, torch.is_grad_enabled())
