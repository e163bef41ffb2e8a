"""RoPE turns pairs of a head's columns by an angle that grows with the token's position.

    (a, b) -> (a cos t - b sin t,  b cos t + a sin t)        t = position x the pair's frequency

Column i is paired with column i + width/2. The product of a turned query and a turned key then depends
only on how far apart they are. The angles come from minitune/models/rotary.py.
"""

import torch
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.rope import FusedRope


def rope(x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
    """x: [tokens, heads, width]. cos and sin: [tokens, width / 2] in fp32, at each token's own position."""
    if backend.fuses("rope"):
        return FusedRope.apply(x, cos, sin, backend)

    a, b = x.float().chunk(2, dim=2)
    cos = cos[:, None]  # every head turns alike
    sin = sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).to(x.dtype)


def partial_rope(x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
    """RoPE on as many of each head's first columns as there are angles for. The others carry no position."""
    width = 2 * cos.shape[1]
    if width == x.shape[2]:
        return rope(x, cos, sin, backend)
    turned, kept = x.split([width, x.shape[2] - width], dim=2)
    return torch.cat([rope(turned, cos, sin, backend), kept], dim=2)
