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
from minitune.ops.fused.function import FusedFunction


class FusedSwiGLU(FusedFunction):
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
    """The two lie side by side in one buffer, so that the projections' backward can read them as one matrix."""
    if torch.compiler.is_compiling():  # writing into a slice would make it compile again for each number of rows
        both = torch.cat([torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate) * dy], dim=1)
        return both[:, : gate.shape[1]], both[:, gate.shape[1] :]
    d_gate, d_up = gate.new_empty(len(gate), 2, gate.shape[1]).unbind(1)
    torch.mul(dy, up, out=d_gate)
    torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
    torch.ops.aten.silu(gate, out=d_up).mul_(dy)
    return d_gate, d_up
