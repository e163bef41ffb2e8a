"""A grouped matmul: the rows are sorted by expert, and each expert's rows meet that expert's own matrix.

Expert e has the rows from bounds[e] up to bounds[e + 1]. These loops define what kernels/grouped_experts.py does in
one launch, with the bounds left on the device.
"""

from itertools import pairwise

from torch import Tensor

from minitune.ops.nf4 import NF4Parts, dequantize

Stack = Tensor | NF4Parts  # [experts, outputs, inputs], or in NF4, parts that each have a row for each expert


def grouped_matmul(
    x: Tensor, out: Tensor, stack: Stack, bounds: Tensor, transposed: bool, scale: float, adds: bool
) -> None:
    """out = scale x W, or with W^T if `transposed`. If it `adds`, that is added to `out`."""
    shape = (out.shape[1], x.shape[1]) if transposed else (x.shape[1], out.shape[1])
    for expert, (start, end) in enumerate(pairwise(bounds.tolist())):
        if isinstance(stack, Tensor):
            matrix = stack[expert].to(x.dtype)
        else:
            parts = NF4Parts._make(part[expert] for part in stack)
            matrix = dequantize(parts, shape[0] * shape[1]).view(shape).to(x.dtype)
        out[start:end].addmm_(x[start:end], matrix.T if transposed else matrix, beta=adds, alpha=scale)


def grouped_outer(dy: Tensor, x: Tensor, out: Tensor, bounds: Tensor, scale: float) -> None:
    """out[e] = scale dy^T x, over expert e's rows: the gradient of its matrix. With no rows, that is zero."""
    for expert, (start, end) in enumerate(pairwise(bounds.tolist())):
        out[expert] = scale * dy[start:end].float().T @ x[start:end].float()
