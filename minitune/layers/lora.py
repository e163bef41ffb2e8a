"""LoRA leaves a matrix W frozen and learns a change of low rank beside it (Hu et al., 2021).

    y = x W^T + scale * dropout(x) A^T B^T        A: [rank, in]   B: [out, rank]   scale = alpha / rank

B starts at zero, so training starts from the base model exactly. A and B are kept in fp32, where small
updates survive, and are cast to the activations' type for each use.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoRA(nn.Module):
    """An adapter: the two thin matrices whose output is added to a linear layer's."""

    def __init__(self, inputs: int, outputs: int, rank: int, alpha: float, dropout: float) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(rank, inputs, device="meta"))
        self.B = nn.Parameter(torch.empty(outputs, rank, device="meta"))
        self.alpha = alpha
        self.scale = alpha / rank
        self.dropout = dropout
        self.enabled = True

    def forward(self, x: Tensor) -> Tensor:
        x = self.drop(x, self.keep_mask(x))
        low = F.linear(x, self.A.to(x.dtype))  # [tokens, rank]
        return self.scale * F.linear(low, self.B.to(x.dtype))

    def initialize(self, generator: torch.Generator, device: torch.device) -> None:
        """Draws on the CPU, so that a seed gives the same adapter on every device."""
        bound = self.A.shape[1] ** -0.5  # as for a new nn.Linear, which is what PEFT uses
        self.A = nn.Parameter(torch.empty(self.A.shape).uniform_(-bound, bound, generator=generator))
        self.B = nn.Parameter(torch.zeros(self.B.shape))
        self.to(device)

    # Dropout comes in two steps, because the fused backward needs the mask again.

    def keep_mask(self, x: Tensor) -> Tensor | None:
        """Which elements of x this call's dropout keeps, or None for all of them."""
        if not (self.training and self.dropout):
            return None
        return torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - self.dropout)

    def drop(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return x if keep is None else x * keep / (1 - self.dropout)
