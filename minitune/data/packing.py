"""The packing collator: a step's examples, laid end to end in as few micro-batches as will hold them.

Padding every example to the longest wastes work on tokens that mean nothing. Packing wastes none, provided
that examples stay strangers: attention, positions and targets must each stop at a boundary.
minitune/batch.py shows the result.
"""

from collections.abc import Sequence

import numpy as np
import torch

from minitune.batch import Batch, Segments
from minitune.data.examples import Example

ALIGN = 16  # tensor cores want a multiple of this


def pack(examples: Sequence[Example], micro_tokens: int, rank: int = 0, n_ranks: int = 1) -> list[Batch]:
    """One rank's micro-batches. Every rank works out the same deal, so nothing has to be sent.

    Each example, longest first, goes to the rank with the fewest tokens. Ranks take each pass together, so one
    that needs fewer micro-batches than another runs fillers.
    """
    hands: list[dict[int, Example]] = [{} for _ in range(n_ranks)]
    loads = [0] * n_ranks
    for index, example in sorted(enumerate(examples), key=lambda item: -len(item[1])):
        at = loads.index(min(loads))
        hands[at][index] = example
        loads[at] += len(example)
    groups = [_first_fit(hand, micro_tokens) for hand in hands]
    fillers = max(map(len, groups)) - len(groups[rank])
    return [collate(group) for group in groups[rank] + [{}] * fillers]


def _first_fit(examples: dict[int, Example], micro_tokens: int) -> list[dict[int, Example]]:
    """Each into the first micro-batch with room. One that is too long for any goes alone."""
    capacity = micro_tokens - micro_tokens % ALIGN  # so that padding does not push a batch past the limit
    groups: list[dict[int, Example]] = []
    room: list[int] = []
    for index, example in examples.items():
        at = next((i for i, free in enumerate(room) if len(example) <= free), len(room))
        if at == len(room):
            groups.append({})
            room.append(capacity)
        groups[at][index] = example
        room[at] -= len(example)
    return groups


def collate(examples: dict[int, Example]) -> Batch:
    """One flat batch from examples, keyed by their place in the step.

    With no examples it is a filler: all padding, a loss of zero, and a zero gradient for every parameter.
    """
    tokens, positions = [], []
    lengths: list[int] = []
    rows: list[int] = []
    owners: list[int] = []
    for index, example in examples.items():
        # Row i predicts token i + 1 of the same example, so an example's last row predicts nothing.
        predicting = sum(lengths) + np.flatnonzero(example.supervised[1:])
        rows += predicting.tolist()
        owners += [index] * len(predicting)
        tokens.append(example.tokens)
        positions.append(np.arange(len(example)))
        lengths.append(len(example))

    # Padding is a segment of its own. No example sees it and no row of it is supervised, so any id will
    # do, and nothing is ever masked by its id: a model whose pad token is its EOS still learns to stop.
    if padding := -sum(lengths) % ALIGN if examples else ALIGN:
        tokens.append(np.zeros(padding, dtype=np.int32))
        positions.append(np.arange(padding))
        lengths.append(padding)

    flat, supervised = torch.from_numpy(np.concatenate(tokens)).long(), torch.tensor(rows, dtype=torch.long)
    return Batch(
        tokens=flat,
        positions=torch.from_numpy(np.concatenate(positions)),
        segments=Segments.of(lengths),
        rows=supervised,
        targets=flat[supervised + 1],
        owners=torch.tensor(owners, dtype=torch.long),
        n_examples=len(examples),
    )
