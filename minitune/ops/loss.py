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

from minitune.ops.backend import Backend

CHUNK_ROWS = 256
# Most probabilities are too small for fp16, and forward does not know the loss scale yet. So slopes are
# found this many times too large. It is a power of two, which costs no rounding.
SLOPE_SCALE = 1024.0


def cross_entropy(logits: Tensor, targets: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's loss and, given `scales`, its d_logits times its scale, written over `logits`."""
    shifted = logits.to(torch.float32, copy=True)
    shifted -= shifted.amax(dim=1, keepdim=True)
    at_target = shifted.gather(1, targets[:, None])
    total = shifted.exp_().sum(dim=1, keepdim=True)
    losses = total.log() - at_target
    if scales is not None:  # the target's probability less 1 is found from its loss, where nothing cancels
        d_logits = shifted.mul_(scales[:, None] / total)
        logits.copy_(d_logits.scatter_(1, targets[:, None], (-losses).expm1() * scales[:, None]))
    return losses[:, 0], logits


def _by_slabs(logits: Tensor, targets: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """The twin on a few rows at a time, so that its fp32 copy is small, and stays in a CPU's cache."""
    slabs = [slice(start, start + 32) for start in range(0, len(logits), 32)]
    losses = [cross_entropy(logits[at], targets[at], None if scales is None else scales[at])[0] for at in slabs]
    return torch.cat(losses), logits


def head_logits(h: Tensor, weight: Tensor, ids: Tensor | None, rows: Tensor | None) -> Tensor:
    """h W^T, where `rows` stand in for the rows `ids` of W."""
    logits = h @ weight.to(h.dtype).T
    return logits if ids is None or rows is None else logits.index_copy_(1, ids, h @ rows.to(h.dtype).T)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, h: Tensor, head: Tensor, rows: Tensor | None, ids: Tensor | None, targets: Tensor, *how: Any
    ) -> Tensor:
        backend, chunk, training = how
        ctx.kernel = backend.pick("cross_entropy", cross_entropy)
        ctx.kernel = _by_slabs if ctx.kernel is cross_entropy else ctx.kernel
        ctx.chunks = [slice(start, start + chunk) for start in range(0, len(h), chunk)]
        weight, losses = head.to(h.dtype), h.new_empty(len(h), dtype=torch.float32)
        slopes = torch.empty_like(h) if training else None
        d_columns = None if ids is None else h.new_empty(len(h), len(ids))  # d_logits of the tokens `ids`
        for at in ctx.chunks:
            scales = None if slopes is None else torch.full_like(losses[at], SLOPE_SCALE)
            losses[at], d_logits = ctx.kernel(head_logits(h[at], weight, ids, rows), targets[at], scales)
            if slopes is not None and d_columns is not None and rows is not None:
                d_columns[at] = d_logits[:, ids]
                slopes[at] = d_logits.index_fill_(1, ids, 0) @ weight + d_columns[at] @ rows.to(h.dtype)
            elif slopes is not None:
                slopes[at] = d_logits @ weight
            del d_logits  # or it would live on beside the next chunk's logits
        ctx.save_for_backward(slopes, d_columns, h if any(ctx.needs_input_grad[1:3]) else None, head, targets)
        return losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        slopes, d_columns, h, head, targets = ctx.saved_tensors
        factors = (d_losses / SLOPE_SCALE)[:, None]
        d_head, d_rows = None, (d_columns * factors).T @ h.float() if ctx.needs_input_grad[2] else None
        if ctx.needs_input_grad[1]:
            weight = head.to(h.dtype)
            d_head = torch.zeros_like(head, dtype=torch.float32)  # in 16 bits, each chunk would add error
            for at in ctx.chunks:
                d_head += ctx.kernel(h[at] @ weight.T, targets[at], d_losses[at])[1].T @ h[at]
        return (slopes * factors).to(slopes.dtype), d_head, d_rows, *[None] * 5


def token_losses(
    h: Tensor,
    head: Tensor,
    targets: Tensor,
    backend: Backend,
    chunk: int = CHUNK_ROWS,
    ids: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """h: [rows, hidden], head: [vocabulary, hidden], targets: [rows] -> [rows] in fp32, differentiable.

    A frozen head may have a few `rows` that are trained apart from it, for the new tokens `ids`.
    """
    assert rows is None or not head.requires_grad
    if backend.plain:
        return F.cross_entropy(head_logits(h, head, ids, rows).float(), targets, reduction="none")
    return _HeadLoss.apply(h, head, rows, ids, targets, backend, chunk, torch.is_grad_enabled())
