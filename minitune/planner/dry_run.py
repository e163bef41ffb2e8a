"""A dry run of an objective, with no weights to run it on.

Its `prepare` stage runs on the data sample with invented scores, which gives the batches their real shapes and columns.
The passes that it asked for are then traced too, before the loss and on the same batch. A fork's objective was not
written to be traced: it may read values, and may keep state.
"""

import inspect
import io
import pickle
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from minitune.batch import Batch, Example
from minitune.config.objectives import GrpoConfig
from minitune.config.settings import Config
from minitune.distributed.ranks import is_sharded
from minitune.models.decoder import Decoder
from minitune.planner.workload import DataSample
from minitune.scorers.transcript import Transcript
from minitune.training import validate
from minitune.training.episodes import as_played, by_episode
from minitune.training.generation import Written, as_group
from minitune.training.objective import Metrics, Objective, token_losses
from minitune.training.policy import Policy

MOST_FORKS = 8


class StandInPolicy(Policy):
    """It gives every branch a score of -1, and samples the longest answers, all different. No scorer is called."""

    def __init__(self, settings: GrpoConfig, teacher: object) -> None:
        super().__init__(trainer=None, step=1)
        self.settings = settings
        self.stand_in_teacher = teacher
        self.passes: list[bool] = []  # whether each was `as_started`

    @property
    def teacher(self) -> Any:
        return self.stand_in_teacher

    def log_probabilities(
        self, examples: Sequence[Example], as_started: bool = False, per_token: bool = False, temperature: float = 1.0
    ) -> list[list[Any]]:
        if examples:
            self.passes.append(as_started)
        if per_token:
            return [[-torch.ones(branch.n_supervised) for branch in example.branches] for example in examples]
        return [[-1.0] * example.n_branches for example in examples]

    def sample(self, prompts: Sequence[Example], **options: Any) -> list[Example]:
        if self.settings.is_agent:
            return [self._longest_episodes(prompt, options.get("n") or self.settings.samples) for prompt in prompts]
        length = options.get("max_tokens") or self.settings.max_tokens
        answers = [Written([i] * length, [-1.0] * length) for i in range(options.get("n") or self.settings.samples)]
        return [as_group(prompt, answers, stops=list(range(len(answers)))) for prompt in prompts]

    def _longest_episodes(self, prompt: Example, n: int) -> Example:
        """Each forks at several turns, since every branch gathers the keys of its whole history."""
        ends = np.linspace(0, self.settings.longest_answer, 1 + min(self.settings.max_turns, MOST_FORKS), dtype=int)
        episodes = []
        for i in range(n):
            tokens = np.concatenate([prompt.tokens, np.full(ends[-1], i)])
            turns = pairwise(len(prompt) + ends)
            branches = [Example(tokens[:end], np.arange(end) >= start) for start, end in turns]
            episodes.append(Transcript([], branches=branches, log_probability=[-1.0] * len(branches)))
        return as_played(prompt, episodes)

    def decode(self, tokens: Iterable[int], skip_stop_tokens: bool = False) -> str:
        return ""

    def rewards(self, groups: Sequence[Example]) -> list[list[float | None]]:
        """None of them is its group's mean, so every answer is trained."""
        return [[float(i == 0) for i in range(len(by_episode(group)))] for group in groups]


def dry_run(
    objective: Objective, sample: DataSample, config: Config, teacher: object
) -> tuple[Objective, DataSample, bool]:
    """The objective to trace, the sample as it is packed, and whether the starting weights are needed."""
    prepare = objective.prepare
    if prepare is None:
        return objective, sample, False

    new_policy = partial(StandInPolicy, config.sampled or config.grpo, teacher)

    def prepared(examples: Sequence[Example], policy: Policy | None = None) -> list[Example]:
        if not examples:
            return []
        found = validate.checked_examples(prepare(policy or new_policy(), examples), "prepare")
        validate.check_columns(found)
        return found

    if config.sampled:  # its steps are large and all alike, and so are its evaluations
        sample = replace(sample, steps=sample.steps[:2], held_out=())
    policy = new_policy()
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
    teaches_itself = config.train.objective == "distill" and config.distill.teacher is None
    return replace(objective, loss=loss, prepare=None), sample, any(passes) or has_kl_term or teaches_itself


class InventedValues(TorchDispatchMode):
    """An op that needs values, such as `.item()` or `x[mask]`, runs for real, with ones for what has none."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_sharded, types)):
            return NotImplemented
        try:
            return op(*args, **(kwargs or {}))
        except (DataDependentOutputException, DynamicOutputShapeException):
            with unset_fake_temporarily():
                args, kwargs = tree_map_only(FakeTensor, _ones_like, (args, kwargs or {}))
                return op(*args, **kwargs)


def _ones_like(fake: FakeTensor) -> torch.Tensor:
    return torch.ones((), dtype=fake.dtype).expand(fake.shape)


def isolated_copy(objective: Objective) -> Objective:
    """With its own copy of the counters, lists and averages that it keeps, so that a trace leaves the real ones alone.

    Tensors are shared, since a trace cannot write to them and they may be a whole teacher model. Classes are too.
    """
    shared: list[object] = []

    class Pickler(cloudpickle.Pickler):
        """Sets tensors and classes aside."""

        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, torch.Tensor | type):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        """Puts them back."""

        def persistent_load(self, index: int) -> object:
            return shared[index]

    file = io.BytesIO()
    with ExitStack() as stack:
        module = sys.modules.get(objective.loss.__module__) if inspect.isfunction(objective.loss) else None
        if module and not module.__name__.startswith("minitune."):  # or its globals would not be copied
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file).dump(objective)
    file.seek(0)
    copy: Objective = Unpickler(file).load()
    return copy
