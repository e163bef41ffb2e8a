"""Which of a run's evaluations is its best."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from minitune.config import Config
from minitune.errors import UserError, suggest
from minitune.scorers.judge import Mean
from minitune.scorers.scorer import REWARD

LOSS = "eval_loss"
OF_SOURCE = f"{LOSS}@"  # and then the name of one of data.eval's sources
LOSSES = (LOSS, "eval_chosen_loss")


@dataclass(frozen=True)
class Evaluation:
    """The figures after one step."""

    step: int
    values: dict[str, float]  # as in metrics.jsonl
    means: dict[str, Mean] = field(default_factory=dict)  # the scorers', with their counts and intervals
    kept_for: str | None = None  # the criterion by which its weights were put in best/

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        means = {name: Mean(**mean) for name, mean in stored["means"].items()}
        return cls(stored["step"], stored["values"], means, stored.get("kept_for"))


@dataclass(frozen=True)
class Criterion:
    """`eval.best`: a key of metrics.jsonl, and which way is better."""

    key: str
    lowest: bool

    @classmethod
    def of(cls, setting: str | None) -> Self:
        name = (setting or LOSS).removeprefix("-")
        key = name if name.startswith("eval_") else f"eval_{name}"
        return cls(key, lowest=key.partition("@")[0] in LOSSES or name != setting)

    @classmethod
    def of_run(cls, config: Config) -> Self:
        return cls.of(config.eval.best or (REWARD if config.train.objective == "grpo" else None))

    @property
    def whole_key(self) -> str:
        """Without the `.PART` of a score, or an `@SOURCE`."""
        return re.split("[.@]", self.key)[0]

    @property
    def name(self) -> str:
        return "eval loss" if self.key == LOSS else self.key.removeprefix("eval_")

    def check(self, keys: Sequence[str]) -> None:
        if self.key not in keys:
            choices = [key if key == LOSS else key.removeprefix("eval_") for key in keys]
            raise UserError(
                f"eval.best is {self.name}, which the evaluation does not give. {suggest(self.name, choices)} "
                "A scorer must be in eval.metrics too."
            )

    def best_of(self, evaluations: Sequence[Evaluation]) -> Evaluation | None:
        """Of several that are as good: the one with the lower eval loss, and then the earliest that has trained."""
        sign = 1 if self.lowest else -1

        def rank(one: Evaluation) -> tuple[float, float, bool]:
            return sign * one.values[self.key], one.values.get(LOSS, 0.0), one.step == 0

        return min((one for one in evaluations if self.key in one.values), key=rank, default=None)


@dataclass(frozen=True)
class Ending:
    """How a finished run ended."""

    last_step: int  # before the schedule's last, if patience ran out
    result_step: int  # whose weights the result has
    evaluations: list[Evaluation]
    criterion: Criterion
    best_path: Path | None  # the best evaluation's checkpoint, if it has one

    @property
    def best(self) -> Evaluation | None:
        return self.criterion.best_of(self.evaluations)

    def after(self, step: int) -> Evaluation | None:
        return next((evaluation for evaluation in self.evaluations if evaluation.step == step), None)
