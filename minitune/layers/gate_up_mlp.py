"""A gated MLP whose gate and up are one matrix, with one adapter: Phi-3's, and the experts of most newer models."""

from collections.abc import Callable

from torch import Tensor, nn

from minitune.layers.linear import Linear
from minitune.layers.project import project
from minitune.ops import swiglu  # the module, so that a fork which replaces the function need not do so here too
from minitune.ops.backend import Backend

Activation = Callable[[Tensor, Backend], Tensor]  # [rows, 2 ffn] -> [rows, ffn]


def swiglu_of_halves(gate_up: Tensor, backend: Backend) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return swiglu.swiglu(gate, up, backend)


class GateUpMLP(nn.Module):
    """`down(activation(gate_up(x)))`. The activation knows which columns are the gate."""

    def __init__(
        self, hidden: int, ffn: int, bias: bool, backend: Backend, activation: Activation = swiglu_of_halves
    ) -> None:
        super().__init__()
        self.backend = backend
        self.activation = activation
        self.gate_up_proj = Linear(hidden, 2 * ffn, bias, backend)
        self.down_proj = Linear(ffn, hidden, bias, backend)

    def forward(self, x: Tensor) -> Tensor:
        (gate_up,) = project(x, [self.gate_up_proj])
        (output,) = project(self.activation(gate_up, self.backend), [self.down_proj])
        return output
