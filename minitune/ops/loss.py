"""The head and the loss: how unlikely the model finds the token that really comes next.

    logits = h W^T        loss = -log softmax(logits)[target]

The logits are a step's largest tensor: 8,192 rows over a vocabulary of 128,256 take 4 GiB in fp32. So the fused
form, in fused/loss.py, takes a chunk of rows at a time, and keeps no logits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.loss import CHUNK_ROWS, ChunkedLoss


def head_logits(
    hidden: Tensor, head: Tensor, new_ids: Tensor | None = None, new_weights: Tensor | None = None
) -> Tensor:
    """hidden: [tokens, hidden], head: [vocabulary, hidden] -> [tokens, vocabulary].

    Usually there are no `new_ids`. They are tokens added to a frozen head, and `new_weights` are trained for them.
    """
    logits = hidden @ head.to(hidden.dtype).T
    if new_ids is not None and new_weights is not None:
        logits.index_copy_(1, new_ids, hidden @ new_weights.to(hidden.dtype).T)
    return logits


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """Gemma keeps its logits between -cap and cap, and leaves the small ones as they are. Most models have no cap."""
    return logits if cap is None else cap * torch.tanh(logits.float() / cap)


def token_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    backend: Backend,
    chunk_rows: int = CHUNK_ROWS,
    new_ids: Tensor | None = None,
    new_weights: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """The cross-entropy of each row of `hidden` against its target: [tokens] in fp32, differentiable."""
    if backend.fuses("cross_entropy"):
        has_backward = torch.is_grad_enabled()
        return ChunkedLoss.apply(hidden, head, new_weights, new_ids, targets, cap, backend, chunk_rows, has_backward)

    logits = head_logits(hidden, head, new_ids, new_weights)
    return F.cross_entropy(soft_cap(logits, cap).float(), targets, reduction="none")
