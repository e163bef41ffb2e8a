"""Bin packing: which of a step's examples go to which rank, and which share a micro-batch.

Any choice gives the same update. A good one fills its micro-batches, keeps the ranks equally busy, and puts
examples with a common prefix side by side. An example's branches always stay together.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from minitune.data.trees import Packing, Tree

Trees = dict[int, Tree]  # by the example's place in the step
ALIGN = 16  # tensor cores want a multiple of this many rows
KEYS_PER_ROW = 8  # gathered keys take memory too, so a micro-batch has at most this many for each row of its limit


@dataclass
class _Bin:
    """A micro-batch in the making."""

    members: list[int] = field(default_factory=list)  # indices into the step's examples
    rows: int = 0
    keys: int = 0


def assign_to_bins(trees: Trees, packing: Packing, world_size: int) -> list[list[list[int]]]:
    """For each rank, for each of its micro-batches, the indices of the examples in it."""
    longest_first = sorted(trees, key=lambda i: -trees[i].rows)
    order = sorted(longest_first, key=lambda i: packing.sort_key(trees[i].first))

    # There are two ways to split among ranks. The one whose busiest rank has fewer rows wins.
    splits = [_split_by_length(trees, longest_first, world_size)]
    if world_size > 1:
        splits.append(_split_by_prefix(trees, order, world_size, packing))
    candidates = []
    for rank_of in splits:
        members_by_rank = [[i for i in order if rank_of[i] == rank] for rank in range(world_size)]
        candidates.append([_fill_bins(trees, members, packing) for members in members_by_rank])
    bins_by_rank = min(candidates, key=_rows_of_busiest_rank)

    # Ranks take each pass together, so one that needs fewer micro-batches than another gets empty ones.
    n_passes = max(len(bins) for bins in bins_by_rank)
    for bins in bins_by_rank:
        bins += [_Bin() for _ in range(n_passes - len(bins))]
    return [[one.members for one in bins] for bins in bins_by_rank]


def _split_by_length(trees: Trees, longest_first: list[int], world_size: int) -> dict[int, int]:
    """Each example's rank: the one with the fewest rows so far."""
    rank_of = {}
    loads = [0] * world_size
    for i in longest_first:
        rank = loads.index(min(loads))
        rank_of[i] = rank
        loads[rank] += trees[i].rows
    return rank_of


def _split_by_prefix(trees: Trees, order: list[int], world_size: int, packing: Packing) -> dict[int, int]:
    """Each example's rank, if `order` is cut into runs of equal work. It is less even, but keeps sharers together."""
    own_rows = np.array([trees[i].rows for i in order])
    for place, (before, i) in enumerate(pairwise(order), start=1):
        own_rows[place] -= packing.shared_prefix(trees[i].first, trees[before].last)
    midpoints = own_rows.cumsum() - own_rows / 2
    ranks = midpoints * world_size // (own_rows.sum() + 1)
    return dict(zip(order, ranks.tolist(), strict=True))


def _fill_bins(trees: Trees, members: list[int], packing: Packing) -> list[_Bin]:
    """Each goes into the bin with room where it adds the fewest rows. One that is too long for any goes alone."""
    capacity = packing.micro_tokens - packing.micro_tokens % ALIGN  # so that padding does not push it past the limit
    bins: list[_Bin] = []
    for i in members:
        tree = trees[i]
        choices = []
        for one in bins:
            new_rows = tree.rows - packing.shared_prefix(tree.first, trees[one.members[-1]].last)
            if one.rows + new_rows <= capacity and one.keys + tree.keys <= KEYS_PER_ROW * capacity:
                choices.append((new_rows, one))
        if not choices:
            bins.append(_Bin())
            choices.append((tree.rows, bins[-1]))

        new_rows, best = min(choices, key=lambda choice: choice[0])
        best.members.append(i)
        best.rows += new_rows
        best.keys += tree.keys
    return bins


def _rows_of_busiest_rank(bins_by_rank: list[list[_Bin]]) -> int:
    return max(sum(one.rows for one in bins) for bins in bins_by_rank)
