"""What a block knows of the micro-batch, besides its hidden states, and what it may give back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from minitune.batch import Batch, Segments
from minitune.models.cache import Cache
from minitune.ops.offload import in_chunks


@dataclass(frozen=True)
class Context:
    """Made once for each forward pass, and handed to every block. In a simple pass, its methods change nothing."""

    batch: Batch
    segments: Segments  # the batch's, or for the last block its `last_block_segments`
    angles: tuple[Tensor, ...]  # RoPE's cos and sin, if the model has it
    chunk_mlp: bool
    kv_cache: Cache | None  # only while generating
    group_sizes: dict[nn.Module, list[list[int]]] = field(default_factory=dict)  # what layers of experts counted
    shared: Mapping[str, Any] = field(default_factory=dict)  # from `Spec.prepare`, and from earlier blocks

    def query_rows(self, x: Tensor) -> Tensor:
        """The rows of x that attention gives an output for: all of them, except in the last block."""
        index = self.segments.query_index
        return x if index is None else x.index_select(0, index)

    def update_kv_cache(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """While generating, stores the new keys and values, and returns all of the layer's."""
        return (k, v) if self.kv_cache is None else self.kv_cache.update(layer, k, v)

    def chunked(self, mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`mlp(x)`. Where memory is short, it runs on a few thousand rows at a time."""
        return in_chunks(mlp, x) if self.chunk_mlp else mlp(x)


class BlockOutput(NamedTuple):
    """What a block returns if it has more to give than its hidden states."""

    hidden: Tensor
    balance_loss: Tensor | None = None  # of a block of experts: it keeps them equally busy
    shared: Mapping[str, Tensor] = {}  # for later blocks, which find it in `context.shared`
