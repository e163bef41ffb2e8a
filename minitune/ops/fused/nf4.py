"""Dequantising straight into a buffer of any type, with one look-up for each byte and a few MB of scratch."""

import torch
from torch import Tensor

from minitune.ops.nf4 import CHUNK, NF4Parts, block_scales


def dequantize(
    packed: Tensor,
    levels: Tensor,
    scale_codes: Tensor,
    scale_levels: Tensor,
    group_scales: Tensor,
    offset: Tensor,
    out: Tensor,
) -> None:
    """Fills `out`, a flat tensor with one element for each weight."""
    parts = NF4Parts(packed, levels, scale_codes, scale_levels, group_scales, offset)
    scales = block_scales(parts)
    block = parts.block
    # The two weights that each of the 256 bytes stands for, viewed as one int64 so that one look-up gets both.
    pairs = torch.cartesian_prod(levels, levels).view(torch.int64).flatten()
    chunks = zip(packed.split(CHUNK // 2), scales.split(CHUNK // block), out.split(CHUNK), strict=True)
    for chunk, chunk_scales, chunk_out in chunks:
        blocks = chunk_out
        if not _can_hold_blocks(chunk_out, block):
            blocks = chunk_scales.new_empty(len(chunk_scales) * block)
        torch.index_select(pairs, 0, chunk.int(), out=blocks.view(torch.int64)[: len(chunk)])
        blocks.view(-1, block).mul_(chunk_scales[:, None])
        if blocks is not chunk_out:
            chunk_out.copy_(blocks[: len(chunk_out)])


def _can_hold_blocks(out: Tensor, block: int) -> bool:
    """The work can be done in `out` itself: it is whole blocks of fp32, and can be viewed as pairs."""
    return out.dtype == torch.float32 and len(out) % block == 0 and out.storage_offset() % 2 == 0
