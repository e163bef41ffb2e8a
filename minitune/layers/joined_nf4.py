"""NF4 weights have to be written out anyway, so those that read one input may as well share a buffer and a matmul."""

from collections.abc import Sequence

from torch import Tensor

from minitune.layers.linear import Linear
from minitune.layers.nf4 import NF4Weight

MOST_JOINED_WEIGHTS = 2**27  # larger matrices keep a GPU busy one at a time, so joining them only costs memory
MOST_JOINED_IN_BACKWARD = 2**26  # which is when memory is fullest


def can_join(linears: Sequence[Linear], most_weights: int) -> bool:
    all_packed = all(isinstance(linear.weight, NF4Weight) and not linear.fp8 for linear in linears)
    return all_packed and sum(linear.outputs for linear in linears) * linears[0].inputs <= most_weights


def joined_matrix(linears: Sequence[Linear], like: Tensor) -> Tensor:
    """Their dense matrices, one below the other."""
    widths = [linear.outputs for linear in linears]
    joined = like.new_empty(sum(widths), linears[0].inputs)
    for linear, rows in zip(linears, joined.split(widths), strict=True):
        assert isinstance(linear.weight, NF4Weight)
        linear.weight.dequantize_into(rows, linear.backend)
    return joined
