"""Which examples each step takes, and at what learning rate.

Both follow from the seed and the step's number alone: never from the hardware or the micro-batch size.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minitune.config import TrainConfig


class Step(NamedTuple):
    """What one update of the weights is made from."""

    number: int  # from 1
    examples: list[Any]
    lr: float


class Schedule:
    """All the steps of a run. It only picks from `examples`, so those may as well be rows."""

    def __init__(self, config: TrainConfig, examples: Sequence[Any]) -> None:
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
            yield Step(done + 1, examples, self.lr(done + 1))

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


def seed_from(*numbers: int) -> int:
    """Each step's random numbers follow from `train.seed` and its own number, so a checkpoint needs no random state."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _ceil(x: float) -> int:
    return math.ceil(round(x, 9))  # 0.07 * 100 is 7.000000000000001
