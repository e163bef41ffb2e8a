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


def head_logits(hidden: Tensor, head: Tensor, ids: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
    """hidden: [tokens, hidden], head: [vocabulary, hidden] -> [tokens, vocabulary].

    A frozen head may have a few `rows` that are trained apart from it, and stand in for those of the tokens `ids`.
    """
    logits = hidden @ head.to(hidden.dtype).T
    if ids is not None and rows is not None:
        logits.index_copy_(1, ids, hidden @ rows.to(hidden.dtype).T)
    return logits


def token_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    backend: Backend,
    chunk_rows: int = CHUNK_ROWS,
    ids: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of each row of `hidden` against its target: [tokens] in fp32, differentiable."""
    if backend.fuses("cross_entropy"):
        return ChunkedLoss.apply(hidden, head, rows, ids, targets, backend, chunk_rows, torch.is_grad_enabled())

    logits = head_logits(hidden, head, ids, rows)
    return F.cross_entropy(logits.float(), targets, reduction="none")
