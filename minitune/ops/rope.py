"""RoPE turns pairs of a head's columns by an angle that grows with the token's position.

    (a, b) -> (a cos t - b sin t,  b cos t + a sin t)        t = position x the pair's frequency

Column i is paired with column i + width/2. The product of a turned query and a turned key then depends
only on how far apart they are. A rotation's gradient is the opposite rotation, so backward is the same
kernel with the sign of `sin` flipped, and keeps no activation.
"""

from typing import Any

import torch
from torch import Tensor

from minitune.ops.backend import Backend


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    halves = x.float().unflatten(2, (2, -1))  # [tokens, heads, 2, width / 2]
    turned = halves * cos[:, None, None]
    turned[:, :, 0].addcmul_(halves[:, :, 1], sin[:, None], value=-sign)
    turned[:, :, 1].addcmul_(halves[:, :, 0], sin[:, None], value=sign)
    return turned.flatten(2).to(x.dtype)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.rotate = backend.pick("rope", rotate)
        return ctx.rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.rotate(dy, *ctx.saved_tensors, -1), None, None, None


def rope(x: Tensor, cos: Tensor, sin: Tensor, backend: Backend) -> Tensor:
    """x: [tokens, heads, width]. cos and sin: [tokens, width / 2] in fp32, at each token's own position."""
    return rotate(x, cos, sin, 1) if backend.plain else _Rope.apply(x, cos, sin, backend)
