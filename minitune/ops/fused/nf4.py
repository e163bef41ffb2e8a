"""Dequantising straight into a buffer of any type, with one look-up for each byte and a few MB of scratch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.nf4 import BLOCK, CHUNK, NF4Parts, block_scales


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
    scales = block_scales(NF4Parts(packed, levels, scale_codes, scale_levels, group_scales, offset))
    # The two weights that each of the 256 bytes stands for, viewed as one int64 so that one look-up gets both.
    pairs = torch.cartesian_prod(levels, levels).view(torch.int64).flatten()
    chunks = zip(packed.split(CHUNK // 2), scales.split(CHUNK // BLOCK), out.split(CHUNK), strict=True)
    for chunk, chunk_scales, chunk_out in chunks:
        chunk = F.pad(chunk, (0, -len(chunk) % (BLOCK // 2)))
        blocks = pairs.index_select(0, chunk.int()).view(torch.float32).view(-1, BLOCK)
        blocks.mul_(chunk_scales[:, None])
        chunk_out.copy_(blocks.flatten()[: len(chunk_out)])
