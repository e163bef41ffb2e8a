"""A step's figures: each micro-batch's sums stay on the device, and are read once, from all the ranks."""

from collections.abc import Sequence

from torch import Tensor

from minitune.batch import Batch
from minitune.data.example import Example
from minitune.data.trees import learned_branches
from minitune.distributed.ranks import Ranks
from minitune.hardware import to_host
from minitune.training.objective import supervised_tokens


class Totals(dict[str, Tensor]):
    """This rank's sums so far, by name."""

    def add(self, batch_metrics: dict[str, Tensor]) -> None:
        for name, value in batch_metrics.items():
            self[name] = self.get(name, 0.0) + value

    def read(self, ranks: Ranks) -> dict[str, float]:
        """Every rank's, added up. All get the same numbers, so all decide alike what to do about them."""
        by_rank = ranks.all_gather(to_host(self))
        metrics = {"loss": 0.0} | by_rank[0]  # a step of GRPO may have had no pass
        for other in by_rank[1:]:
            for name in other.keys() - {"grad_norm"}:  # which is of the whole gradient already
                metrics[name] = metrics.get(name, 0.0) + other[name]
        return metrics


def count_branches(examples: Sequence[Example]) -> int:
    return sum(len(learned_branches(example)) for example in examples)


def sizes(examples: Sequence[Example], batches: list[Batch], ranks: Ranks) -> dict[str, float]:
    """`tokens` counts every branch in full, and `computed_tokens` the rows that entered the model."""
    return {
        "examples": len(examples),
        "tokens": sum(len(example) for example in examples),
        "supervised_tokens": supervised_tokens(examples),
        "computed_tokens": sum(ranks.all_gather(sum(len(batch.tokens) for batch in batches))),
    }
