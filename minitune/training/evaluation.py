"""The objective on held-out examples."""

from collections.abc import Sequence

import torch

from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.distributed.ranks import Ranks
from minitune.training.objective import Learner
from minitune.training.totals import Totals, count_branches

GROUP = 256  # examples packed at once, since packing is quadratic in their number


@torch.no_grad()
def evaluate(learner: Learner, examples: Sequence[Example], packing: Packing, ranks: Ranks) -> dict[str, float]:
    """The same micro-batches and the same chunked loss, so whatever trains in memory evaluates in it."""
    learner.eval()
    denominator = learner.denominator(examples)
    n_branches = count_branches(examples)
    totals = Totals(loss=torch.zeros((), device=ranks.device))
    for start in range(0, len(examples), GROUP):
        for batch in pack(examples[start : start + GROUP], packing, ranks.rank, ranks.world_size):
            _, batch_metrics = learner(batch.to(ranks.device), denominator, n_branches)
            totals.add(batch_metrics)
    return {f"eval_{name}": value for name, value in totals.read(ranks).items()}
