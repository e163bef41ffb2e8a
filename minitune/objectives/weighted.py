"""`data.weight`: a weighted mean over the step's supervised tokens.

    loss = sum of (weight x token's loss) / sum of (weight x 1)

So within a step, a weight of 2 is the same as the example twice, and a weight of 0 is the same as leaving it out.
"""

from collections.abc import Sequence

from torch import Tensor

from minitune.batch import Batch
from minitune.data.example import Example
from minitune.models.decoder import Decoder
from minitune.training.objective import Metrics, Objective


def weighted_by(column: str) -> Objective:
    def weighted_loss(model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        hidden = model.hidden_states(model.embed(batch.tokens), batch)
        losses = model.token_losses(hidden, batch.targets)
        weights = batch.columns[column][batch.owners]  # each token gets its example's
        return (weights * losses).sum(), {}

    def weighted_tokens(examples: Sequence[Example]) -> float:
        total = sum(example.columns[column] * example.n_supervised for example in examples)
        return total or 1.0  # if every weight is zero, so is the loss

    return Objective(weighted_loss, weighted_tokens, columns=[column])
