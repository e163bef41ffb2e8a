"""The adapters of one projection of all a layer's experts, as two parameters in place of hundreds.

Autograd, clipping and the optimizer each spend some microseconds of the host's time on a parameter, and Qwen3-30B-A3B
would have 36,864. So the experts' matrices are put one below the other, and each expert's adapter reads its own rows.
`state_dict` and every file still have each expert's A and B, under the usual names.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from minitune.errors import UserError
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA


class StackedLoRA(LoRA):
    """One expert's adapter. The first expert's holds the parameters."""

    all_A: nn.Parameter  # [experts x rank, inputs]
    all_B: nn.Parameter  # [experts x outputs, rank]

    def __init__(self, lora: LoRA, stack: list["StackedLoRA"]) -> None:
        """It takes the place of `lora`, and joins the `stack`."""
        nn.Module.__init__(self)
        self.alpha = lora.alpha
        self.scale = lora.scale
        self.dropout = lora.dropout
        self.enabled = lora.enabled
        self.training = lora.training
        self.index = len(stack)
        self.stack = stack
        stack.append(self)

    @property
    def A(self) -> Tensor:  # type: ignore[override]
        return self._own_rows(self.stack[0].all_A)

    @property
    def B(self) -> Tensor:  # type: ignore[override]
        return self._own_rows(self.stack[0].all_B)

    def _own_rows(self, matrices: Tensor) -> Tensor:
        n_rows = len(matrices) // len(self.stack)
        return matrices.narrow(0, self.index * n_rows, n_rows)

    # Under FSDP, reading A or B outside a pass would gather the whole stack. So saving reads neither.

    @property
    def stored_rank(self) -> int:
        return len(self.stack[0].all_A) // len(self.stack)

    def own_tensors(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, matrix in (("A", self.A), ("B", self.B)):
            destination[prefix + name] = matrix if keep_vars else matrix.detach()

    @torch.no_grad()
    def _load_from_state_dict(
        self, given: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *_: Any
    ) -> None:
        for name in "AB":
            if prefix + name not in given:
                missing.append(prefix + name)
            elif hasattr(self.stack[0].all_A, "device_mesh"):  # its rows would be a gathered copy
                raise UserError(
                    f"load_state_dict cannot fill {prefix + name}, which is stacked and sharded. Use trainer.load."
                )
            else:
                getattr(self, name).copy_(given[prefix + name])


def stack_loras(linears: Sequence[Linear]) -> None:
    """Their adapters must be alike. It comes before anything holds on to their parameters, as an optimizer does."""
    loras = [linear.lora for linear in linears if linear.lora is not None]
    stack: list[StackedLoRA] = []
    for linear, lora in zip(linears, loras, strict=True):
        linear.lora = StackedLoRA(lora, stack)
    stack[0].all_A = nn.Parameter(torch.cat([lora.A.detach() for lora in loras]), loras[0].A.requires_grad)
    stack[0].all_B = nn.Parameter(torch.cat([lora.B.detach() for lora in loras]), loras[0].B.requires_grad)
