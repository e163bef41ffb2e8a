"""Which examples each step takes, and at what learning rate.

Both follow from the seed and the step's number alone: never from the hardware or the micro-batch size.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from minitune.config import TrainConfig
from minitune.data.example import Example

T = TypeVar("T")
AUTO_LR = {"lora": 2e-4, "full": 2e-5}


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    examples: list[Example]
    lr: float
    seed: int  # for dropout


class Schedule:
    def __init__(self, config: TrainConfig, examples: Sequence[Example]) -> None:
        self.config, self.examples = config, examples
        self.per_epoch = math.ceil(len(examples) / config.batch_size)  # an epoch's last step may be short
        self.total = config.steps or max(1, _ceil(config.epochs * self.per_epoch))
        self.warmup = _ceil(config.warmup_ratio * self.total) if config.warmup_steps is None else config.warmup_steps
        self.peak_lr = AUTO_LR[config.method] if config.lr == "auto" else config.lr

    def steps(self, after: int = 0) -> Iterator[Step]:
        size, order = self.config.batch_size, np.arange(len(self.examples))
        for done in range(after, self.total):
            epoch, at = divmod(done, self.per_epoch)
            if (at == 0 or done == after) and self.config.shuffle:
                # RandomState, because NumPy promises that its numbers never change between versions.
                order = np.random.RandomState([self.config.seed, epoch]).permutation(len(order))
            examples = [self.examples[i] for i in order[at * size : (at + 1) * size]]
            seed = int(np.random.SeedSequence([self.config.seed, done]).generate_state(1)[0])
            yield Step(done + 1, examples, self.lr(done + 1), seed)

    def lr(self, number: int) -> float:
        """Never zero: no step, not the first or the last, is spent without learning."""
        if number <= self.warmup:
            return self.peak_lr * number / self.warmup
        progress = (number - 1 - self.warmup) / (self.total - self.warmup)
        shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak_lr * shapes[self.config.schedule]


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """The next item is made on another thread while this one is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def _ceil(x: float) -> int:
    return math.ceil(round(x, 9))  # 0.07 * 100 is 7.000000000000001
