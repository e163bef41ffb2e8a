"""A gated MLP whose gate and up are one matrix, with one adapter: Phi-3's, and the experts of most newer models."""

from collections.abc import Callable

from torch import Tensor, nn

from minitune.layers.linear import Linear, project
from minitune.ops.backend import Backend
from minitune.ops.edits import reference
from minitune.ops.swiglu import swiglu

Activation = Callable[[Tensor, Backend], Tensor]  # [tokens, 2 ffn] -> [tokens, ffn]


def swiglu_of_halves(gate_up: Tensor, backend: Backend) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return swiglu(gate, up, backend)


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

    @reference("mlp", checksum="a64b92b0")
    def forward(self, x: Tensor) -> Tensor:
        (gate_up,) = project(x, [self.gate_up_proj])
        (output,) = project(self.activate(gate_up), [self.down_proj])
        return output

    def activate(self, gate_up: Tensor) -> Tensor:
        return self.activation(gate_up, self.backend)
