"""Bin packing: which of a step's examples go to which rank, and which share a micro-batch.

Any choice gives the same update. A good one fills its micro-batches, keeps the ranks equally busy, and puts
examples with a common prefix side by side.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
ALIGN = 16  # tensor cores want a multiple of this many rows
LEAST_SHARED = 16  # tokens. Sharing only a BOS or a header would not pay for gathering the keys.
KEYS_PER_ROW = 8  # gathered keys take memory too, so a micro-batch has at most this many for each row of its limit


@dataclass
class _Bin:
    """A micro-batch in the making."""

    members: list[int] = field(default_factory=list)  # indices into the step's examples
    rows: int = 0
    keys: int = 0


def assign_to_bins(sequences: list[Tokens], micro_tokens: int, share: bool, world_size: int) -> list[list[list[int]]]:
    """For each rank, for each of its micro-batches, the indices of the sequences in it."""
    longest_first = sorted(range(len(sequences)), key=lambda i: -len(sequences[i]))
    # In dictionary order, each sequence has as much in common with the one before it as with any before it.
    order = sorted(longest_first, key=lambda i: sequences[i].tobytes()) if share else longest_first

    # There are two ways to split among ranks. The one whose busiest rank has fewer rows wins.
    splits = [_split_by_length(sequences, longest_first, world_size)]
    if world_size > 1:
        splits.append(_split_by_prefix(sequences, order, world_size, share))
    candidates = []
    for rank_of in splits:
        members_by_rank = [[i for i in order if rank_of[i] == rank] for rank in range(world_size)]
        candidates.append([_fill_bins(sequences, members, micro_tokens, share) for members in members_by_rank])
    bins_by_rank = min(candidates, key=_rows_of_busiest_rank)

    # Ranks take each pass together, so one that needs fewer micro-batches than another gets empty ones.
    n_passes = max(len(bins) for bins in bins_by_rank)
    for bins in bins_by_rank:
        bins += [_Bin() for _ in range(n_passes - len(bins))]
    return [[one.members for one in bins] for bins in bins_by_rank]


def shared_prefix(tokens: Tokens, other: Tokens) -> int:
    """How many first tokens the two have in common, or 0 if they are too few to be worth sharing."""
    same = tokens[: len(other)] == other[: len(tokens)]
    count = len(same) if same.all() else int(same.argmin())
    return count if count >= LEAST_SHARED else 0


def _split_by_length(sequences: list[Tokens], longest_first: list[int], world_size: int) -> dict[int, int]:
    """Each sequence's rank: the one with the fewest tokens so far."""
    rank_of = {}
    loads = [0] * world_size
    for i in longest_first:
        rank = loads.index(min(loads))
        rank_of[i] = rank
        loads[rank] += len(sequences[i])
    return rank_of


def _split_by_prefix(sequences: list[Tokens], order: list[int], world_size: int, share: bool) -> dict[int, int]:
    """Each sequence's rank, if `order` is cut into runs of equal work. It is less even, but keeps sharers together."""
    own_rows = np.array([len(sequences[i]) for i in order])
    if share:
        for place, (before, i) in enumerate(pairwise(order), start=1):
            own_rows[place] -= shared_prefix(sequences[i], sequences[before])
    midpoints = own_rows.cumsum() - own_rows / 2
    ranks = midpoints * world_size // (own_rows.sum() + 1)
    return dict(zip(order, ranks.tolist(), strict=True))


def _fill_bins(sequences: list[Tokens], members: list[int], micro_tokens: int, share: bool) -> list[_Bin]:
    """Each goes into the bin with room where it adds the fewest rows. One that is too long for any goes alone."""
    capacity = micro_tokens - micro_tokens % ALIGN  # so that padding does not push a batch past the limit
    bins: list[_Bin] = []
    for i in members:
        length = len(sequences[i])
        choices = []
        for one in bins:
            n_shared = shared_prefix(sequences[i], sequences[one.members[-1]]) if share else 0
            new_rows = length - n_shared
            if one.rows + new_rows <= capacity and one.keys + length <= KEYS_PER_ROW * capacity:
                choices.append((new_rows, one))
        if not choices:
            bins.append(_Bin())
            choices.append((length, bins[-1]))

        new_rows, best = min(choices, key=lambda choice: choice[0])
        best.members.append(i)
        best.rows += new_rows
        best.keys += length
    return bins


def _rows_of_busiest_rank(bins_by_rank: list[list[_Bin]]) -> int:
    return max(sum(one.rows for one in bins) for bins in bins_by_rank)
