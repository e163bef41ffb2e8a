"""What training minimises. To train for something else, pass `run` another `Objective`.

A loss function returns a sum over its micro-batch, never a mean. The loop adds up the sums and divides
once, by the denominator of the whole step. A mean of means would give a token in a short micro-batch more
weight than one in a long micro-batch, and the update would depend on how the step was cut up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from minitune.batch import Batch
from minitune.data.examples import Example
from minitune.models.decoder import Decoder

Metrics = dict[str, Tensor]  # more sums, divided like the loss and logged beside it


def next_token_loss(model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
    hidden = model.hidden_states(model.embed(batch.tokens), batch)  # [supervised, hidden]
    losses = model.token_losses(hidden, batch.targets)  # [supervised]; batch.owners says whose each is
    return losses.sum(), {}


def supervised_tokens(examples: Sequence[Example]) -> int:
    return sum(example.n_supervised for example in examples)


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Decoder, Batch], tuple[Tensor, Metrics]] = next_token_loss
    denominator: Callable[[Sequence[Example]], float] = supervised_tokens


class Learner(nn.Module):
    """The root module. Every use of a parameter, the loss included, happens inside its forward."""

    def __init__(self, model: Decoder, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return self.objective.loss(self.model, batch)
