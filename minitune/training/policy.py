"""The trainer as an objective's `prepare` sees it, in one step or one evaluation.

Every rank runs `prepare` on the whole step. The trainer shares the work out among them, and gives all of them every
result. So nothing that `prepare` decides can depend on the micro-batches or the number of ranks.
"""

import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch

from minitune.batch import Example
from minitune.device import seeded
from minitune.errors import UserError
from minitune.training import validate
from minitune.training.episodes import Played, by_episode, figures_of
from minitune.training.reference_scores import ReferenceScores
from minitune.training.schedule import seed_from


class Policy:
    """A view of the trainer that adds what belongs to the step: its number, its log, and its rewards."""

    def __init__(self, trainer: Any, step: int, known: ReferenceScores | None = None) -> None:
        """The reference model's scores are looked up in `known`, if there is one, and kept."""
        self.trainer = trainer
        self.step = step  # that is being prepared. In an evaluation, it is the last one that was taken.
        self.known = known
        self.logged: dict[str, float] = {}

    def __getattr__(self, name: str) -> Any:
        """Such as `decode`."""
        return getattr(vars(self).get("trainer"), name)

    @property
    def teacher(self) -> Any:
        """See minitune/frozen/teacher.py."""
        if self.trainer.planned.frozen.teacher is None:
            raise UserError("policy.teacher: there is none. Set train.objective=distill, and distill.teacher.")
        return self.trainer.planned.frozen.teacher

    def log_probabilities(
        self, examples: Sequence[Example], as_started: bool = False, per_token: bool = False, temperature: float = 1.0
    ) -> list[list[Any]]:
        if self.known is None or per_token or not as_started or temperature != 1:
            return list(self.trainer.log_probabilities(examples, as_started, per_token, temperature))
        missing = self.known.missing(examples)
        self.known.add(missing, self.trainer.log_probabilities(missing, as_started))
        return [self.known.of(example) for example in examples]

    def sample(self, prompts: Sequence[Example], **options: Any) -> list[Example]:
        started = time.perf_counter()
        options.setdefault("seed", seed_from(self.config.train.seed, self.step))
        groups: list[Example] = self.trainer.sample(prompts, **options)
        answers = [answer for group in groups for answer in by_episode(group)]
        branches = [branch for answer in answers for branch in answer]
        n_tokens = sum(branch.n_supervised for branch in branches)
        if answers:
            self.log("answer_length", n_tokens / len(answers))
            self.log("cut_off_share", 1 - fmean(answer[0].columns["stopped"] for answer in answers))
            # The tokens were drawn from the model, so the mean of their -log p estimates its entropy, at no cost.
            self.log("entropy", -sum(branch.columns["log_probability"] for branch in branches) / n_tokens)
            self.log("sampling_seconds", time.perf_counter() - started)
        episodes = [episode for group in groups if isinstance(group, Played) for episode in group.episodes]
        if episodes:
            self.logged |= figures_of(episodes)
        return groups

    def rewards(self, groups: Sequence[Example]) -> list[list[float | None]]:
        """For each answer or episode of each group from `sample`: the sum of grpo.rewards, or None if none scored."""
        if self.trainer.planned.rewards is None:
            raise UserError("policy.rewards has no scorer to call. Set train.objective=grpo, and grpo.rewards.")
        rewards: list[list[float | None]]
        rewards, figures = self.trainer.planned.rewards.score(groups, self.step)
        self.logged |= figures
        return rewards

    def log(self, name: str, value: float) -> None:
        """It goes into the step's metrics as it is."""
        self.logged[name] = float(value)


Prepare = Callable[[Policy, Sequence[Example]], Sequence[Example]]


def run_prepare(
    prepare: Prepare, policy: Policy, examples: Sequence[Example], seed: int
) -> tuple[list[Example], dict[str, float]]:
    """The examples to pack, and the figures that `prepare` has logged."""
    with seeded(seed, policy.ranks.device), torch.no_grad():  # the same on every rank, in case it draws numbers
        prepared = prepare(policy, list(examples))
    return validate.checked_examples(prepared, "prepare"), policy.logged
