"""The norms and their weights. RMSNorm's maths is in minitune/ops/rmsnorm.py."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.ops.backend import Backend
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


class OffsetRMSNorm(RMSNorm):
    """The norm of Gemma 3 and Qwen3.5. It scales by 1 + weight, so that a weight of zero changes nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return rmsnorm(x, 1 + self.weight.float(), self.eps, self.backend)


def norm_heads(x: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
    """x: [tokens, heads, width]. Each head is a row of its own."""
    return norm(x.flatten(0, 1)).view(x.shape)


class LayerNorm(nn.Module):
    """PyTorch's own layer norm, which is already fused. This only lets fp32 weights meet 16-bit activations."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)
