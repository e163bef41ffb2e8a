"""`model.fp8`: the fused linear layer's three big matmuls, in 8-bit floats. An adapter's small ones never are.

minitune/ops/fp8.py explains the format. Its `matmul(a, b)` is a b^T.
"""

from collections.abc import Sequence

from torch import Tensor

from minitune.layers.linear import Linear
from minitune.ops import fp8


def add_outputs(outputs: Sequence[Tensor], x: Tensor, linears: Sequence[Linear]) -> None:
    """y += x W^T, for each layer."""
    backend = linears[0].backend
    x8 = fp8.cast(x, fp8.VALUES, backend)
    for linear, y in zip(linears, outputs, strict=True):
        y += fp8.matmul(x8, fp8.cast(linear.matrix(x.dtype), fp8.VALUES, backend), x.dtype)


def gradients(
    dy: Tensor, x: Tensor | None, linear: Linear, dx: Tensor | None, needs_dx: bool
) -> tuple[Tensor | None, Tensor | None]:
    """dx + dy W if `needs_dx`, and dW = dy^T x if `x` is given."""
    backend = linear.backend
    dy_scale = None
    if needs_dx:
        dy8 = fp8.cast(dy, fp8.GRADIENTS, backend)
        dy_scale = dy8.scale
        share = fp8.matmul(dy8, fp8.cast(linear.matrix(dy.dtype).T, fp8.VALUES, backend), dy.dtype)
        dx = share if dx is None else dx.add_(share)
    if x is None:
        return dx, None
    transposed_dy8 = fp8.cast(dy.T, fp8.GRADIENTS, backend, dy_scale)
    transposed_x8 = fp8.cast(x.T, fp8.VALUES, backend)
    return dx, fp8.matmul(transposed_dy8, transposed_x8, dy.dtype)
