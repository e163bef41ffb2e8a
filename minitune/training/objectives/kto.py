"""KTO: learn from single answers, each labelled good or bad.

An answer's reward is DPO's: beta x (its log-probability - the reference's). With no second answer to beat, it is
compared with a baseline: how much likelier the model has come to find answers that do not belong to their prompts.

    good    1 - sigmoid(reward - baseline)
    bad     1 - sigmoid(baseline - reward)

The baseline is a mean over the whole step, and has no gradient. So `prepare` finds it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.config.objectives import PreferenceConfig
from minitune.data.preferences import answer_start
from minitune.data.rows.numbers import LABEL
from minitune.models.decoder import Decoder
from minitune.training.objective import Metrics, Objective, token_losses
from minitune.training.objectives.preference import with_reference
from minitune.training.objectives.weighted import total_weight
from minitune.training.policy import Policy


@dataclass(frozen=True)
class KTO:
    """The stages of its objective."""

    settings: PreferenceConfig
    weight: str | None  # data.weight
    max_length: int | None

    @property
    def objective(self) -> Objective:
        return Objective(self.loss, total_weight(self.weight), prepare=self.prepare, reference=self.reference)

    def reference(self, rows: Sequence[Example]) -> list[Example]:
        return [*rows, *self.mismatched(rows)]

    def mismatched(self, rows: Sequence[Example]) -> list[Example]:
        """Each prompt, with the answer of the row before it. A row that is alone in its step has none."""
        if len(rows) == 1:
            return []
        examples = []
        for row, before in zip(rows, [rows[-1], *rows[:-1]], strict=True):
            prompt = slice(answer_start(row))
            answer = slice(answer_start(before), None)
            tokens = np.concatenate([row.tokens[prompt], before.tokens[answer]])
            supervised = np.concatenate([row.supervised[prompt], before.supervised[answer]])
            examples.append(Example(tokens[: self.max_length], supervised[: self.max_length], row.source))
        return examples

    def prepare(self, policy: Policy, rows: Sequence[Example]) -> list[Example]:
        mismatched = self.mismatched(rows)
        now = policy.log_probabilities(mismatched)
        at_start = policy.log_probabilities(mismatched, as_started=True)
        log_ratios = [score - reference for (score,), (reference,) in zip(now, at_start, strict=True)]
        kl = max(0.0, fmean(log_ratios or [0.0]))
        policy.log("kl", kl)

        # A figure of the good rows is a mean over those alone, so it is divided by their share of the step.
        weights = [row.columns[self.weight] if self.weight else 1.0 for row in rows]
        good_share = fmean([row.columns[LABEL] for row in rows], weights) if any(weights) else 0.0
        shares = {"good_share": good_share or math.nan, "bad_share": (1 - good_share) or math.nan}
        return [row.with_columns(baseline_kl=kl, **shares) for row in with_reference(policy, rows)]

    def loss(self, model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        columns = batch.branches.columns  # a row has one branch
        beta = self.settings.beta_for("kto")
        log_probabilities = -batch.branches.sum(token_losses(model, batch))
        rewards = beta * (log_probabilities - columns["reference_score"])
        above_baseline = rewards - beta * columns["baseline_kl"]

        is_good = columns[LABEL] == 1
        gains = torch.where(is_good, above_baseline, -above_baseline)
        losses = torch.where(is_good, self.settings.good_weight, self.settings.bad_weight) * torch.sigmoid(-gains)

        of_good = is_good / columns["good_share"]
        of_bad = ~is_good / columns["bad_share"]
        token_loss = -log_probabilities / batch.branches.lengths
        figures = {
            "reward_accuracy": gains > 0,
            "reward_margin": rewards * (of_good - of_bad),
            "reward_chosen": rewards * of_good,
            "reward_rejected": rewards * of_bad,
            "chosen_loss": token_loss * of_good,
            "rejected_loss": token_loss * of_bad,
        }
        weights = columns[self.weight] if self.weight else torch.ones_like(losses)
        return (weights * losses).sum(), {name: (weights * values).sum() for name, values in figures.items()}
