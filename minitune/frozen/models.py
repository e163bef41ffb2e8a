"""All the frozen models of one run."""

from dataclasses import dataclass, field
from typing import Self

from minitune.data.encoder import Encoder
from minitune.distributed.ranks import Ranks
from minitune.frozen.reward_scorer import RewardScorer, open_reward_models
from minitune.frozen.teacher import Teacher
from minitune.hardware import Hardware
from minitune.weights.source import ModelSource


@dataclass(frozen=True)
class FrozenModels:
    """Every rank has the teacher. Rank 0 does all the scoring, so it alone loads the reward models."""

    teacher: Teacher | None = None
    reward_models: dict[str, RewardScorer] = field(default_factory=dict)

    @classmethod
    def of(cls, source: ModelSource, encoder: Encoder | None, has_schedule: bool = True) -> Self:
        """With no `has_schedule`, it is a program's own loop, which has no eval.metrics."""
        config = source.config
        scorers = {"eval.metrics": config.eval.metrics if has_schedule else ()}
        scorers["grpo.rewards"] = config.grpo.rewards if config.objective == "grpo" else ()
        teacher = Teacher(source, encoder, has_schedule) if config.train.objective == "distill" else None
        return cls(teacher, open_reward_models(config, scorers))

    def set_up(self, hardware: Hardware, ranks: Ranks | None) -> None:
        for model in (self.teacher and self.teacher.frozen, *self.reward_models.values()):
            if model:
                model.set_up(hardware, ranks)

    def load(self, ranks: Ranks) -> None:
        if self.teacher:
            self.teacher.load(ranks)
        for model in self.reward_models.values() if ranks.is_main else ():
            model.load(Ranks(ranks.device))
