"""The head turns a hidden state into a logit for each token of the vocabulary.

Also here is what few runs have on the head or the embedding: trained rows for new tokens, and adapters.
"""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitune.layers.dora import dora_output, gains
from minitune.layers.lora import LoRA
from minitune.ops.edits import reference
from minitune.ops.loss import CHUNK_TOKENS, reference_token_losses


class Head(nn.Module):
    """logits = h W^T. Training usually runs it inside the fused loss of minitune/ops/loss.py."""

    def __init__(self, embedding: nn.Embedding, tied: bool) -> None:
        super().__init__()
        self.tied_to: nn.Embedding | None
        vars(self)["tied_to"] = embedding if tied else None  # as a child module, its matrix would have two names
        self.weight = None if tied else nn.Parameter(torch.empty_like(embedding.weight))

    @reference("cross_entropy", checksum="c39d5818")
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden @ self.matrix.to(hidden.dtype).T

    @property
    def matrix(self) -> Tensor:
        """[vocabulary, hidden]. A tied head has the embedding's."""
        return cast(Tensor, (self.tied_to or self).weight)


class TokenRows(nn.Module):
    """A few trained rows that stand in for the rows `ids` of a frozen matrix.

    Training the whole matrix for some new tokens would cost 16 bytes a weight, and would move every other token too.
    """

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

    def put_into(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """The head's `logits` for `hidden`, with those of these rows put in."""
        return logits.index_copy(1, self.ids, hidden @ self.rows.to(hidden.dtype).T)


class TokenLoRA(LoRA):
    """An adapter on the embedding or the head, which only PEFT makes. With `magnitude_vector`, it is a DoRA."""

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
    """The embedding is a linear layer on one-hot tokens, whose W is its matrix transposed. PEFT gives it no dropout."""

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

    def losses_of(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
        return reference_token_losses(logits_of(chunk), chunk_targets)

    chunks = zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True)
    return torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])


def adapter_on(module: nn.Module) -> TokenLoRA | None:
    """That of the embedding or the head, unless there is none or it is switched off."""
    lora: TokenLoRA | None = getattr(module, "lora", None)
    return lora if lora is not None and lora.enabled else None
