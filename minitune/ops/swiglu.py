"""SwiGLU: one projection, the gate, decides how much of another gets through.

    s = sigmoid(gate)     y = gate s up
    d_gate = dy up s (1 + gate (1 - s))      d_up = dy gate s

Autograd would keep `gate s` as well as the inputs. These are a block's widest tensors, so backward
computes it again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate).mul_(dy)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.backend = backend
        return backend.pick("swiglu", swiglu_forward)(gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.backend.pick("swiglu", swiglu_backward)(dy, *ctx.saved_tensors), None


def swiglu(gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
    """gate and up: [rows, width]."""
    return swiglu_forward(gate, up) if backend.plain else _SwiGLU.apply(gate, up, backend)
