"""A pass with no gradients over some examples, whose results come back sorted by example and by branch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.distributed.ranks import Ranks

PACKED_AT_ONCE = 256  # examples, when there is no backward. Packing is quadratic in their number.


@torch.no_grad()
def score_branches(
    examples: Sequence[Example],
    pack: Callable[[Sequence[Example]], list[Batch]],
    run: Callable[[Batch], Iterable[Tensor]],
    ranks: Ranks,
) -> list[list[Tensor]]:
    """`pack` gives this rank's micro-batches, and `run` a tensor for each branch of one. Every rank gets them all."""
    mine = {}
    for start in range(0, len(examples), PACKED_AT_ONCE):
        group = [replace(example, columns={}) for example in examples[start : start + PACKED_AT_ONCE]]
        for batch in pack(group):
            on_device = run(batch.to(ranks.device))
            values = (value.to("cpu", copy=True) for value in on_device)  # in the order of the batch's branches
            for owner in batch.owners.unique_consecutive().tolist():
                branches = group[owner].branches
                mine[start + owner] = [next(values) if one.n_supervised else torch.empty(0) for one in branches]
            del on_device, values  # or they would stay in memory during the next pass
    scores = ranks.merge(mine)
    return [scores.get(i) or [torch.empty(0)] * example.n_branches for i, example in enumerate(examples)]
