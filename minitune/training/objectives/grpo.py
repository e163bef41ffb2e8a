"""GRPO: sample several answers to a prompt, and make those that beat their group's mean reward likelier.

    advantage = (reward - the group's mean) / the group's standard deviation
    loss      = the sum over the answers' tokens of -advantage x log-probability, divided by the step's answer tokens

The group's mean does the work of the value model that PPO trains. A group is a tree with a branch for each answer, so
its prompt is computed once. An agent's answer is a whole episode. By default each batch of samples gives one update, so
the model that is trained is the one that sampled, and there is nothing to clip. For more, see policy_losses.py.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np
from torch import Tensor

from minitune.batch import Batch, Example
from minitune.config.objectives import GrpoConfig
from minitune.models.decoder import Decoder
from minitune.training import validate
from minitune.training.episodes import by_episode, one_example_each
from minitune.training.objective import Metrics, Objective, token_losses
from minitune.training.objectives.policy_losses import LOSSES, Sampled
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
        return Objective(self.loss, denominator, prepare=self.prepare, updates=self.settings.updates)

    def prepare(self, policy: Policy, prompts: Sequence[Example]) -> list[Example]:
        groups = policy.sample(prompts)
        rewards = policy.rewards(groups)
        groups = [self.with_advantages(group, rewards[i], place=i) for i, group in enumerate(groups)]
        if self.settings.is_agent:
            groups = [episode for group in groups for episode in one_example_each(group)]
        if self.settings.updates == 1:
            return groups

        # The sampler's own figures are rounded differently, by more than GSPO's range. These come from a training pass.
        old = policy.log_probabilities(groups, per_token=True, temperature=self.settings.temperature)
        return [group.with_columns(old_log_p=own) for group, own in zip(groups, old, strict=True)]

    def with_advantages(self, group: Example, rewards: list[float | None], place: int) -> Example:
        """`place` is the group's, in its step."""
        # An answer that no reward scored has no say in the others' advantages, and has none of its own.
        scored = {i: reward for i, reward in enumerate(rewards) if reward is not None}
        advantages = [0.0] * len(rewards)
        if len(scored) > 1:
            found = validate.checked_advantages(self.advantages(list(scored.values())), len(scored))
            for i, advantage in zip(scored, found, strict=True):
                advantages[i] = advantage

        # An answer with no advantage has no gradient but the KL term's. It still counts in the denominator.
        branches = []
        columns = defaultdict(list)
        weight = group.columns[self.weight] if self.weight else 1.0
        for number, (answer, advantage) in enumerate(zip(by_episode(group), advantages, strict=True)):
            counts = answer[0].columns["stopped"] or not self.settings.mask_truncated
            is_trained = counts and (advantage != 0 or self.settings.beta > 0)
            is_a_mean = self.settings.loss == "gspo"  # over each answer's tokens, and then over all the answers
            token_weight = weight / sum(branch.n_supervised for branch in answer) if is_a_mean else weight
            for branch in answer:
                branches.append(branch if is_trained else replace(branch, supervised=np.zeros_like(branch.supervised)))
                columns["advantage"].append(advantage)
                columns["episode"].append(place * len(rewards) + number)
                columns["token_weight"].append(token_weight)
                columns["in_denominator"].append(token_weight * branch.n_supervised if counts or is_a_mean else 0.0)
        return group.with_branches(branches).with_columns(**columns)

    def loss(self, model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        def log_probabilities() -> Tensor:
            """Of the sampled tokens, at the temperature that they were drawn at."""
            return -token_losses(model, batch, self.settings.temperature)

        if self.settings.beta:
            with model.as_started():
                at_start = log_probabilities()
        now = log_probabilities()

        # With one update this is 0, and its gradient is that of log p.
        log_r = now - (batch.token_columns["old_log_p"] if self.settings.updates > 1 else now.detach())
        branches = batch.branches
        weights = branches.columns["token_weight"][branches.index]
        advantages = branches.columns["advantage"][branches.index]
        losses, is_clipped = LOSSES[self.settings.loss](Sampled(now, log_r, advantages, branches))
        loss = (weights * losses).sum()
        metrics = {"clipped_share": (weights * is_clipped).sum()} if self.settings.updates > 1 else {}
        if not self.settings.beta:
            return loss, metrics

        # With q = p_start / p, the mean of q - 1 - log q is the KL divergence from the start.
        log_q = at_start - now
        kl = (weights * log_r.exp() * (log_q.expm1() - log_q)).sum()
        return loss + self.settings.beta * kl, metrics | {"kl": kl}


def denominator(groups: Sequence[Example]) -> float:
    """The step's sampled tokens, or for GSPO its answers."""
    return sum(sum(group.columns["in_denominator"]) for group in groups) or 1.0
