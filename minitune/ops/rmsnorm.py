"""RMSNorm scales each row to a root mean square of 1, then each column by a learned weight.

    r = 1 / sqrt(mean(x^2) + eps)     u = x r     y = u w
    g = dy w      dx = r (g - u mean(g u))      dw = the sum over rows of dy u

It runs in fp32, because x^2 overflows fp16 from |x| = 256. Backward keeps only x, and finds r again.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend


def _unit(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """u and r. The twins work in place, since on a CPU a fresh tensor costs more than the arithmetic that fills it."""
    wide = x.to(torch.float32, copy=True)
    r = torch.rsqrt(torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + eps)
    return wide.mul_(r), r


def rmsnorm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _unit(x, eps)[0].mul_(weight.float()).to(x.dtype)


def rmsnorm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, eps: float, train_weight: bool
) -> tuple[Tensor, Tensor | None]:
    (unit, r), g = _unit(x, eps), dy.to(torch.float32, copy=True)
    d_weight = (g * unit).sum(0) if train_weight else None
    g *= weight.float()
    dx = g.addcmul_(unit, (g * unit).mean(-1, keepdim=True), value=-1).mul_(r)
    return dx.to(x.dtype), d_weight


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, backend: Backend) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.backend = eps, backend
        return backend.pick("rmsnorm", rmsnorm_forward)(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        backward = ctx.backend.pick("rmsnorm", rmsnorm_backward)
        return *backward(dy, *ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[1]), None, None


def rmsnorm(x: Tensor, weight: Tensor, eps: float, backend: Backend) -> Tensor:
    """x: [rows, width], weight: [width]."""
    if backend.plain:
        return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return cast(Tensor, _RMSNorm.apply(x, weight, eps, backend))
