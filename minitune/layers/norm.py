"""The weight of a norm. The maths is in minitune/ops/rmsnorm.py."""

import torch
from torch import Tensor, nn

from minitune.ops.paths import Paths
from minitune.ops.rmsnorm import rmsnorm


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, paths: Paths) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.paths = eps, paths

    def forward(self, x: Tensor) -> Tensor:
        return rmsnorm(x, self.weight, self.eps, self.paths)
