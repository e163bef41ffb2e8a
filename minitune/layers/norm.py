"""The norms that some families have in place of minitune/ops/rmsnorm.py's, or beside it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.ops.rmsnorm import RMSNorm, rmsnorm


class OffsetRMSNorm(RMSNorm):
    """The norm of Gemma 3 and Qwen3.5. It scales by 1 + weight, so that a weight of zero changes nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return rmsnorm(x, 1 + self.weight.float(), self.eps, self.backend)


def norm_heads(x: Tensor, norm: Callable[[Tensor], Tensor]) -> Tensor:
    """x: [tokens, heads, width]. Each head is normalised on its own."""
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
