"""New tokens, beside a frozen embedding or head.

New tokens need their rows trained. Training the whole matrix for them would cost 16 bytes for each of its
weights, and would move every other token too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TokenRows(nn.Module):
    """A few trained rows that stand in for the rows `ids` of a frozen matrix."""

    ids: Tensor

    def __init__(self, ids: list[int], matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(sorted(ids), device=matrix.device))
        self.rows = nn.Parameter(matrix.detach()[self.ids].float())
        self.enabled = True

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        """The embeddings `x` of `tokens`, with these rows put in."""
        slots = torch.searchsorted(self.ids, tokens).clamp(max=len(self.ids) - 1)
        has_own_row = self.ids[slots] == tokens
        own_rows = F.embedding(slots, self.rows).to(x.dtype)
        return torch.where(has_own_row[:, None], own_rows, x)
