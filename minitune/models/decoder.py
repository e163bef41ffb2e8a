"""What every family shares: an embedding, a stack of blocks, a norm and a head.

    tokens [T] -> embed -> [T, hidden] -> hidden_states -> [supervised, hidden] -> token_losses -> [supervised]

These are separate calls so that an objective can step in between them. Parameters have the names that
they have in Hugging Face checkpoints, so nothing is ever converted.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minitune.batch import Batch
from minitune.device import to_device
from minitune.layers.head import Head, TokenRows, adapter_on, chunked_losses
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.merged import MergedWeights
from minitune.models.context import BlockOutput, Cache, Context
from minitune.models.reference_model import CanBeReference
from minitune.models.spec import Spec
from minitune.models.vision import TOWER, read_vision
from minitune.models.vision.placing import Images, PlacedImages
from minitune.ops.backend import Backend
from minitune.ops.edits import is_stock, reference
from minitune.ops.loss import CHUNK_TOKENS, fused_token_losses, reference_token_losses, soft_cap
from minitune.ops.offload import HostStack


class Decoder(CanBeReference):
    """A causal language model of any family.

    It is built on the meta device, where a tensor has a shape and no memory, and its weights are loaded later.
    Its base class has `as_started` and `adapters_off`, which make it the reference model for DPO or a KL penalty.
    """

    def __init__(self, spec: Spec, dtype: torch.dtype, backend: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.names = spec.names
        self.dtype = dtype  # of the activations
        self.backend = backend

        vocab = spec.vocab + spec.extra_tokens
        with torch.device("meta"):
            embedding = nn.Embedding(vocab, spec.hidden, _weight=torch.empty(vocab, spec.hidden))
            trunk = nn.ModuleDict()
            trunk[self.names.embedding] = embedding
            trunk[self.names.blocks] = nn.ModuleList(spec.make_block(i, backend) for i in range(spec.layers))
            trunk[self.names.norm] = spec.make_final_norm(backend)
            trunk.update(spec.make_other_modules(backend))
            if spec.has_tower:
                trunk.update(read_vision(spec.wrapper, spec.hidden).make_modules(backend))
            self.add_module(self.names.trunk, trunk)
            self.lm_head = Head(embedding, spec.tied)
        self.embedding_rows: TokenRows | None = None  # trained embeddings for new tokens, if there are any
        self.head_rows: TokenRows | None = None  # a tied model has only the embedding's
        self.rslora = False  # the adapters' scale is alpha / sqrt(rank)

        # Ways to save memory, which the planner turns on as far as they are needed.
        self.recomputed = 0  # gradient checkpointing: so many blocks keep only their input, and rerun in backward
        self.offloaded = False  # those inputs wait on the host, and the MLP runs in chunks
        self.embedding_on_host = False

        self.images: Images | None = None  # if it sees
        self.merged: MergedWeights | None = None  # while generating
        self._balance_losses: list[Tensor] | None = None

    # The forward pass.

    def embed(self, tokens: Tensor) -> Tensor:
        if self.embedding_on_host:
            x = to_device(self.embedding(tokens.cpu()), tokens.device).to(self.dtype)
        else:
            x = self.embedding(tokens).to(self.dtype)
        if self.embedding_rows and self.embedding_rows.enabled:
            x = self.embedding_rows(x, tokens)
        lora = adapter_on(self.embedding)
        if lora is not None:
            x = lora.adapt(x, tokens, self.embedding.weight)
        return self.spec.scale_embeddings(x)

    def hidden_states(self, x: Tensor, batch: Batch, kv_cache: Cache | None = None) -> Tensor:
        """Runs the blocks on embeddings `x`, and returns the final states at `batch.logits_indices`."""
        if batch.part:  # context parallelism
            gathered: Tensor = batch.part.gather(self.hidden_states(batch.part.group.own(x), batch.part.batch))
            return gathered
        angles = self.spec.rotary.tables(batch.positions) if self.spec.rotary else ()  # RoPE's cos and sin
        context = Context(batch, batch.segments, angles, chunk_mlp=self.offloaded, kv_cache=kv_cache)
        if batch.image_ids is not None or self.spec.has_tower:
            x, context = self._with_images(x, context)
        context = self.spec.prepare(context, x, self.trunk)
        host_stack = HostStack(x.device) if self.offloaded else None
        blocks = self.blocks
        for i, block in enumerate(blocks):
            if i == len(blocks) - 1:  # it need only give the tokens that a loss reads
                context = context.for_last_block(block)
            if i < self.recomputed and _has_backward(block, x):
                # Only x is kept. If it is offloaded, it waits in the host's RAM until this block's backward.
                with host_stack.parking(x) if host_stack else nullcontext():
                    output = checkpoint(block, x, context, use_reentrant=False)  # it reruns with the same dropout
            else:
                output = block(x, context)
            x, context = self._unpack(output, context)
            if context.images:
                x = context.images.add_deepstack(i, x, context.segments)

        # If the last block gave fewer tokens, those that are wanted are looked up among them.
        queries = context.segments.query_index
        wanted = batch.logits_indices if queries is None else torch.searchsorted(queries, batch.logits_indices)
        return self.final_norm(x.index_select(0, wanted))

    def token_losses(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """The cross-entropy of each hidden state against its target: [supervised], in fp32."""
        if not self.can_fuse_head:
            return reference_token_losses(self.logits(hidden).float() / temperature, targets)
        if adapter_on(self.lm_head):
            return chunked_losses(lambda chunk: self.logits(chunk) / temperature, hidden, targets)

        # The usual way. Most models have no cap on their logits, and most runs no new tokens.
        cap = self.spec.logit_cap
        if temperature != 1:  # the head is linear, so this divides the logits
            hidden = hidden / temperature
            cap = cap and cap / temperature
        new = self.new_head_rows
        new_ids, new_weights = (new.ids, new.rows) if new else (None, None)
        return fused_token_losses(hidden, self.head, targets, self.backend, CHUNK_TOKENS, new_ids, new_weights, cap)

    @reference("cross_entropy", checksum="bbe9aea1")
    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary]. For generating, and for the reference loss."""
        logits = self.merged.logits(hidden, self.head) if self.merged and self.can_fuse_head else self.lm_head(hidden)
        if self.new_head_rows:
            logits = self.new_head_rows.put_into(logits, hidden)
        lora = adapter_on(self.lm_head)
        if lora is not None:
            logits = lora.adapt(logits, hidden, self.head)
        return soft_cap(logits, self.spec.logit_cap)

    def next_logits(self, batch: Batch, kv_cache: Cache) -> Tensor:
        hidden = self.hidden_states(self.embed(batch.tokens), batch, kv_cache)
        return self.logits(hidden)

    # A first reading can skim the rest. Next come the parts, whatever this family calls them.

    @property
    def trunk(self) -> nn.Module:
        return self.get_submodule(self.names.trunk)

    @property
    def embedding(self) -> nn.Embedding:
        return cast(nn.Embedding, self.get_submodule(self.names.embedding_module))

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.trunk.get_submodule(self.names.blocks).children())

    @property
    def final_norm(self) -> nn.Module:
        return self.trunk.get_submodule(self.names.norm)

    @property
    def head(self) -> Tensor:
        return self.lm_head.matrix

    def linears(self) -> dict[str, Linear]:
        """The blocks' linear layers: what NF4 and LoRA apply to."""
        return {name: module for name, module in self.named_modules() if isinstance(module, Linear)}

    def loras(self) -> dict[str, LoRA]:
        """Every adapter, by the name of the module that it is on."""
        return {name.removesuffix(".lora"): lora for name, lora in self.named_modules() if isinstance(lora, LoRA)}

    def token_matrices(self) -> dict[str, tuple[Tensor, TokenRows | None]]:
        """The embedding and an untied head, by their modules' names, each with its separately trained rows."""
        matrices = {self.names.embedding_module: (self.embedding.weight, self.embedding_rows)}
        if not self.spec.tied:
            matrices["lm_head"] = (self.head, self.head_rows)
        return matrices

    @property
    def new_head_rows(self) -> TokenRows | None:
        new = self.embedding_rows if self.spec.tied else self.head_rows
        return new if new and new.enabled else None

    @property
    def can_fuse_head(self) -> bool:
        return is_stock([self.lm_head], Head, "cross_entropy") and not self.backend.plain

    @property
    def has_shortcuts(self) -> bool:
        """Whether tokens may be shared or skipped. A balance loss counts every one."""
        return not (self.backend.plain or self.spec.balance_alpha)

    # Images. See vision/placing.py.

    def _with_images(self, x: Tensor, context: Context) -> tuple[Tensor, Context]:
        if context.batch.image_ids is None:
            # Every rank must have a gradient for every trained weight, or it would fall out of step with the others.
            unused = [p for name, p in self.named_parameters() if p.requires_grad and TOWER.match(name)]
            return x + 0 * sum(p.flatten()[0].to(x.dtype) for p in unused if torch.is_grad_enabled()), context
        assert self.images is not None and self.spec.rotary is not None
        placed = PlacedImages.of(context.batch, self.images, self.trunk, x)
        return placed.put_into(x), replace(context, images=placed, angles=placed.angles(self.spec.rotary))

    # Some blocks return more than their hidden states. See `BlockOutput`.

    @contextmanager
    def collect_balance_losses(self) -> Iterator[list[Tensor]]:
        """A list that gets each block's balance loss, so that no objective has to know about them."""
        outer = self._balance_losses
        self._balance_losses = []
        try:
            yield self._balance_losses
        finally:
            self._balance_losses = outer

    def _unpack(self, output: Tensor | BlockOutput, context: Context) -> tuple[Tensor, Context]:
        """The hidden states, and the next block's context. It is a new one, since a recomputed block keeps its own."""
        if isinstance(output, Tensor):
            return output, context
        x, balance_loss, shared = BlockOutput(*output)
        if balance_loss is not None and self._balance_losses is not None:
            self._balance_losses.append(balance_loss)
        return x, replace(context, shared={**context.shared, **shared})


def _has_backward(block: nn.Module, x: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    return x.requires_grad or any(parameter.requires_grad for parameter in block.parameters())
