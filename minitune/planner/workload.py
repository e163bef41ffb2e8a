"""From the data to what the planner traces: a micro-batch size worth trying, and the heaviest batch of that size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Self

from minitune.batch import Batch
from minitune.data.bins import ALIGN
from minitune.data.cache import Examples
from minitune.data.dataset import Dataset
from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.training.schedule import Schedule

SAMPLED = 256  # examples
SIZES = (256, 512, 768, 1024, 2048, 4096, 8192, 16384)
# What one more pass costs, in rows: launches, and reading or unpacking every weight once more.
PASS_COST = {"cuda": 256, "mps": 256, "cpu": 100}
ABOUT_AS_FAST = {"cuda": 1.04, "mps": 1.04, "cpu": 1.1}  # as a multiple of the least cost


@dataclass(frozen=True)
class DataSample:
    """What the planner knows of the data."""

    steps: Sequence[Sequence[Example]]
    longest: Example
    held_out: Sequence[Example] = ()

    @classmethod
    def of(cls, schedule: Schedule, data: Dataset) -> Self:
        """The first steps, and the longest examples."""
        n_steps = max(1, SAMPLED // schedule.config.batch_size)
        steps = [step.examples for step in islice(schedule.steps(), n_steps)]
        held_out = [_longest(data.eval), *data.eval[:SAMPLED]] if isinstance(data.eval, Examples) else []
        return cls(steps, _longest(data.train), held_out)


@dataclass(frozen=True)
class Workload:
    """The heaviest that a run has to do."""

    batch: Batch
    accumulates: bool  # a step has more passes than one, so gradients are there before a pass begins
    held_out: Batch | None  # None if no evaluation batch is heavier than `batch`


class Workloads:
    """The sample, packed at each micro-batch size that is asked for."""

    def __init__(self, sample: DataSample, share: bool, skip: bool, world_size: int) -> None:
        self.sample = sample
        self.share = share
        self.skip = skip
        self.world_size = world_size
        self.batches = cache(self._batches)
        self.heaviest = cache(self._heaviest)

    def packing(self, micro_tokens: int) -> Packing:
        return Packing(micro_tokens, self.share, self.skip)

    def sizes_to_try(self, device_kind: str) -> tuple[int, int, int]:
        """The smallest that is about as fast as the best, half of that, and the least worth trying."""
        costs = {}
        for size in SIZES:
            costs[size] = sum(len(b.tokens) + PASS_COST[device_kind] for step in self.batches(size) for b in step)
        low_enough = ABOUT_AS_FAST[device_kind] * min(costs.values())
        fast = next(size for size in SIZES if costs[size] <= low_enough)
        # Evaluation fills its micro-batches, so they are no larger than training's need be.
        fast = min(fast, max(len(batch.tokens) for step in self.batches(fast) for batch in step))
        least = min(fast, SIZES[0])
        half = fast // (2 * ALIGN) * ALIGN
        return fast, max(half, least), least

    def _batches(self, micro_tokens: int) -> list[list[Batch]]:
        """Rank 0's, for each step."""
        return [pack(step, self.packing(micro_tokens), 0, self.world_size) for step in self.sample.steps]

    def _heaviest(self, micro_tokens: int) -> Workload:
        steps = self.batches(micro_tokens)
        packing = self.packing(micro_tokens)
        candidates = pack([self.sample.longest], packing) + [batch for step in steps for batch in step]
        heaviest = max(candidates, key=_weight)
        held_out = max(pack(self.sample.held_out, packing), key=_weight) if self.sample.held_out else None
        if held_out is not None and _weight(held_out) <= _weight(heaviest):  # and it keeps no activations
            held_out = None
        return Workload(heaviest, any(len(step) > 1 for step in steps), held_out)


def _weight(batch: Batch) -> float:
    return len(batch.tokens) + sum(batch.segments.key_lengths) / 8  # a key is far narrower than a row


def _longest(examples: Examples) -> Example:
    return examples[int(examples.column("length").argmax())]
