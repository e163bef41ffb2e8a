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
def _store(
    target_ptrs: tl.tuple,
    part_ptrs: tl.tuple,
    scales: tl.tuple,
    SIZES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STRIDES: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for i in tl.static_range(len(target_ptrs)):
        if tl.program_id(1) == i:
            inside = index < SIZES[i]
            rows = index // WIDTHS[i]
            cols = index % WIDTHS[i]
            target = target_ptrs[i] + rows * STRIDES[4 * i] + cols * STRIDES[4 * i + 1]
            part = part_ptrs[i] + rows * STRIDES[4 * i + 2] + cols * STRIDES[4 * i + 3]
            value = tl.load(part, mask=inside).to(tl.float32) * scales[i]
            if ADDS[i]:
                value += tl.load(target, mask=inside).to(tl.float32)
            tl.store(target, value, mask=inside)


def join_adapters(
    all_a: Sequence[Tensor], all_b: Sequence[Tensor], scales: Sequence[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rank_starts = (0, *accumulate(len(a) for a in all_a))
    output_starts = (0, *accumulate(len(b) for b in all_b))
    rank = rank_starts[-1]
    inputs = all_a[0].shape[1]
    joined_a = all_a[0].new_empty((rank, inputs), dtype=dtype)
    joined_b = all_b[0].new_empty((output_starts[-1], rank), dtype=dtype)
    most_elements = max(*(a.numel() for a in all_a), *(len(b) * rank for b in all_b))
    _join[(cdiv(most_elements, BLOCK), len(all_a))](
        tuple(a.contiguous() for a in all_a),
        tuple(b.contiguous() for b in all_b),
        tuple(float(scale) for scale in scales),
        joined_a,
        joined_b,
        INPUTS=inputs,
        RANK=rank,
        RANK_STARTS=rank_starts,
        OUTPUT_STARTS=output_starts,
        BLOCK=BLOCK,
    )
    return joined_a, joined_b


def store_gradients(
    targets: Sequence[Tensor], parts: Sequence[Tensor], scales: Sequence[float], adds: Sequence[bool]
) -> None:
    sizes = tuple(target.numel() for target in targets)
    strides: list[int] = []
    for target, part in zip(targets, parts, strict=True):
        strides += [*target.stride(), *part.stride()]
    _store[(cdiv(max(sizes), BLOCK), len(targets))](
        tuple(targets),
        tuple(parts),
        tuple(float(scale) for scale in scales),
        SIZES=sizes,
        WIDTHS=tuple(target.shape[1] for target in targets),
        STRIDES=tuple(strides),
        ADDS=tuple(adds),
        BLOCK=BLOCK,
    )
