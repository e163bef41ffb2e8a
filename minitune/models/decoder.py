"""What every family shares: an embedding, a stack of blocks, a norm and a head.

    tokens [T] -> embed -> [T, hidden] -> hidden_states -> [supervised, hidden] -> token_losses -> [supervised]

These are separate calls so that an objective can step in between them. Parameters have the names that
they have in Hugging Face checkpoints, so nothing is ever converted.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitune.batch import Batch, Segments
from minitune.hardware import to_device
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.token_rows import TokenRows
from minitune.models.spec import Spec
from minitune.ops.backend import Backend
from minitune.ops.loss import head_logits, token_losses
from minitune.ops.offload import HostStack, in_chunks
from minitune.sampling.kv_cache import KVCache


@dataclass(frozen=True)
class Context:
    """What a block knows of the micro-batch, besides its hidden states."""

    batch: Batch
    segments: Segments
    angles: tuple[Tensor, ...]  # RoPE's cos and sin, if the model has it
    group_sizes: dict[nn.Module, list[int]]  # what each expert layer read from the device, for recomputation
    chunked: bool
    cache: KVCache | None

    def update_kv_cache(self, layer: nn.Module, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        return self.cache.extend(layer, k, v) if self.cache else (k, v)

    def query_rows(self, x: Tensor) -> Tensor:
        """The rows that go on past attention: all of them, but for the last layer."""
        return x if self.segments.query_index is None else x.index_select(0, self.segments.query_index)

    def rowwise(self, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return in_chunks(mlp, x) if self.chunked else mlp(x)


class Decoder(nn.Module):
    def __init__(
        self, spec: Spec, blocks: Iterable[nn.Module], norm: nn.Module, dtype: torch.dtype, backend: Backend
    ) -> None:
        super().__init__()
        names = spec.names
        self.spec, self.names, self.dtype, self.backend = spec, names, dtype, backend
        self.recomputed = 0  # this many blocks, from the first, keep only their input and run again in backward
        self.offloaded = False  # those inputs wait on the host, and the MLP runs in chunks
        self.embedding_on_host = False
        self._balance_losses: list[Tensor] | None = None
        vocab = spec.vocab + spec.extra_tokens
        embedding = nn.Embedding(vocab, spec.hidden, _weight=torch.empty(vocab, spec.hidden))
        parts = {names.embedding: embedding, names.blocks: nn.ModuleList(blocks), names.norm: norm}
        self.add_module(names.trunk, nn.ModuleDict(parts))
        # A tied model has no head of its own, so there is no second name to keep pointing at one tensor.
        self.lm_head = None if spec.tied else nn.Linear(spec.hidden, vocab, bias=False)
        self.embedding_rows: TokenRows | None = None
        self.head_rows: TokenRows | None = None  # a tied model has only the embedding's

    def _part(self, name: str) -> nn.Module:
        return self.get_submodule(f"{self.names.trunk}.{name}")

    @property
    def embedding(self) -> nn.Embedding:
        return cast(nn.Embedding, self._part(self.names.embedding))

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self._part(self.names.blocks).children())

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embedding).weight

    @property
    def has_shortcuts(self) -> bool:
        """Whether rows may be shared or skipped. A balance loss counts every one."""
        return not (self.backend.plain or self.spec.balance_alpha)

    def linears(self) -> dict[str, Linear]:
        """The blocks' linear layers: what NF4 and LoRA apply to."""
        return {name: module for name, module in self.named_modules() if isinstance(module, Linear)}

    def token_matrices(self) -> dict[str, tuple[Tensor, TokenRows | None]]:
        """The embedding and an untied head, by their modules' names, each with its separately trained rows."""
        embedding = {self.names.embedding_module: (self.embedding.weight, self.embedding_rows)}
        return embedding if self.spec.tied else embedding | {"lm_head": (self.head, self.head_rows)}

    def embed(self, tokens: Tensor) -> Tensor:
        x = to_device(self.embedding(tokens.cpu()), tokens.device) if self.embedding_on_host else self.embedding(tokens)
        x = x.to(self.dtype)
        return self.embedding_rows(x, tokens) if self.embedding_rows and self.embedding_rows.enabled else x

    def hidden_states(self, x: Tensor, batch: Batch, cache: KVCache | None = None) -> Tensor:
        """Run the blocks on embeddings `x`, and return the final states of `batch.rows`."""
        angles = self.spec.rotary.tables(batch.positions) if self.spec.rotary else ()
        context = Context(batch, batch.segments, angles, {}, self.offloaded, cache)
        blocks, stack = self.blocks, HostStack(x.device)
        for i, block in enumerate(blocks):
            if block is blocks[-1]:
                context = replace(context, segments=batch.last_segments)
            has_backward = torch.is_grad_enabled() and any(t.requires_grad for t in chain([x], block.parameters()))
            if i < self.recomputed and has_backward:  # it runs again with the same dropout
                with stack.parking(x) if self.offloaded else nullcontext():
                    x, balance_loss = checkpoint(block, x, context, use_reentrant=False)
            else:
                x, balance_loss = block(x, context)
            if balance_loss is not None and self._balance_losses is not None:
                self._balance_losses.append(balance_loss)
        kept = batch.last_segments.query_index
        rows = batch.rows if kept is None else torch.searchsorted(kept, batch.rows)
        return self._part(self.names.norm)(x.index_select(0, rows))

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        ids, rows = self._trained_head_rows()
        return token_losses(hidden, self.head, targets, self.backend, ids=ids, rows=rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """For generating and for study. Training never calls this."""
        return head_logits(hidden, self.head, *self._trained_head_rows())

    def next_logits(self, batch: Batch, cache: KVCache) -> Tensor:
        return self.logits(self.hidden_states(self.embed(batch.tokens), batch, cache))

    def _trained_head_rows(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        trained = self.embedding_rows if self.spec.tied else self.head_rows
        return (trained.ids, trained.rows) if trained and trained.enabled else (None, None)

    @contextmanager
    def collect_balance_losses(self) -> Iterator[list[Tensor]]:
        """A list that gets each expert layer's balance loss, so that no objective has to know about them."""
        outer, self._balance_losses = self._balance_losses, []
        try:
            yield self._balance_losses
        finally:
            self._balance_losses = outer

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """Be the base model for a while, without gradients: the reference that DPO or a KL penalty needs."""
        adapters = {module: module.enabled for module in self.modules() if isinstance(module, LoRA | TokenRows)}
        theirs = {parameter for adapter in adapters for parameter in adapter.parameters()}
        if any(p.requires_grad and p not in theirs for p in self.parameters()):
            raise RuntimeError("weights besides the adapters are trained, so the base model is no longer here")
        try:
            for adapter in adapters:
                adapter.enabled = False
            with torch.no_grad(), self.collect_balance_losses():  # the base's are thrown away
                yield
        finally:
            for adapter, enabled in adapters.items():
                adapter.enabled = enabled
