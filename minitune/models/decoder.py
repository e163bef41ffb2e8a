"""What every family shares: an embedding, a stack of blocks, a norm and a head.

    tokens [T] -> embed -> [T, hidden] -> hidden_states -> [supervised, hidden] -> token_losses -> [supervised]

These are separate calls so that an objective can step in between them. Parameters have the names that
they have in Hugging Face checkpoints, so nothing is ever converted.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitune.batch import Batch, Segments
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.models.spec import Spec
from minitune.ops.loss import token_losses
from minitune.ops.paths import Paths


class Names(NamedTuple):
    """What a family's checkpoints call the shared parts."""

    trunk: str = "model"
    embedding: str = "embed_tokens"
    blocks: str = "layers"
    norm: str = "norm"


@dataclass(frozen=True)
class Context:
    """What a block knows of the batch, besides its hidden states."""

    segments: Segments
    cos: Tensor
    sin: Tensor


class Decoder(nn.Module):
    def __init__(
        self, spec: Spec, names: Names, blocks: Iterable[nn.Module], norm: nn.Module, dtype: torch.dtype, paths: Paths
    ) -> None:
        super().__init__()
        self.spec, self.names, self.dtype, self.paths = spec, names, dtype, paths
        self.recompute = False
        embedding = nn.Embedding(spec.vocab, spec.hidden, _weight=torch.empty(spec.vocab, spec.hidden))
        parts = {names.embedding: embedding, names.blocks: nn.ModuleList(blocks), names.norm: norm}
        self.add_module(names.trunk, nn.ModuleDict(parts))
        # A tied model has no head of its own, so there is no second name to keep pointing at one tensor.
        self.lm_head = None if spec.tied else nn.Linear(spec.hidden, spec.vocab, bias=False)

    def _part(self, name: str) -> nn.Module:
        return self.get_submodule(f"{self.names.trunk}.{name}")

    @property
    def embedding(self) -> nn.Embedding:
        return cast(nn.Embedding, self._part(self.names.embedding))

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embedding).weight

    def linears(self) -> dict[str, Linear]:
        """The blocks' linear layers: what NF4 and LoRA apply to."""
        return {name: module for name, module in self.named_modules() if isinstance(module, Linear)}

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens).to(self.dtype)

    def hidden_states(self, x: Tensor, batch: Batch) -> Tensor:
        """Run the blocks on embeddings `x`, and return the final states of `batch.rows`."""
        context = Context(batch.segments, *self.spec.rotary.tables(batch.positions))
        for block in self._part(self.names.blocks).children():
            if self.recompute and torch.is_grad_enabled():
                # Keep only the block's input, and run it again in backward, with the same dropout.
                x = checkpoint(block, x, context, use_reentrant=False)
            else:
                x = block(x, context)
        return self._part(self.names.norm)(x.index_select(0, batch.rows))

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return token_losses(hidden, self.head, targets, self.paths)

    def logits(self, hidden: Tensor) -> Tensor:
        """For generating and for study. Training never calls this."""
        return hidden @ self.head.to(hidden.dtype).T

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """Be the base model for a while, without gradients: the reference that DPO or a KL penalty needs."""
        adapters = [module for module in self.modules() if isinstance(module, LoRA)]
        if sum(p.requires_grad for p in self.parameters()) > 2 * len(adapters):
            raise RuntimeError("weights besides the adapters are trained, so the base model is no longer here")
        before = [adapter.enabled for adapter in adapters]
        try:
            for adapter in adapters:
                adapter.enabled = False
            with torch.no_grad():
                yield
        finally:
            for adapter, enabled in zip(adapters, before, strict=True):
                adapter.enabled = enabled
