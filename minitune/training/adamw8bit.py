"""AdamW with its two moments in 8 bits each: 2 bytes a weight in place of 8 (after Dettmers et al., 2022).

Each block of 256 weights keeps its largest moment in fp32, and each weight's as a share of that:

    m = m_scale * sign(code) * (code / 127)^2        v = v_scale * (code / 255)^4

The powers spend most codes on small shares, where most moments are. A block never crosses a row, and FSDP
cuts between rows, so the state is the same on any number of ranks.

v moves by about 0.1% a step, far less than one code, so rounding to the nearest would freeze it. The threshold
for rounding up changes from step to step instead, covering [0, 1) evenly, and small moves add up as they should.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.distributed.ranks import local_shard

BLOCK = 256
SLAB = 2**22  # weights updated at once, which bounds the fp32 scratch
BETA1, BETA2, EPS = 0.9, 0.999, 1e-8
GOLDEN = 0.6180339887498949  # its multiples, less their whole parts, are as evenly spread as any can be


class AdamW8bit(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[parameter]):
                    state.update(_empty_state(parameter))
                state["step"] += 1
                tensors = (parameter, parameter.grad, *(state[key] for key in ("m", "m_scale", "v", "v_scale")))
                # A vector is a column here: its blocks are single weights, and their scales are exact.
                rows = [local_shard(x) if x.ndim == 2 else local_shard(x)[:, None] for x in tensors]
                for slab in zip(*(x.split(max(1, SLAB // rows[0].shape[1])) for x in rows), strict=True):
                    _update(*slab, step=int(state["step"]), lr=group["lr"], decay=group["weight_decay"])


def _empty_state(parameter: Tensor) -> dict[str, Tensor]:
    blocks = parameter[:, ::BLOCK] if parameter.ndim == 2 else parameter
    codes = {"m": torch.zeros_like(parameter, dtype=torch.int8), "v": torch.zeros_like(parameter, dtype=torch.uint8)}
    return codes | {"m_scale": torch.zeros_like(blocks), "v_scale": torch.zeros_like(blocks), "step": torch.tensor(0.0)}


def _update(*tensors: Tensor, step: int, lr: float, decay: float) -> None:
    weight, grad, m_codes, m_scale, v_codes, v_scale = tensors
    width = weight.shape[1]
    block = min(BLOCK, width)

    def blocks(x: Tensor) -> Tensor:
        return F.pad(x.float(), (0, -width % block)).unflatten(1, (-1, block))  # [rows, blocks, block]

    def rows(x: Tensor) -> Tensor:
        return x.flatten(1)[:, :width]

    g, m, v = blocks(grad), blocks(m_codes) / 127, blocks(v_codes) / 255
    m = (m * m.abs() * m_scale[..., None]).lerp_(g, 1 - BETA1)
    v = (v.square_().square_() * v_scale[..., None]).lerp_(g.square(), 1 - BETA2)
    update = m / (v / (1 - BETA2**step)).sqrt_().add_(EPS)
    weight.mul_(1 - lr * decay).sub_(rows(update), alpha=lr / (1 - BETA1**step))

    threshold = step * GOLDEN % 1
    m_scale.copy_(m.abs().amax(dim=2))
    v_scale.copy_(v.amax(dim=2))
    m_codes.copy_(rows(_encode(m.abs(), m_scale, 127, 2, threshold) * m.sign()))
    # v divides m. Its lowest codes are so far apart that, with m's, they would make wild steps out of rounding.
    v_codes.copy_(rows(_encode(v, v_scale, 255, 4, threshold).clamp_(min=4)))


def _encode(x: Tensor, scale: Tensor, top: int, power: int, threshold: float) -> Tensor:
    """The code below x or the one above, so that over all thresholds the mean is x."""
    target = x / scale[..., None].clamp(min=1e-37) * top**power
    below = target.pow(1 / power).floor_()
    way_up = (target - below**power) / ((below + 1) ** power - below**power)
    return below.add_(way_up > threshold).clamp_(max=top)
