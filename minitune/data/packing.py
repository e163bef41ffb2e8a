"""The packing collator: a step's examples, dealt to the ranks and laid end to end in few micro-batches.

Padding every example to the longest wastes work on tokens that mean nothing. Packing wastes none, provided
that examples stay strangers: attention, positions and targets must each stop at a boundary.

A token's hidden states depend only on the tokens before it. So where examples begin alike, their states are
alike, and one set of rows serves them all: later examples read those rows' keys, and autograd adds up what each
sends back. minitune/batch.py shows the result.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from minitune.batch import Batch, Segments
from minitune.data.example import Example

Tokens = NDArray[np.int32]
ALIGN = 16  # tensor cores want a multiple of this
LEAST_SHARED = 16  # tokens. Sharing only a BOS or a header would not pay for gathering the keys.
KEYS_PER_ROW = 8  # gathered keys take memory too, so a micro-batch has at most this many for each row of its limit


@dataclass(frozen=True)
class Packing:
    micro_tokens: int = 2**31
    share: bool = False  # compute a shared prefix once
    skip: bool = False  # leave out the rows that no loss reads

    def tokens(self, example: Example) -> Tokens:
        """Those that enter the model. The last supervised token is only a target, and what follows it is nothing."""
        unread = int(example.supervised[::-1].argmax()) + 1 if self.skip else 0
        return example.tokens[: len(example) - unread]

    def shared(self, tokens: Tokens, other: Tokens) -> int:
        """How many of its first rows `tokens` can take from `other`."""
        same = tokens[: len(other)] == other[: len(tokens)]
        count = len(same) if same.all() else int(same.argmin())
        return count if self.share and count >= LEAST_SHARED else 0


@dataclass
class _Pile:
    """A micro-batch in the making."""

    members: list[int]
    rows: int = 0
    keys: int = 0


def pack(examples: Sequence[Example], how: Packing, rank: int = 0, n_ranks: int = 1) -> list[Batch]:
    """One rank's micro-batches. Every rank works out the same deal, so nothing has to be sent."""
    tokens = [how.tokens(example) for example in examples]
    longest_first = sorted(range(len(tokens)), key=lambda i: -len(tokens[i]))
    # In dictionary order, each example has as much in common with the one before it as with any before it.
    order = sorted(longest_first, key=lambda i: tokens[i].tobytes()) if how.share else longest_first
    deals = [_by_length(tokens, longest_first, n_ranks), _by_prefix(tokens, order, n_ranks, how)]
    filled = ([_fill(tokens, [i for i in order if ranks[i] == r], how) for r in range(n_ranks)] for ranks in deals)
    hands = min(filled, key=lambda hands: max(sum(pile.rows for pile in hand) for hand in hands))
    # Ranks take each pass together, so one that needs fewer micro-batches than another runs fillers.
    fillers = [_Pile([])] * (max(map(len, hands)) - len(hands[rank]))
    return [collate({i: examples[i] for i in pile.members}, how) for pile in hands[rank] + fillers]


def _by_length(tokens: list[Tokens], longest_first: list[int], n_ranks: int) -> dict[int, int]:
    """Each example's rank: the one with the fewest tokens so far."""
    ranks, loads = {}, [0] * n_ranks
    for i in longest_first:
        ranks[i] = loads.index(min(loads))
        loads[ranks[i]] += len(tokens[i])
    return ranks


