"""NF4 -> dense, both levels of scales in one pass. The format and the fallback are in minitune/ops/nf4.py."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Size, Tensor

from .tiles import tile_rows

WEIGHTS = 2048  # for one program


@triton.jit
def _weights(
    packed_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    scale_codes_ptr: tl.tensor,
    scale_levels_ptr: tl.tensor,
    group_scales_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    blocks: tl.tensor,
    inside: tl.tensor,
    n_bytes: tl.tensor,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The numbers of some blocks, [ROWS, 1] -> their weights, [ROWS, BLOCK]."""
    # Each block's scale: [ROWS, 1].
    scale_codes = tl.load(scale_codes_ptr + blocks, mask=inside, other=0).to(tl.int32)
    group_scales = tl.load(group_scales_ptr + blocks // GROUP, mask=inside, other=0.0)
    scales = tl.load(scale_levels_ptr + scale_codes) * group_scales + tl.load(offset_ptr)

    # Each block's bytes, with the first of a byte's two codes in its high half: [ROWS, BLOCK / 2].
    byte_index = blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    pairs = tl.load(packed_ptr + byte_index, mask=byte_index < n_bytes, other=0).to(tl.int32)
    first = tl.load(levels_ptr + (pairs >> 4))
    second = tl.load(levels_ptr + (pairs & 15))
    return tl.interleave(first, second) * scales


@triton.jit
def _dequantize(
    packed_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    scale_codes_ptr: tl.tensor,
    scale_levels_ptr: tl.tensor,
    group_scales_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_weights: tl.tensor,
    n_bytes: tl.tensor,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    blocks = tile_rows(tl.program_id(0), ROWS)
    weights = _weights(
        packed_ptr,
        levels_ptr,
        scale_codes_ptr,
        scale_levels_ptr,
        group_scales_ptr,
        offset_ptr,
        blocks,
        blocks * BLOCK < n_weights,
        n_bytes,
        BLOCK,
        GROUP,
    )
    weight_index = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out_ptr + weight_index, weights, mask=weight_index < n_weights)


@triton.jit
def _dequantize_stack(
    packed_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    scale_codes_ptr: tl.tensor,
    scale_levels_ptr: tl.tensor,
    group_scales_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    out_ptr: tl.tensor,
    matrix_bytes: tl.tensor,
    n_weights: tl.tensor,
    n_bytes: tl.tensor,
    first_block: tl.tensor,
    TAKEN: tl.constexpr,
    SKIPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The window has `n_weights`. From `first_block` on, it takes TAKEN blocks, skips SKIPPED, and so on."""
    matrix = tl.program_id(1).to(tl.int64)
    out_blocks = tile_rows(tl.program_id(0), ROWS)
    weights = _weights(
        packed_ptr + matrix * matrix_bytes,
        levels_ptr + matrix * matrix_bytes // 4,
        scale_codes_ptr + matrix * matrix_bytes,
        scale_levels_ptr + matrix * matrix_bytes // 4,
        group_scales_ptr + matrix * matrix_bytes // 4,
        offset_ptr + matrix * matrix_bytes // 4,
        first_block + out_blocks + out_blocks // TAKEN * SKIPPED,
        out_blocks * BLOCK < n_weights,
        n_bytes,
        BLOCK,
        GROUP,
    )
    weight_index = out_blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out_ptr + matrix * n_weights + weight_index, weights, mask=weight_index < n_weights)


def dequantize_into(
    packed: Tensor,
    levels: Tensor,
    scale_codes: Tensor,
    scale_levels: Tensor,
    group_scales: Tensor,
    offset: Tensor,
    out: Tensor,
) -> None:
    dense = out if out.is_contiguous() else out.new_empty(out.shape)
    block = _block(packed, scale_codes)
    blocks_per_group = 1 if len(group_scales) == len(scale_codes) else 256
    grid = (triton.cdiv(out.numel(), WEIGHTS),)
    _dequantize[grid](
        packed.contiguous(),
        levels.contiguous(),
        scale_codes.contiguous(),
        scale_levels.contiguous(),
        group_scales.contiguous(),
        offset.contiguous(),
        dense,
        out.numel(),
        packed.numel(),
        BLOCK=block,
        GROUP=blocks_per_group,
        ROWS=WEIGHTS // block,
        # A fused multiply-add would round the scales differently from the fallback and from bitsandbytes.
        enable_fp_fusion=False,
    )
    if dense is not out:
        out.copy_(dense)


def dequantize_stack(parts: Sequence[Tensor], shape: Size, top: int, left: int, out: Tensor) -> None:
    """A window of each of several matrices, whose parts are views of one tensor. See minitune/layers/stacks.py."""
    packed, _, scale_codes, _, group_scales, _ = parts
    block = _block(packed, scale_codes)
    n_matrices, height, width = out.shape
    start = top * shape[1] + left
    skipped = shape[1] - width  # weights, between one row of the window and the next
    assert start % block == 0 and (skipped == 0 or skipped % block == width % block == 0), (
        "a window must not cut a block"
    )
    grid = (triton.cdiv(height * width, WEIGHTS), n_matrices)
    _dequantize_stack[grid](
        *parts,
        out,
        packed.stride(0),
        height * width,
        packed.shape[1],
        start // block,
        TAKEN=triton.cdiv(width, block),
        SKIPPED=skipped // block,
        BLOCK=block,
        GROUP=1 if group_scales.shape == scale_codes.shape else 256,
        ROWS=WEIGHTS // block,
        enable_fp_fusion=False,
    )


def _block(packed: Tensor, scale_codes: Tensor) -> int:
    """The weights that share a scale: 64 in NF4, and 32 in MXFP4."""
    return 32 if scale_codes.shape[-1] > triton.cdiv(packed.shape[-1], 32) else 64
