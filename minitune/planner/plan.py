"""Settling the layout's `auto`s before any weight is fetched: the first rung of a fixed ladder that fits.

    every activation kept  ->  some or all blocks recomputed  ->  the same, sharded
                           ->  activations on the host        ->  shards on the host too

Each rung is tried at the fastest micro-batch and at a smaller one. A setting that is not `auto` holds on every rung.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Self

from minitune.batch import Batch
from minitune.config import Config
from minitune.config.settings import size_in_bytes
from minitune.data.cache import Examples
from minitune.data.dataset import Dataset
from minitune.data.example import Example
from minitune.data.packing import ALIGN, Packing, collate, pack
from minitune.distributed.ranks import Ranks
from minitune.hardware import Hardware
from minitune.io.startup import paused_gc
from minitune.models.decoder import Decoder
from minitune.planner.layout import Layout
from minitune.planner.trace import Trace, Workload, trace
from minitune.training.schedule import Schedule

SIZES = (256, 512, 768, 1024, 2048, 4096, 8192, 16384)
# What one more pass costs, in rows: launches, and reading or unpacking every weight once more. And how much more
# than the least cost still counts as about as fast.
PASS_COST, ABOUT_AS_FAST = {"cuda": 256, "mps": 256, "cpu": 100}, {"cuda": 1.04, "mps": 1.04, "cpu": 1.1}
SAMPLED = 256  # examples
GIB = 2**30
LEANEST = {("shard", "all"), ("offload", "all"), ("recompute", "all"), ("kernels", "triton")}  # auto is no leaner


@dataclass(frozen=True)
class DataSample:
    """What the planner knows of the data."""

    steps: Sequence[Sequence[Example]]
    longest: Example
    held_out: Sequence[Example] = ()

    @classmethod
    def of(cls, schedule: Schedule, data: Dataset) -> Self:
        """The first steps, and the longest examples."""
        steps = [step.examples for step in islice(schedule.steps(), max(1, SAMPLED // schedule.config.batch_size))]
        held_out = [_longest(data.eval), *data.eval[:SAMPLED]] if isinstance(data.eval, Examples) else []
        return cls(steps, _longest(data.train), held_out)


def _longest(examples: Examples) -> Example:
    return examples[int(examples.column("length").argmax())]


@dataclass(frozen=True)
class Plan:
    layout: Layout
    packing: Packing
    trace: Trace
    peak_bytes: int
    budget: int
    problem: str | None  # why it does not fit
    flops_per_token: int


class Planner:
    def __init__(self, config: Config, model: Decoder, sample: DataSample, hardware: Hardware, ranks: Ranks) -> None:
        self.config, self.model, self.sample, self.hardware, self.ranks = config.train, model, sample, hardware, ranks
        self.pass_cost = PASS_COST[hardware.kind]
        self.layers = len(model.blocks)
        self.batches, self.work, self.trace = cache(self._batches), cache(self._work), cache(self._trace)
        if self.config.memory != "auto":
            self.budget = size_in_bytes(self.config.memory)
        else:  # the rest is for the CUDA context and fragmentation, or for Python and other programs
            self.budget = int(0.95 * hardware.memory - GIB if hardware.kind == "cuda" else 0.8 * hardware.memory)

    @paused_gc()  # the first trace imports much of torch
    def plan(self) -> Plan:
        """The first that fits, or else the leanest."""
        rungs = list(dict.fromkeys(self._ladder()))
        for layout in rungs[:-1]:
            if not self._is_hopeless(layout) and not (plan := self._judge(layout)).problem:
                return plan
        return self._judge(rungs[-1])

    def _is_hopeless(self, layout: Layout) -> bool:
        """The weights and the blocks' inputs alone are too much, so there is no need to trace it."""
        model, rows = self.model, len(self.work(layout.micro_tokens).batch.tokens)
        weights = sum(x.nbytes for block in model.blocks for x in (*block.parameters(), *block.buffers()))
        inputs = self.layers * rows * model.spec.hidden * model.dtype.itemsize
        kept = {"none": inputs, "activations": 0}.get(layout.offload)
        return kept is not None and kept + weights / (self.ranks.world_size if layout.shard else 1) > self.budget

    def _ladder(self) -> Iterator[Layout]:
        config, several = self.config, self.ranks.world_size > 1
        fast, small, least = self._micro_batches()
        rungs = [
            Layout(size, recomputed, shard, "none")
            for shard in (False, several)
            for recomputed in (0, self.layers)
            for size in (fast, small)
        ]
        if self.hardware.kind == "cuda":  # elsewhere, the device's memory is the host's
            rungs += [Layout(size, self.layers, several, "activations") for size in (fast, small, least)]
            rungs += [Layout(size, self.layers, True, "all") for size in (fast, small)] * (config.shard != "none")
        for rung in (*rungs, replace(rungs[-1], micro_tokens=least)):
            offload = rung.offload if config.offload == "auto" else config.offload
            recomputed = {"none": 0, "all": self.layers}.get(config.recompute, rung.recomputed)
            if config.recompute == "auto" and offload == "activations":  # only a recomputed block has any to offload
                recomputed = self.layers
            shard = offload == "all" or {"none": False, "all": True}.get(config.shard, rung.shard and several)
            yield Layout(rung.micro_tokens, recomputed, shard, offload)

    def _micro_batches(self) -> tuple[int, int, int]:
        """The smallest that is about as fast as the best, half of that, and the least worth trying."""
        if isinstance(self.config.micro_tokens, int):
            return (self.config.micro_tokens,) * 3
        costs = {
            size: sum(len(b.tokens) + self.pass_cost for step in self.batches(size) for b in step) for size in SIZES
        }
        enough = ABOUT_AS_FAST[self.hardware.kind] * min(costs.values())
        fast = next(size for size in SIZES if costs[size] <= enough)
        # Evaluation fills its micro-batches, so they are no larger than training's need be.
        fast = min(fast, max(len(batch.tokens) for step in self.batches(fast) for batch in step))
        return fast, max(fast // (2 * ALIGN) * ALIGN, min(fast, SIZES[0])), min(fast, SIZES[0])

    def _packing(self, micro_tokens: int) -> Packing:
        return Packing(micro_tokens, self.model.has_shortcuts and self.config.share_prefix, self.model.has_shortcuts)

    def _batches(self, micro_tokens: int) -> list[list[Batch]]:
        return [pack(step, self._packing(micro_tokens), 0, self.ranks.world_size) for step in self.sample.steps]

    def _work(self, micro_tokens: int) -> Workload:
        def weight(batch: Batch) -> float:
            return len(batch.tokens) + sum(batch.segments.key_lengths) / 8  # a key is far narrower than a row

        steps, how = self.batches(micro_tokens), self._packing(micro_tokens)
        heaviest = max(collate({0: self.sample.longest}, how), *(batch for step in steps for batch in step), key=weight)
        held_out = max(pack(self.sample.held_out, how), key=weight) if self.sample.held_out else None
        lighter = held_out is None or weight(held_out) <= weight(heaviest)  # and it keeps no activations
        return Workload(heaviest, any(len(step) > 1 for step in steps), None if lighter else held_out)

    def _trace(self, layout: Layout) -> Trace:
        return trace(self.model, self.config, layout, self.work(layout.micro_tokens), self.ranks)

    def _judge(self, layout: Layout) -> Plan:
        found = self.trace(layout)
        if layout.recomputed and layout.offload == "none" and self.config.recompute == "auto":
            found, layout = self._recomputing_least(found, layout)
        peak, problem = self._peak(found), None
        if peak > self.budget:
            problem = (
                f"a step needs {peak / GIB:.2f} GiB on each device, and train.memory is {self.budget / GIB:.2f} GiB"
            )
        elif found.host_bytes > 0.9 * (self.hardware.host_memory or math.inf):
            problem = f"offloading needs {found.host_bytes / GIB:.1f} GiB of RAM a device, which is more than there is"
        batch = self.work(layout.micro_tokens).batch
        flops = (found.flops + self._attention_flops(batch, layout)) // sum(batch.segments.key_lengths)
        return Plan(layout, self._packing(layout.micro_tokens), found, peak, self.budget, problem, flops)

    def _recomputing_least(self, found: Trace, layout: Layout) -> tuple[Trace, Layout]:
        """From the peak with none recomputed, each block that is takes off what it would have kept."""
        if self._peak(found) > self.budget:
            return found, layout
        kept = self.trace(replace(layout, recomputed=0))
        saving = max(1, kept.kept_by_block - found.kept_by_block)
        count = math.ceil((self._peak(kept) - self.budget) / saving)
        if not 0 < count < self.layers:
            return found, layout
        lower = kept.at_peak - Counter(activations=count * saving)
        flops = kept.flops + (found.flops - kept.flops) * count // self.layers
        return replace(found, peaks=(*found.peaks, lower), flops=flops), replace(layout, recomputed=count)

    def _peak(self, found: Trace) -> int:
        return found.at_peak.total() + (0 if self.hardware.kind == "cuda" else found.host_bytes)

    def _attention_flops(self, batch: Batch, layout: Layout) -> int:
        """A trace cannot see the offsets. Each pair of a query and a key has 2 products forward, and 4 backward."""
        lengths = zip(batch.segments.query_lengths, batch.segments.key_lengths, strict=True)
        pairs, spec = sum(queries * (2 * keys - queries + 1) // 2 for queries, keys in lengths), self.model.spec
        return 2 * pairs * spec.heads * spec.head_dim * (6 * self.layers + 2 * layout.recomputed)


def what_to_lower(config: Config, nf4: bool, at_peak: dict[str, int]) -> str:
    """The settings that would shrink the largest part of the peak."""
    train, trained = config.train, at_peak.get("optimizer", 0) + at_peak.get("gradients", 0)
    passing = sum(at_peak.get(part, 0) for part in ("activations", "backward", "attention's scratch"))
    fixed = [
        key for key in ("shard", "offload", "micro_tokens", "recompute", "kernels") if getattr(train, key) != "auto"
    ]
    fixes = [f"leave train.{key} at auto" for key in fixed if (key, getattr(train, key)) not in LEANEST]
    if passing > sum(at_peak.values()) / 4:
        fixes.append("lower data.max_length")
    if train.method == "full":
        fixes += ["set train.optimizer=adamw8bit"] * (train.optimizer == "adamw") + ["set train.method=lora"]
    else:
        fixes += ["set model.quantize=nf4"] * (not nf4) + ["lower lora.rank"] * (trained > sum(at_peak.values()) / 10)
    return f"To fit, {', '.join([*fixes, 'use more or larger devices'])}, or choose a smaller model."
