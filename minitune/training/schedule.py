"""Which examples each step takes, and at what learning rate.

Both follow from the seed and the step's number alone: never from the hardware or the micro-batch size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from minitune.config import TrainConfig
from minitune.data.example import Example


@dataclass(frozen=True)
class Step:
    """What one update of the weights is made from."""

    number: int  # from 1
    examples: list[Example]
    lr: float
    seed: int  # for dropout
    logged: dict[str, float] = field(default_factory=dict)  # by the objective's `prepare`


class Schedule:
    """All the steps of a run."""

    def __init__(self, config: TrainConfig, examples: Sequence[Example]) -> None:
        self.config = config
        self.examples = examples
        self.per_epoch = math.ceil(len(examples) / config.batch_size)  # an epoch's last step may be short
        self.total = config.steps or max(1, _ceil(config.epochs * self.per_epoch))
        self.warmup = _ceil(config.warmup_ratio * self.total) if config.warmup_steps is None else config.warmup_steps
        self.peak_lr = config.peak_lr

    def steps(self, after: int = 0) -> Iterator[Step]:
        size = self.config.batch_size
        order = np.arange(len(self.examples))
        for done in range(after, self.total):
            epoch, step_in_epoch = divmod(done, self.per_epoch)
            if self.config.shuffle and (step_in_epoch == 0 or done == after):
                # RandomState, because NumPy promises that its numbers never change between versions.
                order = np.random.RandomState([self.config.seed, epoch]).permutation(len(order))
            start = step_in_epoch * size
            examples = [self.examples[i] for i in order[start : start + size]]
            seed = int(np.random.SeedSequence([self.config.seed, done]).generate_state(1)[0])
            yield Step(done + 1, examples, self.lr(done + 1), seed)

    def lr(self, number: int) -> float:
        """It rises through the warm-up, and then decays. It is never zero, so no step is spent without learning."""
        if number <= self.warmup:
            return self.peak_lr * number / self.warmup
        progress = (number - 1 - self.warmup) / (self.total - self.warmup)
        if self.config.schedule == "linear":
            return self.peak_lr * (1 - progress)
        if self.config.schedule == "cosine":
            return self.peak_lr * ((1 + math.cos(math.pi * progress)) / 2)
        return float(self.peak_lr)


def _ceil(x: float) -> int:
    return math.ceil(round(x, 9))  # 0.07 * 100 is 7.000000000000001
