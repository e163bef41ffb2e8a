"""The linear layer. Its weight and its adapter are all that tell the three methods apart:

full     W is dense and trained
LoRA     W is dense and frozen, and an adapter is trained
QLoRA    W is frozen in 4 bits, and an adapter is trained
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.ops.backend import Backend


class Linear(nn.Module):
    """y = x W^T + b, plus an adapter's output. Models call it through `project`, which may run its fused form."""

    def __init__(self, inputs: int, outputs: int, bias: bool, backend: Backend) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.backend = backend
        self.weight: nn.Parameter | NF4Weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.lora: LoRA | None = None
        self.copies: Any = None  # while generating: see folded.py
        self.fp8 = False  # the matmuls with W run in 8 bits, which only the fused form can do

    def forward(self, x: Tensor) -> Tensor:
        weight = self.matrix(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        y = F.linear(x, weight, bias)
        if self.adapter is not None:
            y = y + self.adapter(x)
        return y

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """W as a dense matrix, [outputs, inputs]."""
        if isinstance(self.weight, NF4Weight):
            return self.weight.dequantize(dtype, self.backend)
        return self.weight.to(dtype)

    @property
    def adapter(self) -> LoRA | None:
        """The LoRA, unless there is none or it is switched off."""
        lora = self.lora
        return lora if lora is not None and lora.enabled else None
