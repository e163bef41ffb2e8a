"""The segments of a decoding step: one query for each sequence, whose keys are in the KV cache.

As ordinary `Segments` they gather those keys, which copies the cache for every token. That is the plain code. They also
say where the keys lie, so that a fast path can read them in place. minitune/sampling/kv_cache.py lays them out.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from minitune.batch import Segments


class KeyBlock(NamedTuple):
    """Neighbouring rows of the cache: a shared prefix that all `queries` read, or a slot for each of them."""

    queries: slice | Tensor
    first_row: int
    slot_rows: int  # from one slot to the next, or 0 for a prefix
    distances: Tensor  # [queries, keys] from each key's position up to the query's. Below 0, there is no key yet.

    @property
    def is_shared(self) -> bool:
        return self.slot_rows == 0


@dataclass(frozen=True, kw_only=True)
class CachedSegments(Segments):
    """Where each query's keys are, in two forms: a table for the kernel, and blocks for a CPU."""

    table: Tensor  # [slots, longest] the cache's row for each position of the sequence in each slot
    slots: Tensor  # [queries]
    positions: Tensor  # [queries]
    blocks: list[KeyBlock]  # the slots come first, and in the queries' order
    masks: dict[object, Tensor | None] = field(default_factory=dict)  # the first layer makes them for the others
