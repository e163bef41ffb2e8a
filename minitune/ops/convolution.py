"""A short causal convolution: each column of a row becomes a weighted sum of itself and the few rows before it.

    y[t] = w[0] x[t - 3] + w[1] x[t - 2] + w[2] x[t - 1] + w[3] x[t]

"Before" is in the token's own example, where a shared prefix counts, and before its first token there are zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.convolution import convolve_neighbours
from minitune.ops.row_tree import RowTree, Windows


def causal_convolution(x: Tensor, weight: Tensor, tree: RowTree, backend: Backend) -> Tensor:
    """x: [tokens, channels]. weight: [channels, 1, taps]."""
    if backend.fuses("convolution"):
        # For most rows, those before are those beside. Only each segment's first few are then put right.
        y = convolve_neighbours(x, weight)
        windows = tree.first_windows
        return y.index_copy_(0, windows.rows[:, -1], convolve(read_windows(x, windows), weight))

    return convolve(read_windows(x, tree.windows(range(len(x)))), weight)


def read_windows(x: Tensor, windows: Windows) -> Tensor:
    """[n, taps, channels]. `embedding` is a gather whose backward adds rows up in a fixed order."""
    return torch.where(windows.is_real, F.embedding(windows.rows, x), 0)


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """[n, taps, channels] -> [n, channels]."""
    return (inputs.float() * weight[:, 0].T).sum(dim=1).to(inputs.dtype)