def _by_prefix(tokens: list[Tokens], order: list[int], n_ranks: int, how: Packing) -> dict[int, int]:
    """Each example's rank, if `order` is cut into runs of equal work. That is less even, but keeps sharers together."""
    shared = [0, *(how.shared(tokens[i], tokens[j]) for i, j in pairwise(order))]
    rows = np.array([len(tokens[i]) for i in order]) - shared
    return dict(zip(order, ((rows.cumsum() - rows / 2) * n_ranks // (rows.sum() + 1)).tolist(), strict=True))


def _fill(tokens: list[Tokens], hand: list[int], how: Packing) -> list[_Pile]:
    """Each into the micro-batch with room where it adds the fewest rows. One that is too long for any goes alone."""
    capacity = how.micro_tokens - how.micro_tokens % ALIGN  # so that padding does not push a batch past the limit
    piles: list[_Pile] = []
    for i in hand:
        length = len(tokens[i])
        costs = ((length - how.shared(tokens[i], tokens[pile.members[-1]]), pile) for pile in piles)
        fitting = [(n, p) for n, p in costs if p.rows + n <= capacity and p.keys + length <= KEYS_PER_ROW * capacity]
        rows, pile = min(fitting, key=lambda item: item[0], default=(length, _Pile([])))
        piles += [] if pile.members else [pile]
        pile.members.append(i)
        pile.rows, pile.keys = pile.rows + rows, pile.keys + length
    return piles


def collate(examples: dict[int, Example], how: Packing) -> Batch:
    """One flat batch from examples, keyed by their place in the step.

    With no examples it is a filler: all padding, a loss of zero, and a zero gradient for every parameter.
    """
    sequences = [how.tokens(example) for example in examples.values()]
    places: list[NDArray[np.int64]] = []  # for each sequence, the row of each of its tokens
    lengths: list[int] = []  # and how many of those rows are its own
    for i, sequence in enumerate(sequences):
        shared = how.shared(sequence, sequences[i - 1]) if i else 0
        own = sum(lengths) + np.arange(len(sequence) - shared)
        places.append(np.concatenate([places[-1][:shared], own]) if shared else own)
        lengths.append(len(own))

    # Padding is a segment of its own. No example sees it and no row of it is supervised, so any id will
    # do, and nothing is ever masked by its id: a model whose pad token is its EOS still learns to stop.
    if padding := -sum(lengths) % ALIGN if examples else ALIGN:
        sequences.append(np.zeros(padding, dtype=np.int32))
        places.append(sum(lengths) + np.arange(padding))
        lengths.append(padding)
    tokens, positions = np.empty((2, sum(lengths)), dtype=np.int64)
    for sequence, place in zip(sequences, places, strict=True):
        tokens[place], positions[place] = sequence, np.arange(len(place))

    # Token i predicts token i + 1 of the same example.
    predicting = [np.flatnonzero(example.supervised[1:]) for example in examples.values()]
    rows = _joined(place[at] for place, at in zip(places, predicting, strict=False))
    keys = [place for place, length in zip(places, lengths, strict=True) if length]
    key_index = _joined(keys) if sum(map(len, keys)) > len(tokens) else None
    segments = Segments.of([length for length in lengths if length], list(map(len, keys)), key_index)
    return Batch(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(positions),
        segments=segments,
        last_segments=_from_first_read(segments, rows) if how.skip else segments,
        rows=rows,
        targets=_joined(example.tokens[at + 1] for example, at in zip(examples.values(), predicting, strict=True)),
        owners=_joined(np.full(len(at), index) for index, at in zip(examples, predicting, strict=True)),
        n_examples=len(examples),
    )


def _from_first_read(segments: Segments, rows: torch.Tensor) -> Segments:
    """Each segment's queries from the first that a loss reads. One that has none keeps its last, to stay a segment."""
    is_read = np.zeros(sum(segments.query_lengths), dtype=bool)
    ends = np.cumsum(segments.query_lengths)
    is_read[rows.numpy()] = is_read[ends - 1] = True
    starts = ends - segments.query_lengths
    kept = [np.arange(start + is_read[start:end].argmax(), end) for start, end in zip(starts, ends, strict=True)]
    return Segments.of(list(map(len, kept)), segments.key_lengths, segments.key_index, _joined(kept))


def _joined(parts: Iterable[NDArray[np.integer]]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, dtype=np.int64), *parts]))
