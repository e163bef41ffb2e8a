"""NF4 -> dense, both levels of scales in one pass. The format and the fallback are in minitune/ops/nf4.py."""

from collections.abc import Sequence
from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv, tile_rows

WEIGHTS = 2048  # for one program


@triton.jit
def read_weights(
    parts: tl.tuple,
    shift: tl.tensor,
    firsts: tl.tensor,
    n_bytes: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Where some runs of weights begin, [ROWS, 1] -> those weights, [ROWS, RUN]. No run may leave its block.

    The matrix lies `shift` bytes after the one that `parts` point at.
    """
    packed_ptr = parts[0] + shift
    levels_ptr = parts[1] + shift // 4
    scale_codes_ptr = parts[2] + shift
    scale_levels_ptr = parts[3] + shift // 4
    group_scales_ptr = parts[4] + shift // 4
    offset_ptr = parts[5] + shift // 4

    # Each run's scale: [ROWS, 1].
    blocks = firsts // BLOCK
    inside = firsts // 2 < n_bytes
    scale_codes = tl.load(scale_codes_ptr + blocks, mask=inside, other=0).to(tl.int32)
    group_scales = tl.load(group_scales_ptr + blocks // GROUP, mask=inside, other=0.0)
    scales = tl.load(scale_levels_ptr + scale_codes) * group_scales + tl.load(offset_ptr)

    # Each run's bytes, with the first of a byte's two codes in its high half: [ROWS, RUN / 2].
    byte_index = firsts // 2 + tl.arange(0, RUN // 2)[None, :]
    pairs = tl.load(packed_ptr + byte_index, mask=byte_index < n_bytes, other=0).to(tl.int32)
    first = tl.load(levels_ptr + (pairs >> 4))
    second = tl.load(levels_ptr + (pairs & 15))
    return tl.interleave(first, second) * scales


@triton.jit
def _dequantize(
    matrices: tl.tuple,
    out_ptr: tl.tensor,
    STARTS: tl.constexpr,
    FIRST_PROGRAMS: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUPS: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> None:
    """Each matrix has a run of the programs, and `static_range` unrolls into one branch for each."""
    program = tl.program_id(0)
    for i in tl.static_range(len(matrices)):
        if program >= FIRST_PROGRAMS[i] and program < FIRST_PROGRAMS[i + 1]:
            n_weights = STARTS[i + 1] - STARTS[i]
            firsts = tile_rows(program - FIRST_PROGRAMS[i], WEIGHTS // BLOCKS[i]) * BLOCKS[i]
            weights = read_weights(matrices[i], 0, firsts, (n_weights + 1) // 2, BLOCKS[i], BLOCKS[i], GROUPS[i])
            index = firsts + tl.arange(0, BLOCKS[i])[None, :]
            tl.store(out_ptr + STARTS[i] + index, weights, mask=index < n_weights)


def dequantize_into(matrices: Sequence[Sequence[Tensor]], sizes: Sequence[int], out: Tensor) -> None:
    first_programs = (0, *accumulate(cdiv(size, WEIGHTS) for size in sizes))
    blocks, groups = zip(*map(block_and_group, matrices), strict=True)
    _dequantize[(first_programs[-1],)](
        tuple(map(tuple, matrices)),
        out,
        STARTS=(0, *accumulate(sizes)),
        FIRST_PROGRAMS=first_programs,
        BLOCKS=blocks,
        GROUPS=groups,
        WEIGHTS=WEIGHTS,
        # A fused multiply-add would round the scales differently from the fallback and from bitsandbytes.
        enable_fp_fusion=False,
    )


def block_and_group(parts: Sequence[Tensor]) -> tuple[int, int]:
    """The weights that share a scale, which are 64 in NF4 and 32 in MXFP4, and the scales that share one."""
    packed, _, scale_codes, _, group_scales, _ = parts
    n_blocks = scale_codes.shape[-1]
    block = 32 if n_blocks > cdiv(packed.shape[-1], 32) else 64
    return block, 1 if group_scales.shape[-1] == n_blocks else 256
