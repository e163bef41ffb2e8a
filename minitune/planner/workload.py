"""From the data to what the planner traces: the micro-batch sizes worth trying, and its heaviest batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Self

import numpy as np

from minitune.batch import Batch
from minitune.config import Config
from minitune.config.row_forms import ROW_FORMS
from minitune.data.bins import ALIGN
from minitune.data.cache import Examples
from minitune.data.chats.rows.labels import LABEL
from minitune.data.dataset import Dataset
from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.ops.backend import Backend
from minitune.ops.fused.chunked_attention import LONG, is_long
from minitune.planner.worst_cases import shaped_like, stand_in, worst_cases
from minitune.training.schedule import Schedule

SAMPLED = 256  # examples
SIZES = (256, 512, 768, 1024, 2048, 4096, 8192, 16384)
SIZES_BETWEEN = (1536, 3072, 6144, 12288)  # on a card, memory often runs out between two of those
# What one more pass costs, in rows: launches, and reading or unpacking every weight once more.
PASS_COST = {"cuda": 256, "mps": 256, "cpu": 100}
ABOUT_AS_FAST = {"cuda": 1.04, "mps": 1.04, "cpu": 1.1}  # as a multiple of the least cost


@dataclass(frozen=True)
class DataSample:
    """What the planner knows of the data."""

    steps: Sequence[Sequence[Example]]
    longest: Sequence[Example]  # by all its tokens, and by those that are left if its branches share
    held_out: Sequence[Example] = ()
    is_assumed: bool = False  # there is no data, so the plan must hold for any
    total_steps: int | None = None  # of the run, if that is known

    @classmethod
    def of(cls, schedule: Schedule, data: Dataset) -> Self:
        """The first steps, and the longest examples."""
        n_steps = max(1, SAMPLED // schedule.config.batch_size)
        steps = [step.examples for step in islice(schedule.steps(), n_steps)]
        held_out = [*_longest(data.eval), *data.eval[:SAMPLED]] if isinstance(data.eval, Examples) else []
        return cls(steps, _longest(data.train), held_out, total_steps=schedule.total)

    @classmethod
    def assumed(cls, config: Config) -> Self:
        """One step of examples that are as long as any may be."""
        columns = {} if config.data.weight is None else {config.data.weight: 1.0}
        form = ROW_FORMS[config.train.objective]
        if form == "labels":
            columns[LABEL] = 1.0
        if form == "prompts":
            prompts = [stand_in(config.data.max_length, i, columns) for i in range(config.train.batch_size)]
            prompts = [replace(prompt, supervised=np.zeros_like(prompt.supervised)) for prompt in prompts]
            return cls([prompts], prompts[:1], is_assumed=True, total_steps=config.train.steps)
        n_branches = 2 if form == "pairs" else 1
        like = stand_in(2, 0, columns).with_branches([stand_in(2, 0, columns)] * n_branches)
        examples = [shaped_like(like, config.data.max_length, i) for i in range(config.train.batch_size)]
        return cls([examples], examples[:1], is_assumed=True, total_steps=config.train.steps)


@dataclass(frozen=True)
class Workload:
    """A micro-batch that may be the heaviest of a run."""

    batch: Batch
    accumulates: bool  # a step has more passes than one, so gradients are there before a pass begins
    held_out: Batch | None  # None if no evaluation batch is heavier than `batch`


class Workloads:
    """The sample, packed at each micro-batch size that is asked for."""

    def __init__(self, sample: DataSample, shortcuts: Packing, backend: Backend, world_size: int) -> None:
        self.sample = sample
        self.shortcuts = shortcuts
        self.backend = backend
        self.world_size = world_size
        self.batches = cache(self._batches)
        self.heaviest = cache(self._heaviest)

    def packing(self, micro_tokens: int) -> Packing:
        return replace(self.shortcuts, micro_tokens=micro_tokens)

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

    def distinct_sizes(self) -> list[int]:
        """One for each way in which the sample packs, the smallest first."""
        by_packing = {}
        for size in sorted(SIZES + SIZES_BETWEEN):
            rows = tuple(len(batch.tokens) for step in self.batches(size) for batch in step)
            by_packing[rows] = min(size, max(rows))  # as above, for evaluation's sake
        return sorted(set(by_packing.values()))

    def _batches(self, micro_tokens: int) -> list[list[Batch]]:
        """Rank 0's, for each step."""
        return [pack(step, self.packing(micro_tokens), 0, self.world_size) for step in self.sample.steps]

    def _heaviest(self, micro_tokens: int) -> list[Workload]:
        """Those that must be traced to find the peak. The first is the one whose work is reported."""
        steps = self.batches(micro_tokens)
        packing = self.packing(micro_tokens)
        accumulates = any(len(step) > 1 for step in steps)
        if self.sample.is_assumed and not self.sample.longest[0].cuts:
            n_examples = math.ceil(len(self.sample.steps[0]) / self.world_size)
            batches = worst_cases(self.sample.longest[0], n_examples, packing, self.backend)
            return [Workload(batch, accumulates, None) for batch in batches]

        candidates = [batch for example in self.sample.longest for batch in pack([example], packing)]
        candidates += [batch for step in steps for batch in step]
        heaviest = max(candidates, key=_weight)
        held_out = max(pack(self.sample.held_out, packing), key=_weight) if self.sample.held_out else None
        if held_out is not None and _weight(held_out) <= _weight(heaviest):  # and it keeps no activations
            held_out = None
        workloads = [Workload(heaviest, accumulates, held_out)]

        # Long segments keep no masks, so a batch of shorter ones can need more memory with fewer rows.
        if self.backend.builds_masks and is_long(heaviest.segments):
            most_masked = max(candidates, key=_mask_entries)
            if _mask_entries(most_masked) > _mask_entries(heaviest):
                workloads.append(Workload(most_masked, accumulates, None))
        return workloads


def _weight(batch: Batch) -> float:
    return len(batch.tokens) + sum(batch.segments.key_lengths) / 8  # a key is far narrower than a row


def _mask_entries(batch: Batch) -> int:
    """The most that a block may keep for backward."""
    lengths = zip(batch.segments.query_lengths, batch.segments.key_lengths, strict=True)
    return sum(queries * keys for queries, keys in lengths if keys <= LONG)


def _longest(examples: Examples) -> list[Example]:
    places = dict.fromkeys(int(examples.column(size).argmax()) for size in ("length", "distinct"))
    return [examples[place] for place in places]
