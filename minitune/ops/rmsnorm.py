"""RMSNorm scales each token's hidden state to a root mean square of 1, and then each column by a learned weight w.

forward     r = 1 / sqrt(mean(x^2) + eps)      u = x r      y = u w
backward    g = dy w      dx = r (g - u mean(g u))      dw = the sum over tokens of dy u

All of those products are element by element.
"""

from typing import Any

import torch
from torch import Tensor, nn

from minitune.ops.backend import Backend, FusedFunction
from minitune.ops.edits import is_stock, reference


class RMSNorm(nn.Module):
    """The norm of Llama and most models since."""

    def __init__(self, width: int, eps: float, backend: Backend) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps
        self.backend = backend

    @reference("rmsnorm", checksum="920312d1")
    def forward(self, x: Tensor) -> Tensor:
        return rmsnorm(x, self.weight, self.eps, self.backend)


@reference("rmsnorm", checksum="eb89f412")
def rmsnorm(x: Tensor, weight: Tensor, eps: float, backend: Backend) -> Tensor:
    """x: [tokens, width], weight: [width]."""
    if backend.fuses("rmsnorm"):
        return FusedRMSNorm.apply(x, weight, eps, backend)

    # The reference.
    wide = x.float()  # in fp16, the square overflows from |x| = 256
    mean_square = wide.square().mean(dim=-1, keepdim=True)
    normalized = wide * torch.rsqrt(mean_square + eps)
    return (normalized * weight.float()).to(x.dtype)


def add_and_norm(x: Tensor, update: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """How a block adds to its residual stream and takes the next norm. Returns x + update, and the norm of that."""
    is_alike = update is None or (update.shape, update.dtype) == (x.shape, x.dtype)
    if is_alike and is_stock([norm], RMSNorm, "rmsnorm") and not norm.backend.plain:
        x, normed = FusedAddRMSNorm.apply(x, update, norm.weight, norm.eps, norm.backend)
        return x, normed

    if update is not None:
        x = x + update
    return x, norm(x)


class FusedRMSNorm(FusedFunction):
    """It keeps only x, and finds r again in backward."""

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
    """The same, with the residual's addition inside the norm's kernel. This is the one that blocks run.

    Backward has an addition even with no update, since x goes on both through the norm and around it.
    """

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


# The PyTorch fallbacks of kernels/rmsnorm.py. They make few tensors, which on a CPU cost more than the arithmetic.


def rmsnorm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    u = x * _inverse_rms(x, eps)  # in fp32
    return u.mul_(weight.float()).to(x.dtype)


def add_rmsnorm_forward(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, rmsnorm_forward(total, weight, eps)


def rmsnorm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, train_weight: bool, d_residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`d_residual` is added to dx. u is never made: its factor r is multiplied into each token's mean instead."""
    wide = x.float()
    r = _inverse_rms(wide, eps)
    d_weight = (dy * wide).mul_(r).sum(0) if train_weight else None
    g = dy * weight.float()
    mean = (g * wide).mean(-1, keepdim=True) * r  # of g u
    g.addcmul_(wide, mean * r, value=-1)
    dx = g.mul_(r) if d_residual is None else torch.addcmul(d_residual, g, r)
    return dx.to(x.dtype), d_weight


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    """r: [tokens, 1], in fp32."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.rsqrt(length.square() / x.shape[-1] + eps)
