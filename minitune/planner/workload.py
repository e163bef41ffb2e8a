"""From the data to what the planner traces: the micro-batch sizes worth trying, and its heaviest batches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any, Self

import numpy as np

from minitune.batch import Batch, Example
from minitune.config.row_forms import ROW_FORMS
from minitune.config.settings import Config
from minitune.data.cache import Examples
from minitune.data.dataset import Dataset
from minitune.data.images.files import Image
from minitune.data.packing import ALIGN, Packing, is_token_column, pack
from minitune.data.rows.numbers import LABEL
from minitune.ops.attention import TILE
from minitune.ops.backend import FLASH, Backend
from minitune.training.schedule import Schedule

SAMPLED = 256  # examples
SIZES = (256, 512, 768, 1024, 2048, 4096, 8192, 16384)
SIZES_BETWEEN = (1536, 3072, 6144, 12288)  # on a GPU, memory often runs out between two of those
# What one more pass costs, in tokens: launches, and reading or unpacking every weight once more.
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
    supervised_tokens: int | None = None  # about how many the run will meet, if each example counts once
    images: Sequence[Image] = ()

    @classmethod
    def of(cls, schedule: Schedule, data: Dataset) -> Self:
        """The first steps, and the longest examples."""
        n_steps = max(1, SAMPLED // schedule.config.batch_size)
        steps = [step.examples for step in islice(schedule.steps(), n_steps)]
        held_out = [*_longest(data.eval), *data.eval[:SAMPLED]] if data.eval else []
        distinct = data.train.at(np.unique(data.train.places()))
        share_met = min(1, schedule.total * schedule.config.batch_size / len(distinct))
        supervised = share_met * distinct.column("supervised").sum() + data.eval.column("supervised").sum()
        sample = cls(steps, _longest(data.train), held_out, total_steps=schedule.total, images=data.images)
        return replace(sample, supervised_tokens=int(supervised))

    def with_held_out(self, example: Example) -> Self:
        return replace(self, held_out=[*self.held_out, replace(example, columns=self.held_out[0].columns)])

    @property
    def about_the_longest(self) -> str:
        """For a job that does not fit."""
        examples = [*self.longest, *self.held_out[:2]]
        longest = max((branch for example in examples for branch in example.branches), key=len)
        return (
            f"The longest example is {longest.source}, with {len(longest):,} tokens: "
            "a data.max_length below that leaves it out."
        )

    @classmethod
    def assumed(cls, config: Config) -> Self:
        """One step of examples that are as long as any may be."""
        columns = {} if config.data.weight is None else {config.data.weight: 1.0}
        form = ROW_FORMS[config.objective]
        if form == "labels":
            columns[LABEL] = 1.0
        if form == "prompts":
            prompts = [stand_in(config.data.planned_length, i, columns) for i in range(config.train.batch_size)]
            prompts = [replace(prompt, supervised=np.zeros_like(prompt.supervised)) for prompt in prompts]
            return cls([prompts], prompts[:1], is_assumed=True, total_steps=config.train.steps)
        n_branches = 2 if form == "pairs" else 1
        like = stand_in(2, 0, columns).with_branches([stand_in(2, 0, columns)] * n_branches)
        examples = [shaped_like(like, config.data.planned_length, i) for i in range(config.train.batch_size)]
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
        self._packed = cache(self._pack)
        self.heaviest = cache(self._heaviest)

    def packing(self, micro_tokens: int) -> Packing:
        return replace(self.shortcuts, micro_tokens=micro_tokens)

    def tokens_a_rank(self, batch: Batch) -> int:
        return len(batch.tokens) // self.shortcuts.context_parallel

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
        for size in sorted(size * self.shortcuts.context_parallel for size in SIZES + SIZES_BETWEEN):
            lengths = tuple(len(batch.tokens) for step in self.batches(size) for batch in step)
            by_packing[lengths] = min(size, max(lengths))  # as above, for evaluation's sake
        return sorted(set(by_packing.values()))

    def batches(self, micro_tokens: int) -> list[list[Batch]]:
        """Rank 0's, for each step. Sizes that no example fits in all pack alike, and share one copy."""
        least = min((example.n_supervised for step in self.sample.steps for example in step), default=0)
        return self._packed(max(micro_tokens, least))

    def _pack(self, micro_tokens: int) -> list[list[Batch]]:
        return [pack(step, self.packing(micro_tokens), 0, self.world_size) for step in self.sample.steps]

    def _heaviest(self, micro_tokens: int) -> list[Workload]:
        """Those that must be traced to find the peak. The first is the one whose work is reported."""
        steps = self.batches(micro_tokens)
        packing = self.packing(micro_tokens)
        accumulates = any(len(step) > 1 for step in steps)
        if self.sample.is_assumed and not self.sample.longest[0].cuts:
            n_examples = math.ceil(len(self.sample.steps[0]) * packing.context_parallel / self.world_size)
            batches = worst_cases(self.sample.longest[0], n_examples, packing, self.backend)
            return [Workload(batch, accumulates, None) for batch in batches]

        candidates = [batch for example in self.sample.longest for batch in pack([example], packing)]
        candidates += [batch for step in steps for batch in step]
        heaviest = max(candidates, key=_weight)
        held_out = max(pack(self.sample.held_out, packing), key=_weight) if self.sample.held_out else None
        if held_out is not None and _weight(held_out) <= _weight(heaviest):  # and it keeps no activations
            held_out = None
        return [Workload(heaviest, accumulates, held_out)]


