"""Where data and models meet. Tokens are flat: there is no batch dimension, and no mask.

A *row* is one token's place in the flat batch. A *segment* is the rows of one branch, which attend only to each other.
Take two examples, `a b c` and `d e`, of which `c` and `e` are supervised:

    tokens         a b c d e _ _ _      padding only at the tail
    positions      0 1 2 0 1 0 1 2      they restart with each example
    query_lengths  3     2   3          the padding is a segment of its own
    rows             1   3              the rows whose hidden states predict a supervised token
    targets          c   e              those tokens
    owners           0   1              and their examples

That is all that is needed. Two shortcuts, both exact, leave out work:

Sharing. If the second example were `a b e`, it could use the first one's rows for `a b`, and add only its own:

    tokens         a b c e
    positions      0 1 2 2
    query_lengths  3     1              the second segment has one row,
    key_lengths    3     3              which attends to three:
    key_index      0 1 2 0 1 3          the first segment's keys are rows 0 1 2, and the second's are rows 0 1 3
    rows           1 1                  one hidden state predicts both c and e

Skipping. No loss reads what the model makes of `c` and `e`, so they can be left out of `tokens`. And of the last
block's outputs, a loss reads only those for `b` and `d`. There, `a` is still a key, but is no query:

    tokens         a b d
    query_index      1 2                in `last_block_segments`
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from minitune.columns import NO_BRANCHES, Branches, Columns
from minitune.hardware import to_device


@dataclass(frozen=True)
class Segments:
    """Who attends to whom: segment i's queries see segment i's keys, causally.

    A segment may have fewer queries than keys; the queries are then its last positions. With `key_index`,
    keys and values are gathered first, so several segments can read the same rows. With `query_index`, only those
    rows are queries.
    """

    query_lengths: tuple[int, ...]  # on the host, so that nothing has to wait for the device
    key_lengths: tuple[int, ...]
    query_offsets: Tensor  # [segments + 1] int32: the same lengths, added up, for flash attention
    key_offsets: Tensor
    key_index: Tensor | None = None  # [sum(key_lengths)]
    query_index: Tensor | None = None  # [sum(query_lengths)], rising

    @classmethod
    def of(
        cls,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int] | None = None,
        key_index: Tensor | None = None,
        query_index: Tensor | None = None,
    ) -> Self:
        if key_lengths is None:
            key_lengths = query_lengths
        query_offsets = torch.tensor([0, *accumulate(query_lengths)], dtype=torch.int32)
        key_offsets = torch.tensor([0, *accumulate(key_lengths)], dtype=torch.int32)
        return cls(tuple(query_lengths), tuple(key_lengths), query_offsets, key_offsets, key_index, query_index)

    def to(self, device: torch.device) -> Self:
        return replace(self, **_tensors_on(device, vars(self)))


@dataclass(frozen=True)
class Batch:
    """A micro-batch: some of a step's examples, end to end, for one forward pass."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Segments
    last_block_segments: Segments  # the same, with fewer queries when skipping
    rows: Tensor  # [supervised] indices into tokens; they may repeat
    targets: Tensor  # [supervised] the token that each of those rows should predict
    owners: Tensor  # [supervised] the example that each belongs to, as an index into the step's examples
    n_examples: int  # in this micro-batch
    columns: Columns = field(default_factory=Columns)  # each is [the step's examples], so `owners` indexes it
    branches: Branches = NO_BRANCHES  # for objectives that compare whole answers

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            segments=self.segments.to(device),
            last_block_segments=self.last_block_segments.to(device),
            columns=self.columns.to(device),
            branches=self.branches.to(device),
            **_tensors_on(device, vars(self)),
        )


def _tensors_on(device: torch.device, values: dict[str, Any]) -> dict[str, Any]:
    return {name: to_device(value, device) for name, value in values.items() if isinstance(value, Tensor)}
