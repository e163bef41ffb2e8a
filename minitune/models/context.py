"""What a block knows of the micro-batch, besides its hidden states, and what it may give back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from minitune.batch import Batch, Segments
from minitune.models.forks import is_ours
from minitune.ops.offload import in_chunks


class Cache(Protocol):
    """What a layer may ask of `context.kv_cache`. The KV cache itself is in minitune/sampling/kv_cache.py."""

    @property
    def is_decoding(self) -> bool:
        """Each segment is one new token. Otherwise each is a piece of a prompt, and perhaps not its first."""

    @property
    def is_long(self) -> bool:
        """The pass's texts are longer than the spec's `long_after`."""

    def update(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    # A recurrent layer reads each segment's state before it runs, and writes it after.

    def read_state(self, layer: nn.Module, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def write_state(self, layer: nn.Module, name: str, state: Tensor) -> None: ...


@dataclass(frozen=True)
class Context:
    """Made once for each forward pass, and handed to every block."""

    batch: Batch
    segments: Segments  # the batch's, or for the last block its `last_block_segments`
    angles: tuple[Tensor, ...]  # RoPE's cos and sin, if the model has it
    chunk_mlp: bool
    kv_cache: Cache | None  # only while generating
    group_sizes: dict[nn.Module, list[list[int]]] = field(default_factory=dict)  # what layers of experts counted
    images: Any = None  # if the batch has any: see vision/placing.py
    shared: Mapping[str, Any] = field(default_factory=dict)  # from `Spec.prepare`, and from earlier blocks

    def query_rows(self, x: Tensor) -> Tensor:
        """x at the tokens that attention gives an output for: all of them, except in the last block."""
        return self.segments.select_queries(x)

    def for_last_block(self, block: nn.Module) -> Self:
        """With only the queries that a loss reads. A fork's own block may not expect that, so it keeps them all."""
        return replace(self, segments=self.batch.last_block_segments) if is_ours(block.forward) else self

    def update_kv_cache(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """While generating, stores the new keys and values, and returns all of the layer's."""
        return (k, v) if self.kv_cache is None else self.kv_cache.update(layer, k, v)

    def chunked(self, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`mlp(x)`. Where memory is short, it runs on a few thousand tokens at a time."""
        return in_chunks(mlp, x) if self.chunk_mlp else mlp(x)


class BlockOutput(NamedTuple):
    """What a block returns if it has more to give than its hidden states."""

    hidden: Tensor
    balance_loss: Tensor | None = None  # of a block of experts: it keeps them equally busy
    shared: Mapping[str, Tensor] = {}  # for later blocks, which find it in `context.shared`
