"""The causal convolution as if all the rows were one example, by one call that gathers nothing."""

import torch.nn.functional as F
from torch import Tensor


def convolve_neighbours(x: Tensor, weight: Tensor) -> Tensor:
    """x: [tokens, channels]. weight: [channels, 1, taps]."""
    channels, _, taps = weight.shape
    # As an image of one column, with its channels last, x needs no transposing.
    image = F.pad(x, (0, 0, taps - 1, 0))[None, :, None].permute(0, 3, 1, 2)  # [1, channels, tokens, 1]
    y = F.conv2d(image, weight[..., None].to(x.dtype), groups=channels)
    return y.permute(0, 2, 3, 1).reshape(x.shape)
