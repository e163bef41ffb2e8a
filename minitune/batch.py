"""Where data and models meet. Tokens are flat: there is no batch dimension, and no mask.

Two examples, `a b c` and `d e`, of which `c` and `e` are supervised:

    tokens     a b c d e _ _ _      padding only at the tail
    positions  0 1 2 0 1 0 1 2      they restart with each example
    offsets    0     3   5     8    the padding is a segment of its own
    rows         1   3              the hidden states that predict something
    targets      c   e
    owners       0   1

If the second example were `a b e`, it could share `a b`. Its segment would have one query, and gather three keys:

    tokens     a b c e
    key_index  0 1 2 | 0 1 3
    rows       1 1                  one hidden state predicts both c and e
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from minitune.hardware import to_device


@dataclass(frozen=True)
class Segments:
    """Who attends to whom: segment i's queries see segment i's keys, causally.

    A segment may have fewer queries than keys; the queries are then its last positions. With `key_index`,
    keys and values are gathered first, so several segments can read the same rows. With `query_index`, only those
    rows ask.
    """

    query_lengths: tuple[int, ...]  # on the host, so that nothing has to wait for the device
    key_lengths: tuple[int, ...]
    query_offsets: Tensor  # [segments + 1] int32: the same lengths, added up, for flash attention
    key_offsets: Tensor
    key_index: Tensor | None = None  # [sum(key_lengths)]
    query_index: Tensor | None = None  # [sum(query_lengths)], rising

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int] | None = None, *indices: Tensor | None) -> Self:
        keys = queries if keys is None else keys
        query_offsets, key_offsets = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32) for lengths in (queries, keys)
        )
        return cls(tuple(queries), tuple(keys), query_offsets, key_offsets, *indices)

    def to(self, device: torch.device) -> Self:
        return replace(self, **_moved(self, device))


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Segments
    last_segments: Segments  # the last layer's. Its other rows are still keys, but no loss reads what it makes of them.
    rows: Tensor  # [supervised] indices into tokens; they may repeat
    targets: Tensor  # [supervised] the token that each of those rows should predict
    owners: Tensor  # [supervised] the example that each belongs to, as an index into the step's examples
    n_examples: int

    def to(self, device: torch.device) -> Self:
        segments, last_segments = self.segments.to(device), self.last_segments.to(device)
        return replace(self, segments=segments, last_segments=last_segments, **_moved(self, device))


def _moved(holder: Segments | Batch, device: torch.device) -> dict[str, Any]:
    return {name: to_device(value, device) for name, value in vars(holder).items() if isinstance(value, Tensor)}
