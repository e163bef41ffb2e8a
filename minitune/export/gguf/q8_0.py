"""Q8_0: each block of 32 weights is one fp16 scale, and 32 whole numbers from -127 to 127.

Rounding to the nearest has the least error. It keeps a change on average too, if the base's weights lie evenly between
the steps, so that some are always about to tip over. A 4-bit base's have only 16 values to a block, and do not. So the
share that survives is measured, and where that is off, the change is rounded stochastically (weights/rounding.py).
"""

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from minitune.weights.rounding import Weights, random_stream

Q8_0 = gguf.GGMLQuantizationType.Q8_0
BLOCK = 32
LARGEST_CODE = 127
TOLERANCE = 0.03  # of the change


def q8_0(weights: Weights, name: str) -> NDArray[np.uint8]:
    if weights.base is None:  # the change cannot be measured. In whole steps of bf16, none is too small to count.
        weights = weights._replace(tuned=weights.rounded(torch.bfloat16, name).float())
    tuned = weights.tuned.numpy()
    nearest: NDArray[np.uint8] = gguf.quantize(tuned, Q8_0)
    if weights.base is None or weights.base is weights.tuned:
        return nearest

    base = weights.base.numpy()
    change = tuned - base
    rounded_base = gguf.dequantize(gguf.quantize(base, Q8_0), Q8_0)
    kept = np.vdot(gguf.dequantize(nearest, Q8_0) - rounded_base, change)
    whole = np.vdot(change, change)
    if abs(kept - whole) <= TOLERANCE * whole:
        return nearest

    blocks = (rounded_base + change).reshape(-1, BLOCK)
    scales = (abs(blocks).max(axis=1, keepdims=True) / LARGEST_CODE).astype(np.float16)
    steps = blocks / np.where(scales == 0, 1, scales)
    codes = np.floor(steps + random_stream(name).random(steps.shape)).clip(-LARGEST_CODE, LARGEST_CODE)
    return np.concatenate([scales.view(np.uint8), codes.astype(np.int8).view(np.uint8)], axis=1)
