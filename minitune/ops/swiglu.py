"""SwiGLU: one projection, the gate, decides how much of another gets through.

forward     y = gate s up,   with s = sigmoid(gate)
backward    d_gate = dy up s (1 + gate (1 - s))        d_up = dy gate s
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend, FusedFunction
from minitune.ops.edits import reference


@reference("swiglu", checksum="39942010")
def swiglu(gate: Tensor, up: Tensor, backend: Backend) -> Tensor:
    """gate and up: [tokens, width]."""
    if backend.fuses("swiglu"):
        return FusedSwiGLU.apply(gate, up, backend)

    # The reference.
    return F.silu(gate) * up


class FusedSwiGLU(FusedFunction):
    """It keeps only its inputs. Autograd would keep `gate s` too, and these are a block's widest tensors."""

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


# The PyTorch fallbacks of kernels/swiglu.py.


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The two lie side by side in one buffer, so that the projections' backward can read them as one matrix."""
    if torch.compiler.is_compiling():  # writing into a slice would make it compile again for each number of tokens
        both = torch.cat([torch.ops.aten.silu_backward(dy * up, gate), F.silu(gate) * dy], dim=1)
        return both[:, : gate.shape[1]], both[:, gate.shape[1] :]
    d_gate, d_up = gate.new_empty(len(gate), 2, gate.shape[1]).unbind(1)
    torch.mul(dy, up, out=d_gate)
    torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
    torch.ops.aten.silu(gate, out=d_up).mul_(dy)
    return d_gate, d_up
