"""What training minimises. To train for something else, pass `minitune.train` another `Objective`.

A loss function returns a sum over its micro-batch, never a mean. The loop adds up the sums and divides
once, by the denominator of the whole step. A mean of means would give a token in a short micro-batch more
weight than one in a long micro-batch, and the update would depend on how the step was cut up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minitune.batch import Batch
from minitune.data.example import Example
from minitune.models.decoder import Decoder
from minitune.sampling.kv_cache import KVCache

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

    def forward(self, batch: Batch, denominator: float, n_examples: int) -> tuple[Tensor, Metrics]:
        """This micro-batch's share of the step's loss, and of each number to log."""
        with self.model.collect_balance_losses() as balance_losses:
            total, metrics = self.objective.loss(self.model, batch)
        shares = {name: value / denominator for name, value in ({"loss": total} | metrics).items()}
        loss = shares["loss"]
        if balance_losses:  # an expert model's; it is a mean over examples, whatever the objective
            shares["balance_loss"] = torch.stack(balance_losses).sum() / n_examples
            loss = loss + shares["balance_loss"]
        return loss, {name: share.detach() for name, share in shares.items()}

    def next_logits(self, batch: Batch, cache: KVCache) -> Tensor:
        """Under FSDP, this counts as a forward too."""
        return self.model.next_logits(batch, cache)
