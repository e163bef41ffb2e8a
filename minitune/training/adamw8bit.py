"""AdamW with its two moments in 8 bits each. minitune/ops/adamw8bit.py explains the format, and has the update."""

from typing import Any

import torch
from torch import Tensor

from minitune.distributed.ranks import is_sharded, local_shard
from minitune.ops.adamw8bit import BLOCK, Rows, Step, update
from minitune.ops.backend import Backend


class AdamW8bit(torch.optim.Optimizer):
    """AdamW that decodes a parameter's moments to fp32, updates its weights, and encodes the moments again."""

    def __init__(self, groups: list[dict[str, Any]], backend: Backend | None = None) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self.backend = backend or Backend()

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
                is_offloaded = is_sharded(parameter) and local_shard(parameter).is_cpu  # where no kernel reaches
                kernel = update if is_offloaded else self.backend.pick("adamw8bit", update)
                kernel(_local_rows(parameter, state), Step.at(int(state["step"]), group["lr"], group["weight_decay"]))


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


def _local_rows(parameter: Tensor, state: dict[str, Tensor]) -> Rows:
    return Rows(
        weight=_local_matrix(parameter),
        grad=_local_matrix(parameter.grad),
        m_codes=_local_matrix(state["m"]),
        m_scale=_local_matrix(state["m_scale"]),
        v_codes=_local_matrix(state["v"]),
        v_scale=_local_matrix(state["v_scale"]),
    )


def _local_matrix(tensor: Any) -> Tensor:
    """This rank's rows. A vector is a column here: its blocks are single weights, and their scales are exact.

    So is a convolution's small weight, which has three dimensions.
    """
    rows = local_shard(tensor)
    return rows if rows.ndim == 2 else rows.view(-1, 1)
