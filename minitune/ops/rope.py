"""RoPE turns pairs of a head's columns by an angle that grows with the token's position.

    forward     (a, b) -> (a cos t - b sin t,  b cos t + a sin t)        t = position x the pair's frequency
    backward    the gradient is turned by -t

Column i is paired with column i + width/2. The product of a turned query and a turned key then depends
only on how far apart they are. The angles come from minitune/models/rotary.py.
"""

from typing import Any

import torch
from torch import Tensor

from minitune.ops.backend import Backend, FusedFunction
from minitune.ops.edits import reference


@reference("rope", checksum="0e044d90")
def rope(x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
    """x: [tokens, heads, width]. cos and sin: [tokens, width / 2] in fp32, at each token's own position."""
    if backend.fuses("rope"):
        return FusedRope.apply(x, cos, sin, backend)

    # The reference.
    a, b = x.float().chunk(2, dim=2)
    cos = cos[:, None]  # every head turns alike
    sin = sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).to(x.dtype)


class FusedRope(FusedFunction):
    """It keeps no activation: a rotation's gradient is the opposite rotation, so backward flips the sign of `sin`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernel = backend.pick("rope", rotate)
        return ctx.kernel(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return ctx.kernel(dy, cos, sin, -1), None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """The PyTorch fallback of kernels/rope.py."""
    halves = x.float().unflatten(2, (2, -1))  # [tokens, heads, 2, width / 2]
    turned = halves * cos[:, None, None]
    turned[:, :, 0].addcmul_(halves[:, :, 1], sin[:, None], value=-sign)
    turned[:, :, 1].addcmul_(halves[:, :, 0], sin[:, None], value=sign)
    return turned.flatten(2).to(x.dtype)


def partial_rope(x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
    """RoPE on as many of each head's first columns as there are angles for. The others carry no position."""
    width = 2 * cos.shape[1]
    if width == x.shape[2]:
        return rope(x, cos, sin, backend)
    turned, kept = x.split([width, x.shape[2] - width], dim=2)
    return torch.cat([rope(turned, cos, sin, backend), kept], dim=2)
