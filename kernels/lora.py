"""Joining adapters, and handing each its gradients: one launch each. The fallbacks are in minitune/layers/lora.py.

These kernels take tuples of tensors. The grid's second axis says which of them a program works on, and `static_range`
unrolls into one branch for each.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv

BLOCK = 1024  # elements for one program


@triton.jit
def _join(
    a_ptrs: tl.tuple,
    b_ptrs: tl.tuple,
    scales: tl.tuple,
    joined_a_ptr: tl.tensor,
    joined_b_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_STARTS: tl.constexpr,
    OUTPUT_STARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(a_ptrs)):
        if tl.program_id(1) == i:
            rank = RANK_STARTS[i + 1] - RANK_STARTS[i]
            outputs = OUTPUT_STARTS[i + 1] - OUTPUT_STARTS[i]

            # Its rows of A.
            in_a = index < rank * INPUTS
            a = tl.load(a_ptrs[i] + index, mask=in_a).to(tl.float32)
            tl.store(joined_a_ptr + RANK_STARTS[i] * INPUTS + index, a, mask=in_a)

            # Its rows of B, with zeros in the other adapters' columns.
            in_b = index < outputs * RANK
            rows = index // RANK
            cols = index % RANK - RANK_STARTS[i]
            is_own = in_b & (cols >= 0) & (cols < rank)
            b = tl.load(b_ptrs[i] + rows * rank + cols, mask=is_own, other=0.0).to(tl.float32)
            tl.store(joined_b_ptr + OUTPUT_STARTS[i] * RANK + index, b * scales[i], mask=in_b)


@triton.jit
def _split(
    d_a_ptr: tl.tensor,
    d_b_ptr: tl.tensor,
    a_ptrs: tl.tuple,
    b_ptrs: tl.tuple,
    scales: tl.tuple,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK_STARTS: tl.constexpr,
    OUTPUT_STARTS: tl.constexpr,
    A_ADDS: tl.constexpr,
    B_ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(a_ptrs)):
        if tl.program_id(1) == i:
            rank = RANK_STARTS[i + 1] - RANK_STARTS[i]
            outputs = OUTPUT_STARTS[i + 1] - OUTPUT_STARTS[i]

            # Its rows of dA.
            in_a = index < rank * INPUTS
            d_a = tl.load(d_a_ptr + RANK_STARTS[i] * INPUTS + index, mask=in_a).to(tl.float32)
            if A_ADDS[i]:
                d_a += tl.load(a_ptrs[i] + index, mask=in_a).to(tl.float32)
            tl.store(a_ptrs[i] + index, d_a, mask=in_a)

            # Its block of dB, which comes transposed.
            in_b = index < outputs * rank
            place = (RANK_STARTS[i] + index % rank) * OUTPUTS + OUTPUT_STARTS[i] + index // rank
            d_b = tl.load(d_b_ptr + place, mask=in_b).to(tl.float32) * scales[i]
            if B_ADDS[i]:
                d_b += tl.load(b_ptrs[i] + index, mask=in_b).to(tl.float32)
            tl.store(b_ptrs[i] + index, d_b, mask=in_b)


def join_adapters(
    all_a: Sequence[Tensor], all_b: Sequence[Tensor], scales: Sequence[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rank_starts, output_starts = _starts(all_b)
    rank = rank_starts[-1]
    outputs = output_starts[-1]
    inputs = all_a[0].shape[1]
    joined_a = all_a[0].new_empty((rank, inputs), dtype=dtype)
    joined_b = joined_a.new_empty((outputs, rank))
    _join[cdiv(rank * max(inputs, outputs), BLOCK), len(all_a)](
        tuple(map(Tensor.contiguous, all_a)),
        tuple(map(Tensor.contiguous, all_b)),
        tuple(map(float, scales)),
        joined_a,
        joined_b,
        INPUTS=inputs,
        RANK=rank,
        RANK_STARTS=rank_starts,
        OUTPUT_STARTS=output_starts,
        BLOCK=BLOCK,
    )
    return joined_a, joined_b


def split_gradients(
    d_a: Tensor, d_b: Tensor, targets: Sequence[Tensor], scales: Sequence[float], adds: Sequence[bool]
) -> None:
    n = len(scales)
    rank_starts, output_starts = _starts(targets[n:])
    _split[cdiv(max(map(Tensor.numel, targets)), BLOCK), n](
        d_a,
        d_b,
        tuple(targets[:n]),
        tuple(targets[n:]),
        tuple(map(float, scales)),
        INPUTS=d_a.shape[1],
        OUTPUTS=output_starts[-1],
        RANK_STARTS=rank_starts,
        OUTPUT_STARTS=output_starts,
        A_ADDS=tuple(adds[:n]),
        B_ADDS=tuple(adds[n:]),
        BLOCK=BLOCK,
    )


def _starts(all_b: Sequence[Tensor]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where each adapter's block of the joined B begins, in columns and in rows. The last are B's sizes."""
    outputs, ranks = zip(*[b.shape for b in all_b], strict=True)
    return (0, *accumulate(ranks)), (0, *accumulate(outputs))
