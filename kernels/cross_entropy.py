"""Cross-entropy and its gradient, one program for each row. The fallback is in minitune/ops/loss.py.

A program walks along its row a block at a time, so the vocabulary can be any size. It keeps the largest
logit so far, `top`, and `total`, the sum of exp(logit - top), which it rescales whenever `top` rises.
A second walk writes the gradient over the logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import adjacent_columns, next_power_of_2, warps_for

MAX_BLOCK = 8192


@triton.jit
def capped(logits: tl.tensor, inside: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP tanh(logits / CAP), if there is a cap. Columns past the row's end stay at -inf."""
    if CAP is not None:
        tanh = 2 * tl.sigmoid(logits * (2 / CAP)) - 1
        logits = tl.where(inside, CAP * tanh, float("-inf"))
    return logits


@triton.jit
def _cross_entropy(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    target = tl.load(targets_ptr + row)

    top = -3e38  # not -inf, for which `top - new_top` could be NaN
    total = 0.0
    target_logit = 0.0
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + cols, mask=cols < VOCAB, other=float("-inf")).to(tl.float32)
        logits = capped(logits, cols < VOCAB, CAP)
        new_top = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top))
        top = new_top
        # Taken from the block: a load of its own could race with another thread's store below.
        target_logit += tl.sum(tl.where(cols == target, logits, 0.0))
    tl.store(losses_ptr + row, top - target_logit + tl.log(total))

    if scales_ptr is not None:
        scale = tl.load(scales_ptr + row)
        for start in range(0, VOCAB, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            logits = tl.load(logits_ptr + cols, mask=cols < VOCAB, other=float("-inf")).to(tl.float32)
            logits = capped(logits, cols < VOCAB, CAP)
            gradient = tl.exp(logits - top) / total - tl.where(cols == target, 1.0, 0.0)
            if CAP is not None:
                tanh = tl.where(cols < VOCAB, logits / CAP, 0.0)
                gradient *= 1 - tanh * tanh
            tl.store(logits_ptr + cols, gradient * scale, mask=cols < VOCAB)


def cross_entropy(
    logits: Tensor, targets: Tensor, scales: Tensor | None, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's loss and, given `scales`, its gradient times its scale, written over `logits`."""
    logits = adjacent_columns(logits)
    rows, vocab = logits.shape
    block = min(MAX_BLOCK, next_power_of_2(vocab))
    losses = logits.new_empty(rows, dtype=torch.float32)
    if scales is not None:
        scales = scales.contiguous()
    _cross_entropy[(rows,)](
        logits,
        targets.contiguous(),
        scales,
        losses,
        logits.stride(0),
        VOCAB=vocab,
        CAP=cap,
        BLOCK=block,
        num_warps=warps_for(block),
    )
    return losses, logits
