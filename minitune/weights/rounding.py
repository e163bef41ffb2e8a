"""Writing trained weights in 16 bits, without losing what was learned.

A base's weights are bf16 numbers, and short training moves each by far less than the gap to the next such number. So
rounding to the nearest takes nearly all of them back where they began. Stochastic rounding goes up or down by chance:

    a weight that has moved 3% of the way to the next number becomes that number 3 times in 100

Each weight is then right on average, and a layer's output, which sums thousands of them, keeps the change.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 2**20  # weights


class Weights(NamedTuple):
    """One tensor in fp32."""

    tuned: Tensor
    base: Tensor | None  # it is `tuned` itself if nothing was learned, and None if it is not known

    def rounded(self, dtype: torch.dtype, name: str) -> Tensor:
        """The change goes on top of the base as that type has it, so that a weight which has not moved stays."""
        if dtype == torch.float32 or self.base is self.tuned:
            return self.tuned.to(dtype)
        if self.base is None:
            return stochastic_round(self.tuned, dtype, random_stream(name))
        return stochastic_round(self.base.to(dtype) + (self.tuned - self.base), dtype, random_stream(name))


def random_stream(name: str) -> np.random.Generator:
    """It follows from a tensor's name, so the same export twice gives the same bytes."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def stochastic_round(x: Tensor, dtype: torch.dtype, random: np.random.Generator) -> Tensor:
    """From fp32: a random number is added to the bits that `dtype` has no room for, and they are then cleared."""
    n_spare_bits = round(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))
    rounded = torch.empty(x.shape, dtype=dtype)
    for chunk, out in zip(x.flatten().split(CHUNK), rounded.view(-1).split(CHUNK), strict=True):
        noise = torch.from_numpy(random.integers(2**n_spare_bits, size=len(chunk), dtype=np.int32))
        bits = (chunk.view(torch.int32) + noise) >> n_spare_bits << n_spare_bits
        out.copy_(bits.view(torch.float32).where(chunk.isfinite(), chunk))
    return rounded
