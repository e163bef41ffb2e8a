"""NF4 stores a weight in 4 bits, as one of 16 levels times the scale of its block (Dettmers et al., 2023).

The matrix is flattened and cut into blocks of 64. A block's scale is its largest magnitude, and the levels
are quantiles of a normal distribution, which is how trained weights are spread. An fp32 scale for every 64
weights would cost another half bit each, so the scales are quantised too, to 8 bits in groups of 256:

    scale[b]  = scale_levels[scale_codes[b]] * group_scales[b // 256] + offset
    weight[i] = levels[code[i]] * scale[i // 64]

Two codes share a byte, the first in its high half. That makes 4.13 bits a weight, in bitsandbytes' layout.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK, GROUP = 64, 256
SLAB = BLOCK * 2**15  # weights handled at once, so that no fp32 copy of a whole matrix is ever made

# fmt: off
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# fmt: on


class NF4Parts(NamedTuple):
    packed: Tensor  # [weights / 2] uint8
    levels: Tensor  # [16] fp32
    scale_codes: Tensor  # [weights / 64] uint8
    scale_levels: Tensor  # [256] fp32
    group_scales: Tensor  # [weights / 64 / 256] fp32
    offset: Tensor  # [1] fp32: the scales' mean, taken out so that they centre on zero

    @classmethod
    def with_plain_scales(cls, packed: Tensor, levels: Tensor, scales: Tensor) -> Self:
        """For a checkpoint whose scales are not quantised: groups of one block, each at a level of 1."""
        codes = torch.zeros_like(scales, dtype=torch.uint8)
        return cls(packed, levels, codes, scales.new_ones(256), scales, scales.new_zeros(1))


def quantize(weight: Tensor) -> NF4Parts:
    levels, scale_levels = torch.tensor(LEVELS, device=weight.device), _scale_levels().to(weight.device)
    packed, block_scales = [], []
    for slab in weight.detach().flatten().split(SLAB):
        codes, slab_scales = _nearest(slab.float(), levels, BLOCK)
        packed.append(codes[0::2] * 16 + codes[1::2])
        block_scales.append(slab_scales)
    scales = torch.cat(block_scales)
    offset = scales.mean().reshape(1)
    scale_codes, group_scales = _nearest(scales - offset, scale_levels, GROUP)
    n_bytes = (weight.numel() + 1) // 2
    return NF4Parts(torch.cat(packed)[:n_bytes], levels, scale_codes[: len(scales)], scale_levels, group_scales, offset)


def _nearest(values: Tensor, levels: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Scale each block into [-1, 1]. Returns each value's nearest level, and each block's scale."""
    blocks = F.pad(values, (0, -len(values) % block)).view(-1, block)
    scales = blocks.abs().amax(dim=1)
    unit = blocks * scales.clamp(min=1e-37).reciprocal()[:, None]
    midpoints = (levels[:-1] + levels[1:]) / 2
    if len(levels) > 16:
        return torch.bucketize(unit, midpoints).to(torch.uint8).flatten(), scales
    codes, is_above = torch.zeros_like(unit), torch.empty_like(unit)
    for midpoint in midpoints:  # on a CPU, counting is seven times as fast as searching so short a list
        codes += torch.gt(unit, midpoint, out=is_above)
    return codes.to(torch.uint8).flatten(), scales


def _scale_levels() -> Tensor:
    """Seven decades of each sign, each with twice as many levels as the one below it, then 0 and 1."""
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, device="cpu")
        decades.append(10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2))
    positive = torch.cat(decades)
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])


def dequantize(
    packed: Tensor,
    levels: Tensor,
    scale_codes: Tensor,
    scale_levels: Tensor,
    group_scales: Tensor,
    offset: Tensor,
    out: Tensor,
) -> None:
    """Fill `out`, a flat tensor with one element for each weight."""
    group = 1 if len(group_scales) == len(scale_codes) else GROUP
    scales = scale_levels[scale_codes.int()] * group_scales.repeat_interleave(group)[: len(scale_codes)] + offset
    # The two weights that each of the 256 bytes stands for, viewed as one int64 so that one look-up gets both.
    pairs = torch.cartesian_prod(levels, levels).view(torch.int64).flatten()
    slabs = zip(packed.split(SLAB // 2), scales.split(SLAB // BLOCK), out.split(SLAB), strict=True)
    for slab, slab_scales, slab_out in slabs:
        slab = F.pad(slab, (0, -len(slab) % (BLOCK // 2)))
        blocks = pairs.index_select(0, slab.int()).view(torch.float32).view(-1, BLOCK)
        slab_out.copy_(blocks.mul_(slab_scales[:, None]).flatten()[: len(slab_out)])
