"""What an objective's `prepare` may ask of the model, before a step is packed.

Every rank runs `prepare` on the whole step. The policy shares the work out among them, and gives all of them every
result. So nothing that `prepare` decides can depend on the micro-batches or the number of ranks.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from minitune.data.example import Example


class Policy(ABC):
    """The model, with no gradients and no dropout. A run has a real one, and the planner a stand-in."""

    def __init__(self, step: int) -> None:
        self.step = step  # that is being prepared. In an evaluation, it is the last one that was taken.
        self.logged: dict[str, float] = {}

    @abstractmethod
    def log_probabilities(self, examples: Sequence[Example], as_started: bool = False) -> list[list[float]]:
        """For each example, for each branch: the sum over its supervised tokens."""

    @abstractmethod
    def sample(self, prompts: Sequence[Example]) -> list[Example]:
        """Each prompt with a branch for each answer, by the `grpo` settings. Its column `stopped` says which ended."""

    @abstractmethod
    def rewards(self, groups: Sequence[Example]) -> list[list[float | None]]:
        """For each answer of each group from `sample`: the sum of grpo.rewards, or None if none of them scored it."""

    def log(self, name: str, value: float) -> None:
        """It goes into the step's line of metrics.jsonl as it is."""
        self.logged[name] = float(value)
