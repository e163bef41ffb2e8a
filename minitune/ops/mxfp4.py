"""MXFP4, in which gpt-oss's experts are released: 4-bit floats, with a power of two for the scale of each 32.

    weight[i] = LEVELS[code[i]] * 2^(exponent[i // 32] - 127)

That is NF4's formula with other tables, and blocks half as long. So these weights become `NF4Parts` with no rounding,
and whatever dequantises, stacks or shards NF4 does the same for them.
"""

import math

import torch
from torch import Tensor

from minitune.ops.nf4 import GROUP, NF4Parts

MXFP4_BLOCK = 32
LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def as_nf4_parts(blocks: Tensor, exponents: Tensor) -> NF4Parts:
    """One matrix. blocks: [outputs, inputs / 32, 16] uint8. exponents: [outputs, inputs / 32] uint8."""
    device = blocks.device
    packed = blocks.flatten()
    powers = [2.0 ** (exponent - 127) for exponent in range(255)]
    return NF4Parts(
        packed=(packed << 4) | (packed >> 4),  # MXFP4 has a byte's first code in its low half
        levels=torch.tensor(LEVELS, device=device),
        scale_codes=exponents.flatten().clone(),
        scale_levels=torch.tensor([*powers, math.nan], device=device),
        group_scales=torch.ones(math.ceil(exponents.numel() / GROUP), device=device),
        offset=torch.zeros(1, device=device),
    )
