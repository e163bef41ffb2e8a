"""RoPE, with a backward that keeps no activation.

A rotation's gradient is the opposite rotation, so backward is the same kernel with the sign of `sin` flipped.
"""

from typing import Any

from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.function import FusedFunction


class FusedRope(FusedFunction):
    """RoPE as one node of autograd's graph."""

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
    halves = x.float().unflatten(2, (2, -1))  # [tokens, heads, 2, width / 2]
    turned = halves * cos[:, None, None]
    turned[:, :, 0].addcmul_(halves[:, :, 1], sin[:, None], value=-sign)
    turned[:, :, 1].addcmul_(halves[:, :, 0], sin[:, None], value=sign)
    return turned.flatten(2).to(x.dtype)
