"""Settling the layout's `auto`s before any weight is fetched: the first rung of a fixed ladder that fits.

    every activation kept  ->  some or all blocks recomputed  ->  the same, sharded
                           ->  activations on the host        ->  shards on the host too

Each rung is tried at the fastest micro-batch and at a smaller one. A setting that is not `auto` holds on every rung.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from minitune.checks.patches import find_patches
from minitune.config import Config
from minitune.config.settings import size_in_bytes
from minitune.data.packing import Packing
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, first_line, notice
from minitune.hardware import Hardware
from minitune.io.startup import paused_gc
from minitune.models.decoder import Decoder
from minitune.models.outside import is_ours
from minitune.planner.layout import Layout
from minitune.planner.rehearsal import isolated_copy
from minitune.planner.trace import Trace, trace
from minitune.planner.workload import DataSample, Workloads
from minitune.training.objective import Objective

GIB = 2**30


@dataclass(frozen=True)
class Plan:
    """A layout, and what a step costs under it."""

    layout: Layout
    packing: Packing
    trace: Trace
    peak_bytes: int
    budget: int
    problem: str | None  # why it does not fit
    flops_per_token: int
    keeps_start: bool  # a copy of the trained weights, for `as_started`
    is_traced: bool = True


class Planner:
    """Finds the fastest layout that fits, by tracing a step under one layout after another."""

    def __init__(
        self,
        config: Config,
        model: Decoder,
        sample: DataSample,
        hardware: Hardware,
        ranks: Ranks,
        objective: Objective,
        is_forked: bool = False,
    ) -> None:
        """`is_forked` says that the objective is not one of ours, so anything may happen in it."""
        self.config = config.train
        self.model = model
        self.hardware = hardware
        self.ranks = ranks
        self.objective = objective
        self.is_forked = is_forked
        # Adapters are cheap to copy. Other weights are copied only if the trace sees `as_started` called.
        self.keeps_start = is_forked and model.trains_only_adapters
        self.layers = len(model.blocks)
        self.budget = self._budget()
        share = model.has_shortcuts and config.train.share_prefix
        self.workloads = Workloads(sample, share, model.has_shortcuts, model.backend, ranks.world_size)
        self.traces = cache(self._traces)

    @paused_gc()  # the first trace imports much of torch
    def plan(self) -> Plan:
        if self.config.debug:
            return self._untraced()
        if self.is_forked:
            try:
                self.objective = isolated_copy(self.objective)
                return self._first_that_fits()
            except UserError:
                raise
            except Exception as error:
                _say_untraceable("objective", error, "The layout is planned for the usual one")
                self.objective = Objective()
                self.keeps_start = True
                self.traces.cache_clear()
        try:
            return self._first_that_fits()
        except Exception as error:
            is_forked = not is_ours(type(self.model.spec)) or self.model.backend.edited or find_patches()
            if not is_forked or isinstance(error, UserError):
                raise
            _say_untraceable("model", error, "Each layout setting that is auto takes its fastest value")
            return self._untraced()

    def _budget(self) -> int:
        if self.config.memory != "auto":
            return size_in_bytes(self.config.memory)
        if self.hardware.kind == "cuda":  # the rest is for the CUDA context and fragmentation
            return int(0.95 * self.hardware.memory - GIB)
        return int(0.8 * self.hardware.memory)  # and here for Python and other programs

    def _first_that_fits(self) -> Plan:
        """Or else the leanest."""
        *rungs, leanest = self._ladder()
        for layout in rungs:
            if self._is_hopeless(layout):
                continue
            plan = self._judge(layout)
            if not plan.problem:
                return plan
        return self._judge(leanest)

    def _untraced(self) -> Plan:
        layout = self._ladder()[0]
        packing = self.workloads.packing(layout.micro_tokens)
        nothing = Trace((Counter(),), 0, 0, 0)
        return Plan(layout, packing, nothing, 0, self.budget, None, 0, keeps_start=self.is_forked, is_traced=False)

    def _ladder(self) -> list[Layout]:
        if isinstance(self.config.micro_tokens, int):
            fast = small = least = self.config.micro_tokens
        else:
            fast, small, least = self.workloads.sizes_to_try(self.hardware.kind)
        several = self.ranks.world_size > 1

        rungs = []
        for shard in (False, several):
            for recomputed in (0, self.layers):
                rungs += [Layout(size, recomputed, shard, "none") for size in (fast, small)]
        if self.hardware.kind == "cuda":  # elsewhere, the device's memory is the host's
            rungs += [Layout(size, self.layers, several, "activations") for size in (fast, small, least)]
            if self.config.shard != "none":
                rungs += [Layout(size, self.layers, True, "all") for size in (fast, small)]
        rungs.append(replace(rungs[-1], micro_tokens=least))
        return list(dict.fromkeys(self._as_configured(rung) for rung in rungs))

    def _as_configured(self, rung: Layout) -> Layout:
        config = self.config
        offload = rung.offload if config.offload == "auto" else config.offload

        recomputed = rung.recomputed
        if config.recompute == "none":
            recomputed = 0
        elif config.recompute == "all" or offload == "activations":  # only a recomputed block has any to offload
            recomputed = self.layers

        shard = rung.shard and self.ranks.world_size > 1 if config.shard == "auto" else config.shard == "all"
        return Layout(rung.micro_tokens, recomputed, shard or offload == "all", offload)

    def _is_hopeless(self, layout: Layout) -> bool:
        """The weights and the blocks' inputs alone are too much, so there is no need to trace it."""
        if layout.offload == "all":
            return False
        model = self.model
        weights = sum(x.nbytes for block in model.blocks for x in (*block.parameters(), *block.buffers()))
        needed = weights / (self.ranks.world_size if layout.shard else 1)
        if layout.offload == "none":
            rows = len(self.workloads.heaviest(layout.micro_tokens)[0].batch.tokens)
            needed += self.layers * rows * model.spec.hidden * model.dtype.itemsize
        return needed > self.budget

    def _traces(self, layout: Layout) -> list[Trace]:
        return [
            trace(self.model, self.objective, self.config, layout, workload, self.ranks, self.keeps_start)
            for workload in self.workloads.heaviest(layout.micro_tokens)
        ]

    def _judge(self, layout: Layout) -> Plan:
        traces = self.traces(layout)
        if layout.recomputed and layout.offload == "none" and self.config.recompute == "auto":
            traces, layout = self._recomputing_least(traces, layout)

        found = replace(max(traces, key=self._peak), host_bytes=max(one.host_bytes for one in traces))
        peak = self._peak(found)
        problem = None
        if peak > self.budget:
            problem = (
                f"a step needs {peak / GIB:.2f} GiB on each device, and train.memory is {self.budget / GIB:.2f} GiB"
            )
        elif found.host_bytes > 0.9 * (self.hardware.host_memory or math.inf):
            problem = f"offloading needs {found.host_bytes / GIB:.1f} GiB of RAM a device, which is more than there is"

        segments = self.workloads.heaviest(layout.micro_tokens)[0].batch.segments
        flops = traces[0].flops + self._attention_flops(segments.query_lengths, segments.key_lengths, layout)
        flops_per_token = flops // sum(segments.key_lengths)
        packing = self.workloads.packing(layout.micro_tokens)
        keeps_start = self.keeps_start or found.uses_start
        return Plan(layout, packing, found, peak, self.budget, problem, flops_per_token, keeps_start)

    def _recomputing_least(self, traces: list[Trace], layout: Layout) -> tuple[list[Trace], Layout]:
        """From the peak with none recomputed, each block that is takes off what it would have kept."""
        if max(map(self._peak, traces)) > self.budget:
            return traces, layout
        pairs = list(zip(traces, self.traces(replace(layout, recomputed=0)), strict=True))
        count = max(math.ceil((self._peak(kept) - self.budget) / _saving(found, kept)) for found, kept in pairs)
        if not 0 < count < self.layers:
            return traces, layout

        between = []
        for found, kept in pairs:
            lower_peak = kept.at_peak - Counter(activations=count * _saving(found, kept))
            flops = kept.flops + (found.flops - kept.flops) * count // self.layers
            between.append(replace(found, peaks=(*found.peaks, lower_peak), flops=flops))
        return between, replace(layout, recomputed=count)

    def _peak(self, found: Trace) -> int:
        if self.hardware.kind == "cuda":
            return found.at_peak.total()
        return found.at_peak.total() + found.host_bytes

    def _attention_flops(self, query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], layout: Layout) -> int:
        """A trace cannot see the offsets. Each pair of a query and a key has 2 products forward, and 4 backward."""
        pairs = 0
        for queries, keys in zip(query_lengths, key_lengths, strict=True):
            pairs += queries * (2 * keys - queries + 1) // 2
        products = 6 * self.layers + 2 * layout.recomputed
        return 2 * pairs * self.model.spec.heads * self.model.spec.head_dim * products


def _saving(all_recomputed: Trace, all_kept: Trace) -> int:
    """The bytes that recomputing one block saves."""
    return max(1, all_kept.kept_by_block - all_recomputed.kept_by_block)


def _say_untraceable(what: str, error: Exception, consequence: str) -> None:
    notice(
        f"The planner cannot trace this {what} on tensors with no values ({type(error).__name__}: "
        f"{first_line(error)}). {consequence}, so the run may need more memory than there is."
    )
