"""AdamW with its two moments in 8 bits each: 2 bytes a weight in place of 8 (after Dettmers et al., 2022).

Each block of 256 weights keeps its largest moment in fp32, and each weight's as a share of that:

    m = m_scale * sign(code) * (code / 127)^2        v = v_scale * (code / 255)^4

The powers spend most codes on small shares, where most moments are. A block never crosses a row, and FSDP
cuts between rows, so the state is the same on any number of ranks.

v moves by about 0.1% a step, far less than one code, so rounding to the nearest would freeze it. The threshold
for rounding up changes from step to step instead, covering [0, 1) evenly, and small moves add up as they should.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.distributed.ranks import local_shard

BLOCK = 256
CHUNK = 2**22  # the weights in a chunk: those updated at once, which bounds the fp32 scratch
BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8
GOLDEN = 0.6180339887498949  # its multiples, less their whole parts, are as evenly spread as any can be


class Chunk(NamedTuple):
    """Views of the same few rows of a parameter, its gradient and its state."""

    weight: Tensor  # [rows, width]
    grad: Tensor  # [rows, width]
    m_codes: Tensor  # [rows, width] int8
    m_scale: Tensor  # [rows, blocks]
    v_codes: Tensor  # [rows, width] uint8
    v_scale: Tensor  # [rows, blocks]


class AdamW8bit(torch.optim.Optimizer):
    """AdamW that decodes a chunk's moments to fp32, updates its weights, and encodes the moments again."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(_empty_state(parameter))
                state["step"] += 1
                for chunk in _chunks(parameter, state):
                    _update(chunk, int(state["step"]), group["lr"], group["weight_decay"])


def _empty_state(parameter: Tensor) -> dict[str, Tensor]:
    # Everything is made `like` the parameter, so that under FSDP it is sharded as the parameter is.
    one_per_block = parameter[:, ::BLOCK] if parameter.ndim == 2 else parameter
    return {
        "m": torch.zeros_like(parameter, dtype=torch.int8),
        "v": torch.zeros_like(parameter, dtype=torch.uint8),
        "m_scale": torch.zeros_like(one_per_block),
        "v_scale": torch.zeros_like(one_per_block),
        "step": torch.tensor(0.0),
    }


def _chunks(parameter: Tensor, state: dict[str, Tensor]) -> list[Chunk]:
    whole = Chunk(
        weight=_local_matrix(parameter),
        grad=_local_matrix(parameter.grad),
        m_codes=_local_matrix(state["m"]),
        m_scale=_local_matrix(state["m_scale"]),
        v_codes=_local_matrix(state["v"]),
        v_scale=_local_matrix(state["v_scale"]),
    )
    n_rows, width = whole.weight.shape
    rows_per_chunk = max(1, CHUNK // width)
    chunks = []
    for start in range(0, n_rows, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        chunks.append(Chunk._make(matrix[rows] for matrix in whole))
    return chunks


def _local_matrix(tensor: Any) -> Tensor:
    """This rank's rows. A vector is a column here: its blocks are single weights, and their scales are exact."""
    rows = local_shard(tensor)
    return rows if rows.ndim == 2 else rows[:, None]


def _update(chunk: Chunk, step: int, lr: float, weight_decay: float) -> None:
    width = chunk.weight.shape[1]

    # Decode the moments.
    grad = _to_blocks(chunk.grad)
    m = _to_blocks(chunk.m_codes) / 127
    v = _to_blocks(chunk.v_codes) / 255
    m = m * m.abs() * chunk.m_scale[..., None]
    v = v.square_().square_() * chunk.v_scale[..., None]

    # AdamW's own step.
    m.lerp_(grad, 1 - BETA1)
    v.lerp_(grad.square(), 1 - BETA2)
    m_correction = 1 - BETA1**step
    v_correction = 1 - BETA2**step
    update = m / (v / v_correction).sqrt_().add_(EPS)
    chunk.weight.mul_(1 - lr * weight_decay)
    chunk.weight.sub_(_from_blocks(update, width), alpha=lr / m_correction)

    # Encode the moments.
    threshold = step * GOLDEN % 1
    chunk.m_scale.copy_(m.abs().amax(dim=2))
    chunk.v_scale.copy_(v.amax(dim=2))
    codes = _encode(m.abs(), chunk.m_scale, top=127, power=2, threshold=threshold) * m.sign()
    chunk.m_codes.copy_(_from_blocks(codes, width))
    del codes  # or they would add to the scratch that encoding v takes
    codes = _encode(v, chunk.v_scale, top=255, power=4, threshold=threshold)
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
