"""NF4 -> dense, both levels of scales in one pass. The format and the twin are in minitune/ops/nf4.py."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import tile_rows

ROWS = 32  # blocks of 64 weights for one program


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
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    blocks = tile_rows(tl.program_id(0), ROWS)

    # Each block's scale: [ROWS, 1].
    inside = blocks * 64 < n_weights
    scale_codes = tl.load(scale_codes_ptr + blocks, mask=inside, other=0).to(tl.int32)
    group_scales = tl.load(group_scales_ptr + blocks // GROUP, mask=inside, other=0.0)
    scales = tl.load(scale_levels_ptr + scale_codes) * group_scales + tl.load(offset_ptr)

    # Each block's 32 bytes, with the first of a byte's two codes in its high half: [ROWS, 32].
    byte_index = blocks * 32 + tl.arange(0, 32)[None, :]
    pairs = tl.load(packed_ptr + byte_index, mask=byte_index < n_bytes, other=0).to(tl.int32)
    first = tl.load(levels_ptr + (pairs >> 4))
    second = tl.load(levels_ptr + (pairs & 15))

    # Each block's weights: [ROWS, 64].
    weight_index = blocks * 64 + tl.arange(0, 64)[None, :]
    tl.store(out_ptr + weight_index, tl.interleave(first, second) * scales, mask=weight_index < n_weights)


def dequantize(
    packed: Tensor,
    levels: Tensor,
    scale_codes: Tensor,
    scale_levels: Tensor,
    group_scales: Tensor,
    offset: Tensor,
    out: Tensor,
) -> None:
    dense = out if out.is_contiguous() else out.new_empty(out.shape)
    blocks_per_group = 1 if len(group_scales) == len(scale_codes) else 256
    grid = (triton.cdiv(out.numel(), 64 * ROWS),)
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
        GROUP=blocks_per_group,
        ROWS=ROWS,
        # A fused multiply-add would round the scales differently from the twin and from bitsandbytes.
        enable_fp_fusion=False,
    )
    if dense is not out:
        out.copy_(dense)
