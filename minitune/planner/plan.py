"""Settling the layout's `auto`s before any weight is fetched.

On a GPU, it is the layout with the shortest estimated time among those that fit. A CPU's rates are not known, so
there it is the simplest that fits. Either way, whether a layout fits is decided by tracing it.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from statistics import median_high
from typing import Any, Self

from minitune.checks.patches import find_patches
from minitune.config import Config
from minitune.config.objectives import GrpoConfig
from minitune.config.settings import TrainConfig, size_in_bytes
from minitune.data.packing import Packing
from minitune.distributed.context_parallel import check_context_parallel
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, first_line, logger
from minitune.frozen.models import FrozenModels
from minitune.hardware import GIB, Hardware
from minitune.io.process import paused_gc
from minitune.models.decoder import Decoder
from minitune.models.forks import is_ours
from minitune.ops.edits import edited_ops
from minitune.planner.depth import stand_ins
from minitune.planner.dry_run import dry_run, isolated_copy
from minitune.planner.estimate import Estimator
from minitune.planner.fakes import fake_mesh
from minitune.planner.frozen_memory import FrozenMemory, StandInTeacher, plan_frozen
from minitune.planner.gpus import rates_of
from minitune.planner.layout import Layout, candidate_layouts
from minitune.planner.memory_tracker import HOST
from minitune.planner.sampling import SamplingJob, SamplingPlan, plan_sampling
from minitune.planner.timeline import Trace
from minitune.planner.trace import Tracer
from minitune.planner.work import Work
from minitune.planner.workload import DataSample, Workload, Workloads
from minitune.training.objective import Objective
from minitune.training.objectives import choose_objective

MOST_PREFILL = 2**14  # tokens in a pass. More would be no faster, and would take memory from the KV cache.
PREFILL_SHARE = 0.25  # of the spare memory, where no trace tells what a pass takes
AS_FAST = 1.02  # an estimate cannot tell layouts apart that are this close, so the simpler and smaller one wins


@dataclass(frozen=True)
class Plan:
    """A layout, and what a step costs under it."""

    layout: Layout
    packing: Packing
    trace: Trace
    peak_bytes: int
    budget: int
    problem: str | None  # why it does not fit
    keeps_start: bool  # a copy of the trained weights, for `as_started`
    is_traced: bool = True
    host_bytes: int = 0
    # The heaviest pass.
    tokens: int = 0  # with every branch in full
    tokens_a_rank: int = 0  # those that a device computes
    work: Work = field(default_factory=Work)
    launches_a_block: int = 0  # the median
    sampling: SamplingPlan | None = None  # if each step samples
    advice: str = ""  # on what would keep the weights on the GPUs
    frozen: FrozenMemory = field(default_factory=FrozenMemory)

    @property
    def frozen_bytes(self) -> int:
        return self.frozen.beside.total()

    @property
    def at_peak(self) -> Counter[str]:
        """The bytes on the device at its fullest: in a training pass, or while sampling."""
        if self.sampling is None:
            return self.trace.at_peak
        return max(self.trace.at_peak, _on_device(self.trace.at_rest) + self.sampling.parts, key=Counter.total)

    @property
    def prefill_tokens(self) -> int:
        return min(self.tokens_a_rank or self.layout.micro_tokens, MOST_PREFILL)

    def sampling_memory(self, in_use: int) -> int:
        """What the budget has for the sampler, beside the bytes that are `in_use` and a prefill's activations."""
        spare = max(0, self.budget - in_use)
        if not self.is_traced:
            return int((1 - PREFILL_SHARE) * spare)
        return max(0, spare - self.trace.forward_bytes * self.prefill_tokens // self.tokens_a_rank)

    def with_micro_tokens(self, micro_tokens: int) -> Self:
        layout = replace(self.layout, micro_tokens=micro_tokens)
        return replace(self, layout=layout, packing=replace(self.packing, micro_tokens=micro_tokens))

    @property
    def flops_per_token(self) -> int:
        return int(self.work.flops) * self.packing.context_parallel // max(self.tokens, 1)


class Planner:
    """Finds the fastest layout that fits, and traces as few as it can."""

    def __init__(
        self,
        config: Config,
        model: Decoder,
        sample: DataSample,
        hardware: Hardware,
        ranks: Ranks,
        objective: Objective,
        is_forked: bool = False,
        frozen: FrozenModels | None = None,
    ) -> None:
        """`is_forked` says that the objective is not one of ours, so anything may happen in it."""
        self.settings = config
        self.config = config.train
        self.model = model
        self.hardware = hardware
        self.ranks = ranks
        self.objective = objective
        self.is_forked = is_forked
        self.frozen = frozen or FrozenModels()
        self.frozen_memory = FrozenMemory()
        # Adapters are cheap to copy. Other weights are copied only if the trace sees `as_started` called.
        self.keeps_start = is_forked and model.trains_only_adapters
        self.goes_by_time = hardware.kind == "cuda"
        self.layers = len(model.blocks)
        self.budget = budget_of(config.train, hardware)
        check_context_parallel(config.train.context_parallel, ranks.world_size, model.spec, config.model.name)
        shortcuts = replace(shortcuts_of(model, config.train), context_parallel=config.train.context_parallel)
        self.workloads = Workloads(sample, shortcuts, model.backend, ranks.world_size)
        self.meshes = ExitStack()
        self._forget_traces()

    @paused_gc()  # the first trace imports much of torch
    def plan(self) -> Plan:
        if not self.config.debug:
            self.frozen_memory = plan_frozen(self.frozen, self.model, self.workloads.sample, self.settings)
        plan = replace(self._plan_training(), frozen=self.frozen_memory)
        if plan.frozen.teachers_phase > self.budget:
            needed = plan.frozen.teachers_phase / GIB
            problem = f"the teacher alone needs {needed:.2f} GiB, and train.memory is {self.budget / GIB:.2f} GiB"
            return replace(plan, problem=problem)
        return plan

    def _plan_training(self) -> Plan:
        if self.is_forked and self.config.debug:  # then it meets only real tensors
            self.objective = choose_objective(self.settings, None)
        if self.config.debug or not self.is_forked:
            self._dry_run()
        if self.config.debug:
            return self._untraced()
        if self.is_forked:
            unprepared = self.workloads
            try:
                self.objective = isolated_copy(self.objective)
                self._dry_run()
                return self._choose()
            except UserError:
                raise
            except Exception as error:
                _warn_untraceable("objective", error, "The layout is planned for the usual one")
                self.objective = choose_objective(self.settings, None)
                self.workloads = unprepared
                self._dry_run()
                self.keeps_start = True
                self._forget_traces()
        try:
            return self._choose()
        except Exception as error:
            is_forked = not is_ours(type(self.model.spec)) or edited_ops() or find_patches()
            if not is_forked or isinstance(error, UserError):
                raise
            _warn_untraceable("model", error, "Each layout setting that is auto takes its fastest value")
            return self._untraced()

    def _dry_run(self) -> None:
        """Runs the objective's `prepare` stage, if it has one."""
        workloads = self.workloads
        teacher = self.frozen.teacher and StandInTeacher(self.frozen.teacher)
        self.objective, sample, needs_start = dry_run(self.objective, workloads.sample, self.settings, teacher)
        self.keeps_start |= needs_start
        self.workloads = Workloads(sample, workloads.shortcuts, workloads.backend, workloads.world_size)
        self._forget_traces()

    # Choosing.

    def _choose(self) -> Plan:
        """If none fits, it is the leanest."""
        layouts = self._candidates(self.goes_by_time)
        distinct = list(dict.fromkeys(layouts))
        with self.meshes:
            if not self.goes_by_time or len(distinct) == 1:
                return self._first_that_fits(distinct) or self._judge(layouts[-1])
            # With the weights on the host, speed depends on a machine that the estimate knows nothing of.
            usual = [layout for layout in distinct if layout.offload != "all"]
            last_resorts = [layout for layout in distinct if layout.offload == "all"]
            plan = self._fastest_that_fits(usual)
            if plan is None:
                plan = self._fastest_that_fits(last_resorts) or self._judge(layouts[-1])
                if usual and not plan.problem:
                    plan = replace(plan, advice=self._how_to_stay_on_the_gpus(usual))
            return plan

    def _how_to_stay_on_the_gpus(self, layouts: list[Layout]) -> str:
        """A smaller optimizer or adapter may be all that the leanest of them lacks."""
        smallest = min(layout.micro_tokens for layout in layouts)
        leanest = self._judge(replace(layouts[-1], micro_tokens=smallest))
        optimizer, gradients = leanest.at_peak["optimizer"], leanest.at_peak["gradients"]
        savings = {}
        if self.config.optimizer == "adamw":
            savings["train.optimizer=adamw8bit"] = optimizer * 3 / 4
        if self.config.method == "lora" and not self.settings.model.adapter and self.settings.lora.rank > 1:
            savings[f"lora.rank={self.settings.lora.rank // 2}"] = (optimizer + gradients) / 2
        excess = leanest.peak_bytes - self.budget
        enough = [setting for setting, saving in savings.items() if saving >= excess > 0]
        if not enough:
            return ""
        return (
            f"The weights are in RAM, which is slow, for want of {excess / GIB:.2f} GiB on each device. "
            f"With {' or '.join(enough)}, they should stay on the GPUs."
        )

    def _candidates(self, at_every_size: bool) -> list[Layout]:
        if isinstance(self.config.micro_tokens, int):
            sizes = [self.config.micro_tokens]
            least = self.config.micro_tokens
        elif at_every_size:
            sizes = self.workloads.distinct_sizes()
            least = sizes[0]
        else:
            *sizes, least = self.workloads.sizes_to_try(self.hardware.kind)
        can_offload = self.hardware.kind == "cuda"  # elsewhere, the device's memory is the host's
        return candidate_layouts(self.config, sizes, least, self.layers, self.ranks.world_size, can_offload)

    def _first_that_fits(self, layouts: Iterable[Layout]) -> Plan | None:
        plans = (self._judge(layout) for layout in layouts if not self._is_hopeless(layout))
        return next((plan for plan in plans if not plan.problem), None)

    def _is_hopeless(self, layout: Layout) -> bool:
        """The weights and the blocks' inputs alone are too much, so there is no need to trace it."""
        if layout.offload == "all":
            return False
        needed = self.estimator.block_bytes / (self.ranks.world_size if layout.shard else 1)
        if layout.offload == "none":
            rows = self.workloads.tokens_a_rank(self.workloads.heaviest(layout.micro_tokens)[0].batch)
            needed += self.layers * rows * self.estimator.token_bytes
        return needed > self.budget

    def _fastest_that_fits(self, layouts: Iterable[Layout]) -> Plan | None:
        """Each layout starts with the time that it would take at best. The most promising is traced, until one wins."""
        seconds = {}
        for layout in layouts:
            at_best = self._at_best(layout)
            if at_best:
                seconds[layout] = self.estimator.seconds_a_step(at_best)

        plans: dict[Layout, Plan] = {}
        while seconds:
            fast_enough = AS_FAST * min(seconds.values())
            layout = next(layout for layout in seconds if seconds[layout] <= fast_enough)
            if layout in plans:
                return plans[layout]
            plan = plans[layout] = self._judge(layout)
            if plan.problem:
                seconds = {other: time for other, time in seconds.items() if not other.needs_as_much_as(layout)}
            else:
                seconds[layout] = self.estimator.seconds_a_step(plan.layout)
        return None

    def _at_best(self, layout: Layout) -> Layout | None:
        """With the fewest recomputed blocks that might fit, or None if it cannot."""
        counts = range(1, self.layers + 1) if self._may_recompute_fewer(layout) else [layout.recomputed]
        layouts = (replace(layout, recomputed=count) for count in counts)
        return next((one for one in layouts if self.estimator.least_bytes(one) <= self.budget), None)

    def _may_recompute_fewer(self, layout: Layout) -> bool:
        return layout.recomputed > 0 and layout.offload == "none" and self.config.recompute == "auto"

    def _untraced(self) -> Plan:
        layout = self._candidates(at_every_size=False)[0]
        packing = self.workloads.packing(layout.micro_tokens)
        keeps_start = self.is_forked or self.keeps_start
        return Plan(layout, packing, Trace(), 0, self.budget, None, keeps_start=keeps_start, is_traced=False)

    # Judging one layout.

    def _judge(self, layout: Layout) -> Plan:
        traces = self.traces(layout)
        if self._may_recompute_fewer(layout) and self._fit(traces):
            traces, layout = self._recomputing_least(traces, layout)

        found = max(traces, key=self._peak)
        batch = self.workloads.heaviest(layout.micro_tokens)[0].batch
        launches = [work.launches for work in traces[0].work_of_blocks()]
        plan = Plan(
            layout,
            self.workloads.packing(layout.micro_tokens),
            found,
            self._peak(found),
            self.budget,
            problem=None,
            keeps_start=self.keeps_start or found.uses_start,
            host_bytes=max(one.host_bytes for one in traces),
            tokens=sum(batch.segments.key_lengths),
            tokens_a_rank=self.workloads.tokens_a_rank(batch),
            work=traces[0].work_of_pass() + self.estimator.work_of_attention(batch, layout),
            launches_a_block=round(median_high(launches or [0])),
        )
        if self.settings.sampled:
            plan = self._with_sampling(plan, self.settings.sampled)
        return replace(plan, problem=self._problem(plan))

    def _problem(self, plan: Plan) -> str | None:
        if plan.peak_bytes > self.budget:
            needed = plan.peak_bytes / GIB
            return f"a step needs {needed:.2f} GiB on each device, and train.memory is {self.budget / GIB:.2f} GiB"
        if plan.host_bytes > 0.9 * (self.hardware.host_memory or math.inf):
            return f"offloading needs {plan.host_bytes / GIB:.1f} GiB of RAM a device, which is more than there is"
        return None

    def _with_sampling(self, plan: Plan, sampled: GrpoConfig) -> Plan:
        sample = self.workloads.sample
        n_prompts = math.ceil(len(sample.steps[0]) / self.ranks.world_size)
        longest = len(sample.longest[0].branches[-1])
        prompt_tokens = longest - sampled.longest_answer
        if sampled.is_agent and self.settings.train.micro_tokens == "auto":  # most episodes are far shorter, and share
            plan = plan.with_micro_tokens(max(plan.layout.micro_tokens, longest))
        job = SamplingJob(n_prompts, prompt_tokens, *self.cache_sizes)
        at_rest = _on_device(plan.trace.at_rest) if self.hardware.kind == "cuda" else plan.trace.at_rest
        memory = plan.sampling_memory(at_rest.total())
        sampling = plan_sampling(sampled, job, self.model, self.hardware, memory, plan.layout.shard)
        while_sampling = at_rest.total() + sampling.parts.total()
        return replace(plan, sampling=sampling, peak_bytes=max(plan.peak_bytes, while_sampling))

    @cached_property
    def cache_sizes(self) -> tuple[int, int]:
        return self.tracer(False, "none").cache_sizes()

    def _recomputing_least(self, traces: list[Trace], layout: Layout) -> tuple[list[Trace], Layout]:
        """`traces` recompute every block, and fit."""
        all_kept = self.traces(replace(layout, recomputed=0))
        pairs = list(zip(traces, all_kept, strict=True))
        if any(len(found.stretches) != len(kept.stretches) for found, kept in pairs):  # a fork's passes may differ
            return traces, layout

        def recomputing(count: int) -> list[Trace]:
            return [found.keeping_from(count, kept) for found, kept in pairs] if count else all_kept

        count = bisect_left(range(self.layers), True, key=lambda count: self._fit(recomputing(count)))
        return recomputing(count), replace(layout, recomputed=count)

    def _fit(self, traces: list[Trace]) -> bool:
        return max(map(self._peak, traces)) <= self.budget

    def _peak(self, found: Trace) -> int:
        if self.hardware.kind == "cuda":
            return found.at_peak.total()
        return found.at_peak.total() + found.host_bytes

    # Tracing. Nothing is loaded or traced twice.

    def _forget_traces(self) -> None:
        self.mesh = cache(self._mesh)
        self.tracer = cache(self._tracer)
        self.traces = cache(self._traces)
        rates = rates_of(self.hardware, self.model.dtype)
        self.estimator = Estimator(self.model, self.workloads, rates, self._trace_on_one_device)

    def _traces(self, layout: Layout) -> list[Trace]:
        tracer = self.tracer(layout.shard, layout.offload)
        return [tracer.trace(one, layout.recomputed > 0) for one in self.workloads.heaviest(layout.micro_tokens)]

    def _trace_on_one_device(self, workload: Workload, recompute: bool) -> Trace:
        return self.tracer(False, "none").trace(workload, recompute)

    @cached_property
    def stand_ins(self) -> list[int]:
        return stand_ins(self.model)

    def _tracer(self, shard: bool, offload: str) -> Tracer:
        mesh = self.mesh() if shard else None
        beside = self.frozen_memory.beside
        return Tracer(self.model, self.stand_ins, self.objective, self.config, offload, mesh, self.keeps_start, beside)

    def _mesh(self) -> Any:
        return self.meshes.enter_context(fake_mesh(self.ranks))


def budget_of(config: TrainConfig, hardware: Hardware) -> int:
    return hardware.usual_budget if config.memory == "auto" else size_in_bytes(config.memory)


def shortcuts_of(model: Decoder, config: TrainConfig) -> Packing:
    share = model.has_shortcuts and config.share_prefix
    return Packing(share=share, skip=model.has_shortcuts, long_after=model.spec.long_after)


def plan_as_before(
    planner: Callable[[Config, Hardware], Planner], config: Config, hardware: Hardware, in_use_at_start: int
) -> Plan:
    """The plan that a resumed run began with. If that no longer fits, one with the same micro-batches, and else any.

    The layout follows from the free memory. Another micro-batch size gives the same maths, but other rounding and other
    dropout masks. So a run that can keep its layout does, and ends as it would have if it had never stopped.
    """
    now = planner(config, hardware)
    if config.train.memory != "auto" or hardware.kind != "cuda" or hardware.in_use == in_use_at_start:
        return now.plan()

    before = planner(config, hardware.with_in_use(in_use_at_start)).plan()
    if before.problem:  # the run began on a larger GPU
        return now.plan()
    if before.peak_bytes <= now.budget:
        if now.budget >= before.budget + GIB:
            logger.warning(
                "More memory is free than when this run began. It keeps its layout: set train.memory to plan anew."
            )
        return replace(before, budget=now.budget)

    same_batches = replace(config, train=replace(config.train, micro_tokens=before.layout.micro_tokens))
    plan = planner(same_batches, hardware).plan()
    if not plan.problem:
        logger.warning(
            "Less memory is free than when this run began, so it takes a leaner layout with the same micro-batches."
        )
        return plan
    logger.warning(
        "Less memory is free than when this run began, and its micro-batches no longer fit. Smaller ones round "
        "otherwise, and draw other dropout masks. To carry on exactly, stop and close what holds the memory."
    )
    return now.plan()


def _on_device(parts: Counter[str]) -> Counter[str]:
    return Counter({name: size for name, size in parts.items() if name != HOST})


def _warn_untraceable(what: str, error: Exception, consequence: str) -> None:
    logger.warning(
        f"The planner cannot trace this {what} on tensors with no values ({type(error).__name__}: "
        f"{first_line(error)}). {consequence}, so the run may need more memory than there is."
    )
