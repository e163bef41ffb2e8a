"""An example as packing sees it: which of its tokens need a row, and which of those its branches have in common.

P P P P a a        in dictionary order, each branch has as much in common with the one before it as with any.
. . . . b b b      So a branch borrows from that one alone, and the rows are the tree's distinct tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from minitune.batch import Batch
from minitune.columns import Columns
from minitune.data.example import Example

Tokens = NDArray[np.int32]
LEAST_SHARED = 16  # tokens. Sharing only a BOS or a header would not pay for gathering the keys.


@dataclass(frozen=True)
class Packing:
    """How examples are packed. A run turns both shortcuts on, unless the model has a loss that counts every token.

    None of it changes the loss or the gradients, except that dropout draws other masks.
    """

    micro_tokens: int = 2**31  # the most rows in a micro-batch
    share: bool = False  # compute a shared prefix once
    skip: bool = False  # leave out the rows that no loss reads
    long_after: int | None = None  # see `Spec.long_after`. Neither shortcut may make a longer example a shorter one.

    def input_tokens(self, branch: Example) -> Tokens:
        """Those that enter the model. The last supervised token is only a target, and no loss reads what follows it."""
        if not self.skip:
            return branch.tokens
        last_supervised = np.flatnonzero(branch.supervised)[-1]
        if self.long_after and len(branch) > self.long_after:
            return branch.tokens[: max(last_supervised, self.long_after + 1)]
        return branch.tokens[:last_supervised]

    def shared_prefix(self, tokens: Tokens, other: Tokens) -> int:
        """How many first tokens the two have in common, or 0 if they are too few to be worth sharing."""
        if not self.share:
            return 0
        count = common_length(self._comparable(tokens), self._comparable(other))
        return count if count >= LEAST_SHARED else 0

    def sort_key(self, tokens: Tokens) -> bytes:
        """For dictionary order. With no sharing, any order is as good as another."""
        return self._comparable(tokens).tobytes() if self.share else b""

    def _comparable(self, tokens: Tokens) -> Tokens:
        """A long sequence's ids are made negative, so it shares only with long ones."""
        return -1 - tokens if self.long_after and len(tokens) > self.long_after else tokens


class Tree:
    """The branches of one example that have something to learn, and what they take in a micro-batch of their own."""

    def __init__(self, example: Example, packing: Packing) -> None:
        self.branches = learned_branches(example)
        inputs = {branch: packing.input_tokens(branch) for branch in self.branches}
        self.in_sharing_order = sorted(self.branches, key=lambda branch: packing.sort_key(inputs[branch]))

        sequences = [inputs[branch] for branch in self.in_sharing_order]
        self.first = sequences[0]  # the one that may borrow from another example,
        self.last = sequences[-1]  # and the one that another may borrow from
        self.keys = sum(map(len, sequences))
        self.rows = self.keys - sum(packing.shared_prefix(a, b) for a, b in pairwise(sequences))


def common_length(tokens: Tokens, other: Tokens) -> int:
    """How many first tokens the two have in common."""
    same = tokens[: len(other)] == other[: len(tokens)]
    return len(same) if same.all() else int(same.argmin())


def learned_branches(example: Example) -> list[Example]:
    return [branch for branch in example.branches if branch.n_supervised]


def with_columns(batches: list[Batch], bins: list[list[int]], examples: Sequence[Example]) -> list[Batch]:
    """`bins` say which of the step's `examples` each batch has."""
    if not examples or not examples[0].columns:
        return batches
    names = list(examples[0].columns)
    by_example = _as_columns(examples, [name for name in names if not isinstance(examples[0].columns[name], list)])

    filled = []
    for batch, members in zip(batches, bins, strict=True):
        by_branch = _as_columns([branch for i in members for branch in learned_branches(examples[i])], names)
        filled.append(replace(batch, columns=by_example, branches=replace(batch.branches, columns=by_branch)))
    return filled


def _as_columns(examples: Sequence[Example], names: list[str]) -> Columns:
    columns = Columns()
    for name in names:
        columns[name] = torch.tensor([example.columns[name] for example in examples], dtype=torch.float32)
    return columns
