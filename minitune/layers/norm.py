"""The norms and their weights. RMSNorm's maths is in minitune/ops/rmsnorm.py."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.ops.backend import Backend
from minitune.ops.fused.rmsnorm import FusedAddRMSNorm
from minitune.ops.rmsnorm import rmsnorm


class RMSNorm(nn.Module):
    """The norm of Llama and most models since: it scales each row, and does not centre it."""

    def __init__(self, width: int, eps: float, backend: Backend) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        return rmsnorm(x, self.weight, self.eps, self.backend)


class LayerNorm(nn.Module):
    """PyTorch's own layer norm, which is already fused. This only lets fp32 weights meet 16-bit activations."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


def add_and_norm(x: Tensor, update: Tensor | None, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The residual x + update, and its norm.

    The fused form adds in the norm's kernel. Backward has an addition too, even with no update: x goes on both through
    the norm and around it, so it gets two gradients.
    """
    is_alike = update is None or (update.shape, update.dtype) == (x.shape, x.dtype)
    if type(norm) is RMSNorm and norm.backend.fuses("rmsnorm") and is_alike and not _is_hooked(norm):
        x, normed = FusedAddRMSNorm.apply(x, update, norm.weight, norm.eps, norm.backend)
        return x, normed

    if update is not None:
        x = x + update
    return x, norm(x)


def _is_hooked(module: nn.Module) -> bool:
    """Whether calling it would run more than its class's `forward`."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(hooks) or "forward" in vars(module)
