"""SwiGLU, with a backward that keeps only the inputs.

    s = sigmoid(gate)     y = gate s up
    d_gate = dy up s (1 + gate (1 - s))      d_up = dy gate s

Autograd would keep `gate s` as well. These are a block's widest tensors, so backward computes it again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend


class FusedSwiGLU(torch.autograd.Function):
    """SwiGLU as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.backend = backend
        kernel = backend.pick("swiglu", swiglu_forward)
        return kernel(gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        kernel = ctx.backend.pick("swiglu", swiglu_backward)
        d_gate, d_up = kernel(dy, gate, up)
        return d_gate, d_up, None


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate = torch.ops.aten.silu_backward(dy * up, gate)
    d_up = F.silu(gate).mul_(dy)
    return d_gate, d_up