def _weight(batch: Batch) -> float:
    return len(batch.tokens) + sum(batch.segments.key_lengths) / 8  # a key is far narrower than a token's activations


def _longest(examples: Examples) -> list[Example]:
    places = dict.fromkeys(int(examples.column(size).argmax()) for size in ("length", "distinct"))
    return [examples[place] for place in places]


def stand_in(length: int, token: int, columns: Mapping[str, Any], prompt: int = 0) -> Example:
    """An example that repeats one token, so that it shares no prefix with one that repeats another.

    `prompt` is how many of its first tokens no loss reads.
    """
    first_supervised = min(1 + prompt, length - 1)
    return Example(np.full(length, token, np.int32), np.arange(length) >= first_supervised, columns=columns)


def shaped_like(example: Example, length: int, number: int = 0) -> Example:
    """A stand-in with its columns, and as many branches, each of `length` tokens. Each `number` gives others."""
    n_branches = example.n_branches
    branches = [stand_in(length, number * n_branches + i, {}) for i in range(n_branches)]
    return _with_token_columns_to_fit(example.with_branches(branches))


def _with_token_columns_to_fit(example: Example) -> Example:
    branches = example.branches
    resized = {}
    for name, value in branches[0].columns.items():
        if is_token_column(value):
            resized[name] = [value.new_zeros(branch.n_supervised, *value.shape[1:]) for branch in branches]
    return example.with_columns(**resized)


def worst_cases(longest: Example, n_examples: int, packing: Packing, backend: Backend) -> list[Batch]:
    """With no data to go by: micro-batches that need as much memory as any could, on a rank with `n_examples` a step.

    The first has the most tokens, all supervised, in examples as long as `longest`.
    """
    skipped = 1 if packing.skip else 0  # an example's last token then never enters the model
    longest_tokens = len(longest) - skipped
    most_tokens = min(packing.micro_tokens // packing.align * packing.align, n_examples * longest_tokens)

    def filled_with(tokens_each: int, prompt: int) -> Batch:
        n_whole, rest = divmod(max(most_tokens, tokens_each), tokens_each)  # one that is too long goes alone
        lengths = [tokens_each] * n_whole
        if rest >= ALIGN:
            lengths.append(rest)
        examples = [stand_in(n + skipped, i, longest.columns, prompt) for i, n in enumerate(lengths)]
        (batch,) = pack(examples, replace(packing, micro_tokens=sum(lengths) + packing.align))
        return batch

    cases = [filled_with(longest_tokens, prompt=0)]
    if FLASH not in backend.fast and packing.skip and longest_tokens > TILE:  # the last tile, with every key, is full
        cases.append(filled_with(longest_tokens, prompt=longest_tokens % TILE))
    return cases
