"""DPO, ORPO and SimPO: make the chosen answer of a pair likelier than the rejected one.

A pair is one example with two branches, so its prompt is computed once. Each method gives every answer a reward:

    DPO      beta x (its log-probability - the reference's)       the reference is the model as the run began
    SimPO    beta x its mean log-probability for a token          there is no reference
    ORPO     the same, though its loss compares odds

The reference's scores need no gradient, so `prepare` finds them before the step is packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.config.objectives import PreferenceConfig
from minitune.models.decoder import Decoder
from minitune.training.objective import Metrics, Objective, token_losses
from minitune.training.objectives.weighted import total_weight
from minitune.training.policy import Policy

FIGURES = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected", "chosen_loss", "rejected_loss")
NEVER_CERTAIN = -1e-7  # the highest mean log-probability that ORPO takes odds of. At 0 they are infinite.


class Answers(NamedTuple):
    """One side of a micro-batch's pairs. Each field is [pairs]."""

    reward: Tensor
    mean_log_probability: Tensor
    length: Tensor


def pair_objective(method: str, settings: PreferenceConfig, weight: str | None) -> Objective:
    loss = PairLoss(method, settings.beta_for(method), settings, weight)
    if method == "dpo":
        return Objective(loss, total_weight(weight), prepare=with_reference, reference=list)
    return Objective(loss, total_weight(weight))


def with_reference(policy: Policy, examples: Sequence[Example]) -> list[Example]:
    scores = policy.log_probabilities(examples, as_started=True)
    return [example.with_columns(reference_score=own) for example, own in zip(examples, scores, strict=True)]


@dataclass(frozen=True)
class PairLoss:
    """A sum over a micro-batch's pairs."""

    method: str
    beta: float
    settings: PreferenceConfig
    weight: str | None  # data.weight

    def __call__(self, model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        # Score each branch. They alternate: chosen, rejected, chosen, rejected.
        branches = batch.branches
        log_probabilities = -branches.sum(token_losses(model, batch))
        means = log_probabilities / branches.lengths
        if self.method == "dpo":
            rewards = self.beta * (log_probabilities - branches.columns["reference_score"])
        else:
            rewards = self.beta * means
        chosen = Answers(rewards[0::2], means[0::2], branches.lengths[0::2])
        rejected = Answers(rewards[1::2], means[1::2], branches.lengths[1::2])

        losses = {"dpo": self.dpo, "simpo": self.simpo, "orpo": self.orpo}[self.method](chosen, rejected)
        figures = {
            "reward_accuracy": chosen.reward > rejected.reward,
            "reward_margin": chosen.reward - rejected.reward,
            "reward_chosen": chosen.reward,
            "reward_rejected": rejected.reward,
            "chosen_loss": -chosen.mean_log_probability,
            "rejected_loss": -rejected.mean_log_probability,
        }
        weights = branches.columns[self.weight][0::2] if self.weight else torch.ones_like(losses)
        return (weights * losses).sum(), {name: (weights * values).sum() for name, values in figures.items()}

    def dpo(self, chosen: Answers, rejected: Answers) -> Tensor:
        margin = chosen.reward - rejected.reward
        if self.settings.loss == "ipo":  # it aims at a finite margin, where the sigmoid is never content
            margin_per_token = chosen.reward / chosen.length - rejected.reward / rejected.length
            losses = ((margin_per_token - 0.5) / self.beta) ** 2
        elif self.settings.loss == "robust":  # unbiased, if this share of the pairs is the wrong way round
            flipped = self.settings.label_smoothing
            losses = (flipped * F.logsigmoid(-margin) - (1 - flipped) * F.logsigmoid(margin)) / (1 - 2 * flipped)
        else:
            losses = -F.logsigmoid(margin)
        return losses - self.settings.sft_weight * chosen.mean_log_probability

    def simpo(self, chosen: Answers, rejected: Answers) -> Tensor:
        margin = chosen.reward - rejected.reward - self.settings.margin
        smoothing = self.settings.label_smoothing
        losses = -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
        return losses - self.settings.sft_weight * chosen.mean_log_probability

    def orpo(self, chosen: Answers, rejected: Answers) -> Tensor:
        log_odds_ratio = _log_odds(chosen.mean_log_probability) - _log_odds(rejected.mean_log_probability)
        return -chosen.mean_log_probability - self.beta * F.logsigmoid(log_odds_ratio)


def _log_odds(log_p: Tensor) -> Tensor:
    """log(p / (1 - p)). `expm1` keeps the digits of 1 - p where p is nearly 1."""
    return log_p - (-log_p.clamp(max=NEVER_CERTAIN).expm1()).log()
