"""What training minimises. To train for something else, pass another `Objective`.

A loss function returns a sum over its micro-batch, never a mean. `batch_loss` divides each such sum by the denominator
of the whole step, so the micro-batches' losses add up to the step's mean. A mean of means would give a token in a
short micro-batch more weight than one in a long one, and the update would depend on how the step was cut up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from minitune.batch import Batch, Example
from minitune.errors import UserError
from minitune.models.decoder import Decoder
from minitune.training import validate
from minitune.training.policy import Prepare

T = TypeVar("T")
Metrics = dict[str, Tensor]  # more sums, divided like the loss and logged beside it


def token_losses(model: Decoder, batch: Batch, temperature: float = 1.0) -> Tensor:
    if batch.part:  # under context parallelism, this way no rank holds every hidden state
        gathered: Tensor = batch.part.gather(token_losses(model, batch.part.batch, temperature))
        return gathered
    hidden = model.hidden_states(model.embed(batch.tokens), batch)  # [supervised, hidden]
    return model.token_losses(hidden, batch.targets, temperature)  # [supervised]; batch.owners says whose each is


def next_token_loss(model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
    return token_losses(model, batch).sum(), {}


def supervised_tokens(examples: Sequence[Example]) -> int:
    return sum(example.n_supervised for example in examples)


@dataclass(frozen=True)
class Objective:
    """A summed loss, and what to divide it by. The default is supervised fine-tuning's mean over tokens."""

    loss: Callable[[Decoder, Batch], tuple[Tensor, Metrics]] = next_token_loss
    denominator: Callable[[Sequence[Example]], float] = supervised_tokens
    columns: Sequence[str] = ()  # numeric columns of the data file, to read as `batch.columns` and `example.columns`
    # A whole step's examples -> those to pack. DPO adds the reference model's scores here, and GRPO samples answers.
    prepare: Prepare | None = None
    # The same examples -> those that `prepare` will score `as_started`, if they can be known before training.
    reference: Callable[[Sequence[Example]], Sequence[Example]] | None = None
    updates: int = 1  # that a step makes from its examples, which are prepared once

    def __post_init__(self) -> None:
        validate.check_objective(self.loss, self.denominator, self.columns, self.prepare, self.reference)

    def divisors(self, examples: Sequence[Example]) -> tuple[float, int]:
        """For a whole step, on all the GPUs: the loss's denominator, and how many branches it has."""
        denominator = validate.checked_denominator(self.denominator(examples), examples)
        return denominator, sum(len(example.supervised_branches) for example in examples)

    def batch_loss(self, model: Decoder, batch: Batch, denominator: float, n_branches: int) -> tuple[Tensor, Metrics]:
        """This micro-batch's part of the step's loss, and of each number to log."""
        if batch.part:  # every rank of its group finds the same loss
            denominator *= batch.part.group.size
            n_branches *= batch.part.group.size
        with model.collect_balance_losses() as balance_losses:
            returned = self.loss(model, batch)
        total, sums = validate.checked_loss(returned)  # the same values, or an error if they have the wrong form
        loss = total / denominator
        metrics = {"loss": loss} | {name: value / denominator for name, value in sums.items()}

        # Only a mixture of experts has these: they keep its experts equally busy. They are a mean over branches.
        if balance_losses:
            metrics["balance_loss"] = torch.stack(balance_losses).sum() / n_branches
            loss = loss + metrics["balance_loss"]
        return loss, {name: value.detach() for name, value in metrics.items()}


def checked_objective(given: object) -> Objective:
    if not isinstance(given, Objective):
        name = getattr(given, "__name__", "loss")
        raise UserError(
            f"objective is a {type(given).__name__}, and not a minitune.Objective. "
            f"Wrap the loss function in one: objective=minitune.Objective({name})."
        )
    return given


class Root(nn.Module):
    """`root(function, ...)` is `function(model, ...)`.

    FSDP gathers a module's weights when that module is called. So every use of the model, the loss included,
    happens inside this one's forward.
    """

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.model, *arguments)
