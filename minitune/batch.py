"""Where data and models meet. Tokens are flat: there is no batch dimension, and no mask.

Two examples, `a b c` and `d e`, of which `c` and `e` are supervised:

    tokens     a b c d e _ _ _      padding only at the tail
    positions  0 1 2 0 1 0 1 2      they restart with each example
    offsets    0     3   5     8    the padding is a segment of its own
    rows         1   3              the hidden states that predict something
    targets      c   e
    owners       0   1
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
    keys and values are gathered first, so several segments can read the same rows.
    """

    query_lengths: tuple[int, ...]  # on the host, so that nothing has to wait for the device
    key_lengths: tuple[int, ...]
    query_offsets: Tensor  # [segments + 1] int32: the same lengths, added up, for flash attention
    key_offsets: Tensor
    key_index: Tensor | None = None  # [sum(key_lengths)]

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int] | None = None, index: Tensor | None = None) -> Self:
        keys = queries if keys is None else keys
        query_offsets, key_offsets = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32) for lengths in (queries, keys)
        )
        return cls(tuple(queries), tuple(keys), query_offsets, key_offsets, index)

    def to(self, device: torch.device) -> Self:
        return replace(self, **_moved(self, device))


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Segments
    rows: Tensor  # [supervised] indices into tokens; they may repeat
    targets: Tensor  # [supervised] the token that each of those rows should predict
    owners: Tensor  # [supervised] the example that each belongs to, as an index into the step's examples
    n_examples: int  # the segments that are not padding

    def to(self, device: torch.device) -> Self:
        return replace(self, segments=self.segments.to(device), **_moved(self, device))


def _moved(holder: Segments | Batch, device: torch.device) -> dict[str, Any]:
    return {name: to_device(value, device) for name, value in vars(holder).items() if isinstance(value, Tensor)}
