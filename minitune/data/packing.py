"""The packing collator: a step's examples, laid end to end in a few micro-batches.

Padding every example to the longest wastes work on tokens that mean nothing. Packing wastes none, provided
that examples stay strangers: attention, positions and targets must each stop at a boundary.

A token's hidden states depend only on the tokens before it. So where examples begin alike, their states are
alike, and one set of rows serves them all: later examples read those rows' keys, and autograd adds up what each
sends back. minitune/batch.py shows the result, trees.py has the shortcuts, and bins.py chooses what goes together.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from minitune.batch import Batch, Segments
from minitune.columns import Branches
from minitune.data.bins import ALIGN, assign_to_bins
from minitune.data.example import Example
from minitune.data.trees import Packing as Packing
from minitune.data.trees import Tree, with_columns


def pack(examples: Sequence[Example], packing: Packing, rank: int = 0, world_size: int = 1) -> list[Batch]:
    """One rank's micro-batches. Every rank works out the same split, so nothing has to be sent."""
    trees = {i: Tree(example, packing) for i, example in enumerate(examples) if example.n_supervised}
    bins = assign_to_bins(trees, packing, world_size)[rank]
    batches = [collate({i: examples[i] for i in members}, packing) for members in bins]
    return with_columns(batches, bins, examples)


def collate(examples: dict[int, Example], packing: Packing) -> Batch:
    """One flat batch from examples, keyed by their place in the step.

    With no examples it is a filler, for a rank that has fewer micro-batches than another and must keep in step:
    all padding, a loss of zero, and a zero gradient for every parameter.
    """
    trees = {index: Tree(example, packing) for index, example in examples.items()}

    # Give each token a row. A sequence borrows the rows of the prefix that it shares with the one before it.
    branches = [branch for tree in trees.values() for branch in tree.in_sharing_order]
    sequences = [packing.input_tokens(branch) for branch in branches]
    token_rows: list[NDArray[np.int64]] = []  # for each sequence, the row of each of its tokens
    own_lengths: list[int] = []  # and how many of those rows are not borrowed
    n_rows = 0
    for i, sequence in enumerate(sequences):
        n_shared = packing.shared_prefix(sequence, sequences[i - 1]) if i > 0 else 0
        own_rows = n_rows + np.arange(len(sequence) - n_shared)
        token_rows.append(np.concatenate([token_rows[-1][:n_shared], own_rows]) if n_shared else own_rows)
        own_lengths.append(len(own_rows))
        n_rows += len(own_rows)

    # Token t predicts token t + 1 of the same branch.
    rows_of = dict(zip(branches, token_rows, strict=True))
    rows, targets, owners = [], [], []
    for index, tree in trees.items():
        for branch in tree.branches:
            predicting = np.flatnonzero(branch.supervised[1:])
            rows.append(rows_of[branch][predicting])
            targets.append(branch.tokens[predicting + 1])
            owners.append(np.full(len(predicting), index))

    # Pad to a multiple of 16 rows, where matmuls are fastest. Padding is a segment of its own, and is not supervised.
    # So any id will do, and nothing is ever masked by id: a model whose pad token is its EOS still learns to stop.
    padding = (-n_rows) % ALIGN if examples else ALIGN
    if padding:
        sequences.append(np.zeros(padding, dtype=np.int32))
        token_rows.append(n_rows + np.arange(padding))
        own_lengths.append(padding)

    tokens = np.empty(n_rows + padding, dtype=np.int64)
    positions = np.empty(n_rows + padding, dtype=np.int64)
    for sequence, sequence_rows in zip(sequences, token_rows, strict=True):
        tokens[sequence_rows] = sequence
        positions[sequence_rows] = np.arange(len(sequence))

    segments = _segments(token_rows, own_lengths)
    supervised_rows = _concatenate(rows)
    return Batch(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(positions),
        segments=segments,
        last_block_segments=_last_block_segments(segments, supervised_rows) if packing.skip else segments,
        rows=supervised_rows,
        targets=_concatenate(targets),
        owners=_concatenate(owners),
        n_examples=len(examples),
        branches=Branches.of([len(own) for own in targets]),
    )


def _segments(token_rows: list[NDArray[np.int64]], own_lengths: list[int]) -> Segments:
    """A sequence's own rows are its queries, and all of its rows are its keys. One with no own row has no segment."""
    query_lengths = [length for length in own_lengths if length]
    key_rows = [rows for rows, length in zip(token_rows, own_lengths, strict=True) if length]
    key_lengths = [len(rows) for rows in key_rows]
    any_is_shared = sum(key_lengths) > sum(query_lengths)
    return Segments.of(query_lengths, key_lengths, _concatenate(key_rows) if any_is_shared else None)


def _last_block_segments(segments: Segments, supervised_rows: torch.Tensor) -> Segments:
    """The last block's queries: each segment's rows from the first that a loss reads."""
    ends = np.cumsum(segments.query_lengths)
    starts = ends - segments.query_lengths
    is_read = np.zeros(ends[-1], dtype=bool)
    is_read[supervised_rows.numpy()] = True
    is_read[ends - 1] = True  # attention needs a query in every segment, even the padding's

    query_rows = []
    for start, end in zip(starts, ends, strict=True):
        first_read = start + is_read[start:end].argmax()
        query_rows.append(np.arange(first_read, end))
    query_lengths = [len(rows) for rows in query_rows]
    return Segments.of(query_lengths, segments.key_lengths, segments.key_index, _concatenate(query_rows))


def _concatenate(parts: Iterable[NDArray[np.integer]]) -> torch.Tensor:
    """As int64, also when there are no parts."""
    return torch.from_numpy(np.concatenate([np.empty(0, dtype=np.int64), *parts]))
