"""A kernel cannot run on tensors with no values, so a trace runs something that allocates what the kernel would."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from minitune.ops import adamw8bit
from minitune.ops.backend import Backend, Function
from minitune.ops.fused.loss import TWIN_ROWS, cross_entropy

# These kernels write into tensors that they are given, and allocate nothing.
IN_PLACE = {"dequantize", "dequantize_stack", "store_gradients", "to_fp8", "update"}


@dataclass(frozen=True)
class TracedBackend(Backend):
    """The run's backend. Each kernel is its twin, with the twin's temporaries left uncounted."""

    tracker: Any = None

    def pick(self, kernel: str, twin: Function) -> Function:
        is_kernel = kernel in self.fast | self.compiled
        stand_in: Any = twin
        if kernel == "nf4" or (is_kernel and twin.__name__ in IN_PLACE):  # NF4's twin has a fixed few MB of scratch
            stand_in = self.tracker.as_one_op(_nothing)
        elif is_kernel:
            stand_in = self.tracker.as_one_op(_losses if kernel == "cross_entropy" else twin)
        # These twins are loops. Each turn needs the same memory, and tracing them all would be most of a trace.
        elif kernel == "cross_entropy":
            stand_in = _cross_entropy_of_first_rows
        elif kernel == "adamw8bit":
            stand_in = _update_of_first_rows
        return cast(Function, stand_in)


def _nothing(*arguments: Any) -> None:
    return None


def _losses(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty(len(logits), dtype=torch.float32), logits


def _cross_entropy_of_first_rows(
    logits: Tensor, targets: Tensor, scales: Tensor | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    result = _losses(logits)
    cross_entropy(logits[:TWIN_ROWS], targets[:TWIN_ROWS], None if scales is None else scales[:TWIN_ROWS], cap)
    return result


def _update_of_first_rows(rows: adamw8bit.Rows, step: adamw8bit.Step) -> None:
    n_rows = max(1, adamw8bit.CHUNK // rows.weight.shape[1])
    adamw8bit.update(adamw8bit.Rows._make(matrix[:n_rows] for matrix in rows), step)
