"""`data.weight`: a weighted mean over the step's supervised tokens.

    loss = sum of (weight x token's loss) / sum of (weight x 1)

So within a step, a weight of 2 is the same as the example twice, and a weight of 0 is the same as leaving it out.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from minitune.batch import Batch, Example
from minitune.models.decoder import Decoder
from minitune.training.objective import Metrics, Objective, supervised_tokens, token_losses


def weighted_by(column: str) -> Objective:
    def weighted_loss(model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        losses = token_losses(model, batch)
        weights = batch.columns[column][batch.owners]  # each token gets its example's
        return (weights * losses).sum(), {}

    return Objective(weighted_loss, weighted_tokens(column), columns=[column])


def weighted_tokens(column: str | None) -> Callable[[Sequence[Example]], float]:
    """The denominator of a mean over tokens. If every weight is zero, so is the loss."""
    if column is None:
        return supervised_tokens
    return lambda examples: sum(example.columns[column] * example.n_supervised for example in examples) or 1.0


def total_weight(column: str | None) -> Callable[[Sequence[Example]], float]:
    """The denominator of a mean over examples, and not over tokens."""
    if column is None:
        return len
    return lambda examples: sum(example.columns[column] for example in examples) or 1.0
