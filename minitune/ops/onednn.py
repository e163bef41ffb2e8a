"""x W^T + b for a few rows of x on a CPU, by oneDNN. It has no backward.

PyTorch's fp32 matmul is MKL's, which rearranges W in every call. That is nothing beside a training pass, and most of
the time of a decoding step. oneDNN reads W as it lies, or better still in an order that `pack` has put it in once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import ONEDNN, Backend

USUAL_ROWS = 32  # of x. It is only a hint.


def pack(weight: Tensor, backend: Backend) -> Tensor:
    """W, in a form that only `linear` can read."""
    if ONEDNN not in backend.fast:
        return weight
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), USUAL_ROWS)
    return packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, backend: Backend) -> Tensor:
    if ONEDNN not in backend.fast:
        return F.linear(x, weight, bias)
    if not len(x):
        return x.new_empty(0, len(weight))
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y
