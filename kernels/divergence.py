"""Distillation's loss and its gradient, one program for each row. The maths is in minitune/ops/divergence.py.

As in cross_entropy.py, a program walks along its row a block at a time. It first finds what normalises each of the two
distributions, then the loss, and last it writes the gradient over the student's logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .cross_entropy import capped
from .tiles import adjacent_columns, next_power_of_2, warps_for

MAX_BLOCK = 4096  # half of cross-entropy's, since there are two rows
LOG_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _load(row_ptr: tl.tensor, cols: tl.tensor, VOCAB: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """Columns past the row's end have no probability. They are not -inf, whose differences would be NaN."""
    logits = tl.load(row_ptr + cols, mask=cols < VOCAB, other=0.0).to(tl.float32)
    return tl.where(cols < VOCAB, capped(logits, cols < VOCAB, CAP), -1e30)


@triton.jit
def _normaliser(row_ptr: tl.tensor, VOCAB: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The largest logit, and the log of the sum of exp(logit - that). Added up, they would lose digits."""
    top = -1e30
    total = 0.0
    for start in range(0, VOCAB, BLOCK):
        logits = _load(row_ptr, start + tl.arange(0, BLOCK), VOCAB, CAP)
        new_top = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top))
        top = new_top
    return top, tl.log(total)


@triton.jit
def _compared_with(log_q: tl.tensor, log_p: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """log p or, for the JSD, the log of the mean of p and q."""
    log_other = log_p
    if KIND == "jsd":
        log_other = tl.maximum(log_p, log_q) + (tl.log(1 + tl.exp(-tl.abs(log_p - log_q))) - LOG_2)
    return log_other


@triton.jit
def _divergence(
    student_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    student_stride: tl.tensor,
    teacher_stride: tl.tensor,
    KIND: tl.constexpr,
    VOCAB: tl.constexpr,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student_ptr += row * student_stride
    teacher_ptr += row * teacher_stride
    q_top, q_log_total = _normaliser(student_ptr, VOCAB, CAP, BLOCK)
    p_top, p_log_total = _normaliser(teacher_ptr, VOCAB, TEACHER_CAP, BLOCK)

    of_q = 0.0  # KL(q || p), or KL(q || m)
    of_p = 0.0  # KL(p || q), or KL(p || m)
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        log_q = _load(student_ptr, cols, VOCAB, CAP) - q_top - q_log_total
        log_p = _load(teacher_ptr, cols, VOCAB, TEACHER_CAP) - p_top - p_log_total
        if KIND != "forward_kl":
            of_q += tl.sum(tl.exp(log_q) * (log_q - _compared_with(log_q, log_p, KIND)))
        if KIND != "reverse_kl":
            of_p += tl.sum(tl.exp(log_p) * (log_p - _compared_with(log_p, log_q, KIND)))
    share = 0.5 if KIND == "jsd" else 1.0
    tl.store(losses_ptr + row, share * (of_q + of_p))

    if scales_ptr is not None:
        scale = share * tl.load(scales_ptr + row)
        for start in range(0, VOCAB, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            logits = _load(student_ptr, cols, VOCAB, CAP)
            log_q = logits - q_top - q_log_total
            log_p = _load(teacher_ptr, cols, VOCAB, TEACHER_CAP) - p_top - p_log_total
            if KIND == "forward_kl":
                gradient = tl.exp(log_q) - tl.exp(log_p)
            else:
                gradient = tl.exp(log_q) * (log_q - _compared_with(log_q, log_p, KIND) - of_q)
            if CAP is not None:
                tanh = tl.where(cols < VOCAB, logits / CAP, 0.0)
                gradient *= 1 - tanh * tanh
            tl.store(student_ptr + cols, gradient * scale, mask=cols < VOCAB)


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    scales: Tensor | None,
    kind: str,
    cap: float | None = None,
    teacher_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss and, given `scales`, its gradient times its scale, written over `logits`."""
    logits = adjacent_columns(logits)
    teacher_logits = adjacent_columns(teacher_logits)
    rows, vocab = logits.shape
    block = min(MAX_BLOCK, next_power_of_2(vocab))
    losses = logits.new_empty(rows, dtype=torch.float32)
    if scales is not None:
        scales = scales.contiguous()
    _divergence[(rows,)](
        logits,
        teacher_logits,
        scales,
        losses,
        logits.stride(0),
        teacher_logits.stride(0),
        KIND=kind,
        VOCAB=vocab,
        CAP=cap,
        TEACHER_CAP=teacher_cap,
        BLOCK=block,
        num_warps=warps_for(block),
    )
    return losses, logits
