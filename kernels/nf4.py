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
    real = blocks * 64 < n_weights
    scale_codes = tl.load(scale_codes_ptr + blocks, mask=real, other=0).to(tl.int32)
    group_scales = tl.load(group_scales_ptr + blocks // GROUP, mask=real, other=0.0)
    scales = tl.load(scale_levels_ptr + scale_codes) * group_scales + tl.load(offset_ptr)

    at = blocks * 32 + tl.arange(0, 32)[None, :]
    pairs = tl.load(packed_ptr + at, mask=at < n_bytes, other=0).to(tl.int32)
    first, second = tl.load(levels_ptr + (pairs >> 4)), tl.load(levels_ptr + (pairs & 15))
    at = blocks * 64 + tl.arange(0, 64)[None, :]
    tl.store(out_ptr + at, tl.interleave(first, second) * scales, mask=at < n_weights)


def dequantize(
    packed: Tensor,
    levels: Tensor,
    scale_codes: Tensor,
    scale_levels: Tensor,
    group_scales: Tensor,
    offset: Tensor,
    out: Tensor,
) -> None:
    inputs = [x.contiguous() for x in (packed, levels, scale_codes, scale_levels, group_scales, offset)]
    dense = out if out.is_contiguous() else out.new_empty(out.shape)
    group = 1 if len(group_scales) == len(scale_codes) else 256
    # A fused multiply-add would round the scales differently from the twin and from bitsandbytes.
    _dequantize[(triton.cdiv(out.numel(), 64 * ROWS),)](
        *inputs, dense, out.numel(), packed.numel(), group, ROWS, enable_fp_fusion=False
    )
    if dense is not out:
        out.copy_(dense)
