"""RMSNorm scales each row to a root mean square of 1, then each column by a learned weight."""

import torch
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.rmsnorm import FusedRMSNorm


def rmsnorm(x: Tensor, weight: Tensor, eps: float, backend: Backend) -> Tensor:
    """x: [rows, width], weight: [width]."""
    if backend.fuses("rmsnorm"):
        return FusedRMSNorm.apply(x, weight, eps, backend)

    wide = x.float()  # in fp16, the square overflows from |x| = 256
    mean_square = wide.square().mean(dim=-1, keepdim=True)
    normalized = wide * torch.rsqrt(mean_square + eps)
    return (normalized * weight.float()).to(x.dtype)
