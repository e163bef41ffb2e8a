"""GRPO: sample several answers to a prompt, and make those that beat their group's mean reward likelier.

    advantage = (reward - the group's mean) / the group's standard deviation
    loss      = the sum over the answers' tokens of -advantage x log-probability, divided by the step's answer tokens

The group's mean does the work of the value model that PPO trains. Each batch of samples gives one update, so the model
that is trained is the one that sampled, and there is nothing to clip. A group is one example with a branch for each
answer, so its prompt is computed once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.config.objectives import GrpoConfig
from minitune.models.decoder import Decoder
from minitune.training import validate
from minitune.training.objective import Metrics, Objective, token_losses
from minitune.training.policy import Policy

Advantages = Callable[[list[float]], Sequence[float]]  # a group's rewards, at least two -> a number for each


def centred(rewards: list[float]) -> list[float]:
    """Dr. GRPO's. Dividing by the spread gives a prompt that is nearly always solved, or nearly never, more weight."""
    if min(rewards) == max(rewards):  # their mean may be off by a rounding
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def normalised(rewards: list[float]) -> list[float]:
    spread = stdev(rewards) + 1e-4
    return [advantage / spread for advantage in centred(rewards)]


@dataclass(frozen=True)
class GRPO:
    """The stages of its objective."""

    settings: GrpoConfig
    advantages: Advantages
    weight: str | None  # data.weight

    @property
    def objective(self) -> Objective:
        return Objective(self.loss, answer_tokens, prepare=self.prepare)

    def prepare(self, policy: Policy, prompts: Sequence[Example]) -> list[Example]:
        groups = policy.sample(prompts)
        rewards = policy.rewards(groups)
        return [self.with_advantages(group, own) for group, own in zip(groups, rewards, strict=True)]

    def with_advantages(self, group: Example, rewards: list[float | None]) -> Example:
        # An answer that no reward scored has no say in the others' advantages, and has none of its own.
        scored = {i: reward for i, reward in enumerate(rewards) if reward is not None}
        advantages = [0.0] * len(rewards)
        if len(scored) > 1:
            found = validate.checked_advantages(self.advantages(list(scored.values())), len(scored))
            for i, advantage in zip(scored, found, strict=True):
                advantages[i] = advantage

        # An answer with no advantage has no gradient but the KL term's. It still counts in the denominator.
        n_tokens = 0
        answers = []
        for answer, advantage in zip(group.branches, advantages, strict=True):
            counts = answer.columns["stopped"] or not self.settings.mask_truncated
            if counts:
                n_tokens += answer.n_supervised
            is_trained = counts and (advantage != 0 or self.settings.beta > 0)
            answers.append(answer if is_trained else replace(answer, supervised=np.zeros_like(answer.supervised)))

        weight = group.columns[self.weight] if self.weight else 1.0
        return group.with_branches(answers).with_columns(advantage=advantages, answer_tokens=weight * n_tokens)

    def loss(self, model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        def log_probabilities() -> Tensor:
            """Of the sampled tokens, at the temperature that they were drawn at."""
            return -token_losses(model, batch, self.settings.temperature)

        if self.settings.beta:
            with model.as_started():
                at_start = log_probabilities()
        now = log_probabilities()

        # This is p / p_sampling. It is 1, and its gradient is that of log p.
        ratios = (now - now.detach()).exp()
        weights = batch.columns[self.weight][batch.owners] if self.weight else 1.0
        advantages = batch.branches.columns["advantage"][batch.branches.index]
        loss = -(weights * ratios * advantages).sum()
        if not self.settings.beta:
            return loss, {}

        # With r = p_start / p, the mean of r - 1 - log r is the KL divergence from the start.
        log_r = at_start - now
        kl = (weights * ratios * (log_r.expm1() - log_r)).sum()
        return loss + self.settings.beta * kl, {"kl": kl}


def answer_tokens(groups: Sequence[Example]) -> float:
    return sum(group.columns["answer_tokens"] for group in groups) or 1.0
