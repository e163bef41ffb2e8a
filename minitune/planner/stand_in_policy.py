"""Planning for an objective that has a `prepare` stage, with no weights to run it on.

`prepare` runs on the data sample with invented scores, which gives the batches their real shapes and columns. The
passes that it asked for are then traced too, before the loss and on the same batch.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.checks import validate
from minitune.config import Config
from minitune.config.objectives import GrpoConfig
from minitune.data.example import Example
from minitune.models.decoder import Decoder
from minitune.planner.workload import DataSample
from minitune.training.objective import Metrics, Objective, token_losses
from minitune.training.policy import Policy


class StandInPolicy(Policy):
    """It gives every branch a score of -1, and samples the longest answers, all different. No scorer is called."""

    def __init__(self, settings: GrpoConfig) -> None:
        super().__init__(step=1)
        self.settings = settings
        self.passes: list[bool] = []  # whether each was `as_started`

    def log_probabilities(self, examples: Sequence[Example], as_started: bool = False) -> list[list[float]]:
        if examples:
            self.passes.append(as_started)
        return [[-1.0] * example.n_branches for example in examples]

    def sample(self, prompts: Sequence[Example]) -> list[Example]:
        groups = []
        for prompt in prompts:
            answers = [np.full(self.settings.max_tokens, i, np.int32) for i in range(self.settings.samples)]
            supervised = np.arange(len(prompt) + self.settings.max_tokens) >= len(prompt)
            branches = [Example(np.concatenate([prompt.tokens, answer]), supervised) for answer in answers]
            groups.append(prompt.with_branches(branches).with_columns(stopped=[1.0] * len(branches)))
        return groups

    def rewards(self, groups: Sequence[Example]) -> list[list[float | None]]:
        """None of them is its group's mean, so every answer is trained."""
        return [[float(i == 0) for i in range(group.n_branches)] for group in groups]


def rehearse(objective: Objective, sample: DataSample, config: Config) -> tuple[Objective, DataSample, bool]:
    """The objective to trace, the sample as it is packed, and whether the starting weights are needed."""
    prepare = objective.prepare
    if prepare is None:
        return objective, sample, False

    def prepared(examples: Sequence[Example], policy: Policy | None = None) -> list[Example]:
        return (
            validate.checked_examples(prepare(policy or StandInPolicy(config.grpo), examples), "prepare")
            if examples
            else []
        )

    if config.train.objective == "grpo":  # its steps are large and all alike, and its evaluations only generate
        sample = replace(sample, steps=sample.steps[:2], held_out=())
    policy = StandInPolicy(config.grpo)
    steps = [prepared(sample.steps[0], policy), *map(prepared, sample.steps[1:])]
    sample = replace(sample, steps=steps, longest=prepared(sample.longest), held_out=prepared(sample.held_out))
    is_scored_in_advance = objective.reference is not None and config.train.method == "full"
    passes = [as_started and not is_scored_in_advance for as_started in policy.passes]

    def loss(model: Decoder, batch: Batch) -> tuple[Tensor, Metrics]:
        for as_started in passes:
            with model.as_started() if as_started else nullcontext(), torch.no_grad():
                token_losses(model, batch)
        return objective.loss(model, batch)

    has_kl_term = config.train.objective == "grpo" and config.grpo.beta > 0
    return replace(objective, loss=loss, prepare=None), sample, any(passes) or has_kl_term
