"""What generating remembers between tokens. Each layer has one tensor of keys and one of values, which never move.

    rows      | slot 0 ....... | slot 1 ....... | ... | prefix | prefix | spare |
    states    | slot 0 | slot 1 | ... | prefix | prefix | zeros | spare |

A running sequence has a slot, for the part of its prompt that it shares with no other, and for its answer. A recurrent
layer has no rows: it keeps a state for each slot, and for the end of each prefix. Whatever a layer hands over is stored
as it is, so heads of any width are served, and a layer that borrows another's keys stores nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from minitune.device import to_device
from minitune.sampling.prefixes import Prefix, Tokens, path_to

Key = tuple[nn.Module, str]  # a layer, and what it stores


class KVCache:
    """The tensors, and where each slot and each prefix lies in them."""

    def __init__(
        self, n_slots: int, slot_rows: int, prefixes: Sequence[Prefix], device: torch.device, is_long: bool = False
    ) -> None:
        """`is_long`: all its sequences are past the spec's `long_after`."""
        self.n_slots = n_slots
        self.slot_rows = slot_rows
        self.device = device
        self.is_long = is_long

        *starts, self.spare_row = accumulate((len(p.tokens) - p.start for p in prefixes), initial=n_slots * slot_rows)
        self.first_row = dict(zip(prefixes, starts, strict=True))
        self.state_after: dict[Prefix | None, int] = {p: n_slots + i for i, p in enumerate([*prefixes, None])}
        self.spare_state = n_slots + len(prefixes) + 1  # nothing reads the spare ones: see `Running.is_idle`
        self.n_rows = self.spare_row + 1
        self.n_states = self.spare_state + 1

        # A layer's tensors are allocated when it first runs, since only it knows their shapes.
        self.keys_and_values: dict[Key, Tensor] = {}
        self.states: dict[Key, Tensor] = {}

        # The row for each position of the sequence in each slot, on the host and on the device.
        longest = slot_rows + max((len(prefix.tokens) for prefix in prefixes), default=0)
        self.host_table = np.zeros((n_slots, longest), dtype=np.int32)
        self.table = torch.zeros(n_slots, longest, dtype=torch.int32, device=device)

    def rows_of(self, prefix: Prefix | None) -> Tokens:
        """The row for each of its tokens."""
        runs = [self.first_row[node] + np.arange(len(node.tokens) - node.start) for node in path_to(prefix)]
        return np.concatenate([np.zeros(0, dtype=np.int64), *runs])

    def assign(self, slot: int, prefix: Prefix | None) -> Tokens:
        """Gives a slot to a new sequence, and returns the row for each position that it may come to have."""
        rows = np.concatenate([self.rows_of(prefix), slot * self.slot_rows + np.arange(self.slot_rows)])
        self.host_table[slot, : len(rows)] = rows
        self.table[slot] = to_device(torch.from_numpy(self.host_table[slot]), self.device)
        return rows

    @property
    def bytes_per_row(self) -> int:
        return sum(stored[0].nbytes for stored in self.keys_and_values.values())

    @property
    def bytes_per_state(self) -> int:
        return sum(stored[0].nbytes for stored in self.states.values())


@dataclass(frozen=True)
class CacheView:
    """The cache as the layers see it in one pass: `context.kv_cache`."""

    cache: KVCache
    rows: Tensor  # [tokens] where each token's key and value go
    states_from: Tensor  # [segments] the state that each starts from,
    states_to: Tensor  # and where it leaves its own
    is_decoding: bool

    @property
    def is_long(self) -> bool:
        return self.cache.is_long

    def update(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the new tokens' keys and values, and returns the layer's whole cache. The segments index that."""
        return self._store((layer, "keys"), k), self._store((layer, "values"), v)

    def read_state(self, layer: nn.Module, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """[segments, *shape]. It is zero before a sequence's first token."""
        cache = self.cache
        if (layer, name) not in cache.states:
            cache.states[layer, name] = torch.zeros(cache.n_states, *shape, dtype=dtype, device=cache.device)
        return cache.states[layer, name].index_select(0, self.states_from)

    def write_state(self, layer: nn.Module, name: str, state: Tensor) -> None:
        self.cache.states[layer, name].index_copy_(0, self.states_to, state)

    def _store(self, key: Key, new: Tensor) -> Tensor:
        stored = self.cache.keys_and_values
        if key not in stored:  # zeros, since a row that is masked out is still multiplied
            stored[key] = new.new_zeros(self.cache.n_rows, *new.shape[1:])
        return stored[key].index_copy_(0, self.rows, new)
