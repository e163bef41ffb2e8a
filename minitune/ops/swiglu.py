"""SwiGLU: one projection, the gate, decides how much of another gets through."""

import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.swiglu import FusedSwiGLU


def swiglu(gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
    """gate and up: [rows, width]."""
    if backend.fuses("swiglu"):
        return FusedSwiGLU.apply(gate, up, backend)

    return F.silu(gate) * up
