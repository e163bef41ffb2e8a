"""RMSNorm, with a backward that keeps only x, and finds r again.

    r = 1 / sqrt(mean(x^2) + eps)     u = x r     y = u w
    g = dy w      dx = r (g - u mean(g u))      dw = the sum over rows of dy u

The twins make few passes and few tensors, since on a CPU those cost more than the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.function import FusedFunction


class FusedRMSNorm(FusedFunction):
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


class FusedAddRMSNorm(FusedFunction):
    """x + update, and the RMSNorm of that, as one node. `update` may be None."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        if update is None:
            y = backend.pick("rmsnorm", rmsnorm_forward)(x, weight, eps)
        else:
            x, y = backend.pick("rmsnorm", add_rmsnorm_forward)(x, update, weight, eps)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.backend = backend
        return x, y

    @staticmethod
    def backward(ctx: Any, d_residual: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, needs_d_update, train_weight, _, _ = ctx.needs_input_grad
        kernel = ctx.backend.pick("rmsnorm", rmsnorm_backward)
        dx, d_weight = kernel(dy, x, weight, ctx.eps, train_weight, d_residual)
        return dx, dx if needs_d_update else None, d_weight, None, None


def rmsnorm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    u = x * _inverse_rms(x, eps)  # in fp32
    return u.mul_(weight.float()).to(x.dtype)


def add_rmsnorm_forward(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, rmsnorm_forward(total, weight, eps)


def rmsnorm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, train_weight: bool, d_residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`d_residual` is added to dx. u is never made: its r is put into the numbers that there are one of for a row."""
    wide = x.float()
    r = _inverse_rms(wide, eps)
    d_weight = (dy * wide).mul_(r).sum(0) if train_weight else None
    g = dy * weight.float()
    mean = (g * wide).mean(-1, keepdim=True) * r  # of g u
    g.addcmul_(wide, mean * r, value=-1)
    dx = g.mul_(r) if d_residual is None else torch.addcmul(d_residual, g, r)
    return dx.to(x.dtype), d_weight


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    """r: [rows, 1], in fp32."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.rsqrt(length.square() / x.shape[-1] + eps)
