"""AdamW's update, with each moment in 8 bits: 2 bytes a weight in place of 8 (after Dettmers et al., 2022).

Each block of 256 weights keeps its largest moment in fp32, and each weight's as a share of that:

    m = m_scale * sign(code) * (code / 127)^2        v = v_scale * (code / 255)^4

The powers spend most codes on small shares, where most moments are. A block never crosses a row, and FSDP
cuts between rows, so the state is the same on any number of ranks.

v moves by about 0.1% a step, far less than one code, so rounding to the nearest would freeze it. The threshold
for rounding up changes from step to step instead, covering [0, 1) evenly, and small moves add up as they should.
"""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
CHUNK = 2**22  # the weights in a chunk: those updated at once, which bounds the fp32 scratch
BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8
GOLDEN = 0.6180339887498949  # its multiples, less their whole parts, are as evenly spread as any can be


class Rows(NamedTuple):
    """Views of the same rows of a parameter, its gradient and its state."""

    weight: Tensor  # [rows, width]
    grad: Tensor  # [rows, width]
    m_codes: Tensor  # [rows, width] int8
    m_scale: Tensor  # [rows, blocks]
    v_codes: Tensor  # [rows, width] uint8
    v_scale: Tensor  # [rows, blocks]


class Step(NamedTuple):
    """The numbers that one update uses for every weight. The kernel takes them in this order."""

    decay: float  # what the weights are multiplied by
    size: float  # the learning rate, with m's bias correction
    v_correction: float
    threshold: float  # for rounding up
    m_rate: float
    v_rate: float
    eps: float
    block: int

    @classmethod
    def at(cls, step: int, lr: float, weight_decay: float) -> "Step":
        return cls(
            decay=1 - lr * weight_decay,
            size=lr / (1 - BETA1**step),
            v_correction=1 - BETA2**step,
            threshold=step * GOLDEN % 1,
            m_rate=1 - BETA1,
            v_rate=1 - BETA2,
            eps=EPS,
            block=BLOCK,
        )


def update(rows: Rows, step: Step) -> None:
    """Changes the weights and the state in place. It is the fallback of kernels/adamw8bit.py."""
    n_rows, width = rows.weight.shape
    rows_per_chunk = max(1, CHUNK // width)
    for start in range(0, n_rows, rows_per_chunk):
        chunk = Rows._make(matrix[start : start + rows_per_chunk] for matrix in rows)
        _update_chunk(chunk, step)


def _update_chunk(chunk: Rows, step: Step) -> None:
    width = chunk.weight.shape[1]

    # Decode the moments.
    grad = _to_blocks(chunk.grad)
    m = _to_blocks(chunk.m_codes) / 127
    v = _to_blocks(chunk.v_codes) / 255
    m = m * m.abs() * chunk.m_scale[..., None]
    v = v.square_().square_() * chunk.v_scale[..., None]

    # AdamW's own step.
    m.lerp_(grad, step.m_rate)
    v.lerp_(grad.square(), step.v_rate)
    direction = m / (v / step.v_correction).sqrt_().add_(step.eps)
    chunk.weight.mul_(step.decay)
    chunk.weight.sub_(_from_blocks(direction, width), alpha=step.size)

    # Encode the moments.
    chunk.m_scale.copy_(m.abs().amax(dim=2))
    chunk.v_scale.copy_(v.amax(dim=2))
    codes = _encode(m.abs(), chunk.m_scale, top=127, power=2, threshold=step.threshold) * m.sign()
    chunk.m_codes.copy_(_from_blocks(codes, width))
    del codes  # or they would add to the scratch that encoding v takes
    codes = _encode(v, chunk.v_scale, top=255, power=4, threshold=step.threshold)
    # v divides m. Its lowest codes are so far apart that, with m's, they would make wild steps out of rounding.
    codes.clamp_(min=4)
    chunk.v_codes.copy_(_from_blocks(codes, width))


def _to_blocks(x: Tensor) -> Tensor:
    """[rows, width] -> [rows, blocks, block] in fp32. Zeros fill up each row's last block."""
    width = x.shape[1]
    block = min(BLOCK, width)
    padding = math.ceil(width / block) * block - width
    return F.pad(x.float(), (0, padding)).unflatten(1, (-1, block))


def _from_blocks(x: Tensor, width: int) -> Tensor:
    return x.flatten(1)[:, :width]


def _encode(x: Tensor, scale: Tensor, top: int, power: int, threshold: float) -> Tensor:
    """The code below x or the one above, so that over all thresholds the mean is x."""
    target = x / scale[..., None].clamp(min=1e-37) * top**power  # what code^power would be, were codes not whole
    below = target.pow(1 / power).floor_()
    fraction = (target - below**power) / ((below + 1) ** power - below**power)  # of the way to the code above
    return below.add_(fraction > threshold).clamp_(max=top)
