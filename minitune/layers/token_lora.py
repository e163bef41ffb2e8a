"""LoRA and DoRA on the embedding and on the head. Only an adapter that PEFT made brings them.

The head is a linear layer from hidden states to logits. The embedding is one from one-hot tokens to hidden states:
its W is the embedding's matrix transposed, and multiplying by it is looking up a row.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitune.layers.dora import dora_output, gains
from minitune.layers.lora import LoRA
from minitune.ops.fused.loss import CHUNK_ROWS


class TokenLoRA(LoRA):
    """An adapter on a matrix that has a row for each token. With `magnitude_vector`, it is a DoRA."""

    def __init__(self, inputs: int, outputs: int, rank: int, alpha: float, dropout: float, dora: bool) -> None:
        super().__init__(inputs, outputs, rank, alpha, dropout)
        self.magnitude_vector = nn.Parameter(torch.empty(outputs, device="meta")) if dora else None

    def initialize(self, generator: torch.Generator, device: torch.device) -> None:
        """Only makes room, since every value is then read from the adapter's file."""
        self.to_empty(device=device)

    def adapt(self, y: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
        """The adapted module's output, given `y`, which is what its own `matrix` makes of `x`."""
        raise NotImplementedError


class EmbeddingLoRA(TokenLoRA):
    """The adapter of the embedding. As in PEFT, it has no dropout."""

    def adapt(self, y: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
        low = F.embedding(x, self.A.T)  # x: [tokens] -> [tokens, rank]
        adapted = y + self.scale * F.linear(low, self.B)
        if self.magnitude_vector is not None:
            adapted = adapted * gains(self, self.magnitude_vector, matrix.T)
        return adapted.to(y.dtype)


class HeadLoRA(TokenLoRA):
    """The adapter of the head."""

    def adapt(self, y: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
        if self.magnitude_vector is None:
            return y + self(x)
        gain = gains(self, self.magnitude_vector, matrix)
        return y + dora_output(self, gain, x, y, lambda dropped: F.linear(dropped, matrix))


def chunked_losses(logits_of: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """The fused loss knows no adapter. This keeps no logits either: backward finds each chunk's again."""

    def losses_of(rows: Tensor, row_targets: Tensor) -> Tensor:
        return F.cross_entropy(logits_of(rows).float(), row_targets, reduction="none")

    chunks = zip(hidden.split(CHUNK_ROWS), targets.split(CHUNK_ROWS), strict=True)
    return torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
