"""A short causal convolution: each column of a token becomes a weighted sum of itself and the few tokens before it.

    y[t] = w[0] x[t - 3] + w[1] x[t - 2] + w[2] x[t - 1] + w[3] x[t]

"Before" is in the token's own example, where a shared prefix counts, and before its first token there are zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.edits import reference
from minitune.ops.token_tree import TokenTree, Windows


@reference("convolution", checksum="fabbad47")
def causal_convolution(x: Tensor, weight: Tensor, tree: TokenTree, backend: Backend) -> Tensor:
    """x: [tokens, channels]. weight: [channels, 1, taps]."""
    if backend.fuses("convolution"):
        # For most tokens, those before are those beside. Only each segment's first few are then put right.
        y = convolve_neighbours(x, weight)
        windows = tree.first_windows
        return y.index_copy_(0, windows.rows[:, -1], convolve(read_windows(x, windows), weight))

    return convolve(read_windows(x, tree.windows(range(len(x)))), weight)


def read_windows(x: Tensor, windows: Windows) -> Tensor:
    """[n, taps, channels]. `embedding` is a gather whose backward adds tokens up in a fixed order."""
    return torch.where(windows.is_real, F.embedding(windows.rows, x), 0)


@reference("convolution", checksum="4c90dd63")
def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """[n, taps, channels] -> [n, channels]."""
    return (inputs.float() * weight[:, 0].T).sum(dim=1).to(inputs.dtype)


def convolve_neighbours(x: Tensor, weight: Tensor) -> Tensor:
    """The convolution as if all the tokens were one example, by one call that gathers nothing."""
    channels, _, taps = weight.shape
    # As an image of one column, with its channels last, x needs no transposing.
    image = F.pad(x, (0, 0, taps - 1, 0))[None, :, None].permute(0, 3, 1, 2)  # [1, channels, tokens, 1]
    y = F.conv2d(image, weight[..., None].to(x.dtype), groups=channels)
    return y.permute(0, 2, 3, 1).reshape(x.shape)
