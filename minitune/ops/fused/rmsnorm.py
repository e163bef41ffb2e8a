"""RMSNorm, with a backward that keeps only x, and finds r again.

    r = 1 / sqrt(mean(x^2) + eps)     u = x r     y = u w
    g = dy w      dx = r (g - u mean(g u))      dw = the sum over rows of dy u

The twins work in place, since on a CPU a fresh tensor costs more than the arithmetic that fills it.
"""

from typing import Any

import torch
from torch import Tensor

from minitune.ops.backend import Backend


class FusedRMSNorm(torch.autograd.Function):
    """RMSNorm as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, backend: Backend) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.backend = backend
        kernel = backend.pick("rmsnorm", rmsnorm_forward)
        return kernel(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        train_weight = ctx.needs_input_grad[1]
        kernel = ctx.backend.pick("rmsnorm", rmsnorm_backward)
        dx, d_weight = kernel(dy, x, weight, ctx.eps, train_weight)
        return dx, d_weight, None, None


def rmsnorm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    u, _ = _normalize(x, eps)
    return u.mul_(weight.float()).to(x.dtype)


def rmsnorm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, train_weight: bool
) -> tuple[Tensor, Tensor | None]:
    u, r = _normalize(x, eps)
    g = dy.to(torch.float32, copy=True)
    d_weight = (g * u).sum(0) if train_weight else None
    g *= weight.float()
    mean = (g * u).mean(-1, keepdim=True)
    dx = g.addcmul_(u, mean, value=-1).mul_(r)
    return dx.to(x.dtype), d_weight


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """u and r, in fp32."""
    wide = x.to(torch.float32, copy=True)
    mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1]
    r = torch.rsqrt(mean_square + eps)
    return wide.mul_(r), r
