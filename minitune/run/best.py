"""Which of a run's evaluations is its best."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from minitune.errors import UserError, suggest
from minitune.scorers.judge import Mean

LOSS = "eval_loss"
LOSSES = (LOSS, "eval_chosen_loss")


@dataclass(frozen=True)
class Evaluation:
    """The figures after one step."""

    step: int
    values: dict[str, float]  # as in metrics.jsonl
    means: dict[str, Mean] = field(default_factory=dict)  # the scorers', with their counts and intervals

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["step"], stored["values"], {name: Mean(**mean) for name, mean in stored["means"].items()})


@dataclass(frozen=True)
class Criterion:
    """`eval.best`: a key of metrics.jsonl, and which way is better."""

    key: str
    lowest: bool

    @classmethod
    def of(cls, setting: str | None) -> Self:
        name = (setting or LOSS).removeprefix("-")
        key = name if name.startswith("eval_") else f"eval_{name}"
        return cls(key, lowest=key in LOSSES or name != setting)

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
        """The earliest, if several are as good."""
        sign = 1 if self.lowest else -1
        candidates = [evaluation for evaluation in evaluations if self.key in evaluation.values]
        return min(candidates, key=lambda evaluation: sign * evaluation.values[self.key], default=None)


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
