"""What prompts have in common, as a tree. Each node is computed and stored once.

system + "Why?"  x 8          system --+-- "Why?"      a prompt that is sampled eight times is a node too
system + "How?"  x 1                   +-- .           and what only one sequence has goes in its own slot
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from minitune.batch import common_length

Tokens = NDArray[np.int64]
LEAST_SAVED = 16  # rows. A node has a cost in every step, so a word or two in common is not worth one.


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first tokens of several sequences. It stores those that its parent does not."""

    tokens: Tokens
    parent: "Prefix | None"

    @property
    def start(self) -> int:
        return length_of(self.parent)


def length_of(prefix: Prefix | None) -> int:
    return len(prefix.tokens) if prefix else 0


def path_to(prefix: Prefix | None) -> list[Prefix]:
    """From the root down."""
    path = []
    while prefix is not None:
        path.append(prefix)
        prefix = prefix.parent
    return path[::-1]


def longest_shared(sequences: Sequence[Tokens]) -> list[Prefix | None]:
    """Each sequence's last node. They must be sorted, so that those which begin alike are neighbours."""
    with_next = np.array([common_length(a, b) for a, b in pairwise(sequences)], dtype=np.int64)
    found: list[Prefix | None] = [None] * len(sequences)
    groups: list[tuple[int, int, Prefix | None]] = [(0, len(sequences), None)]  # from, up to, and their node so far
    while groups:
        first, end, prefix = groups.pop()
        if end - first == 1:
            found[first] = prefix
            continue
        lengths = with_next[first : end - 1]
        common = int(lengths.min())
        longer = Prefix(sequences[first][:common], prefix)
        if (common - longer.start) * len(lengths) >= LEAST_SAVED:
            prefix = longer
        bounds = [first, *(first + 1 + np.flatnonzero(lengths == common)).tolist(), end]  # where they part
        groups += [(start, stop, prefix) for start, stop in pairwise(bounds)]
    return found
