"""The real step, run on tensors that have shapes and no values, to learn its memory and its work.

They are meta tensors that pose as the CPU's, since FSDP refuses the meta device by name. Model, objective and
sharding are the ones that train. Only a kernel cannot run, so its twin does, with its temporaries left uncounted.

Like blocks cost alike. So a deep model is traced twice, with 3 and with 4 of them, and the rest is a straight line.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from minitune.config import TrainConfig
from minitune.distributed.ranks import Ranks, is_sharded, local_shard
from minitune.models.decoder import Decoder
from minitune.ops.backend import Backend, Function
from minitune.ops.fused.loss import TWIN_ROWS, cross_entropy
from minitune.planner.layout import Layout, OnLoaded, place
from minitune.planner.memory_tracker import HOST, MemoryTracker
from minitune.planner.rehearsal import InventedValues
from minitune.planner.workload import Workload
from minitune.training.objective import Learner, Objective
from minitune.training.optimizer import Parameters, make_optimizer
from minitune.weights.load import base_weights

DEPTH = 3  # the first and the last block differ from the rest, and FSDP fetches one ahead
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Trace:
    """What one step needs."""

    # What is on the device at the peak of each part of a step. Each part's grows with depth at its own rate.
    peaks: tuple[Counter[str], ...]
    host_bytes: int
    flops: int
    kept_by_block: int  # for backward
    uses_start: bool = False  # the objective called `as_started`

    @property
    def at_peak(self) -> Counter[str]:
        return max(self.peaks, key=Counter.total)

    def deepened(self, blocks: int, one_deeper: "Trace") -> "Trace":
        """With so many more blocks, given the trace with one more."""

        def extend(here: int, there: int) -> int:
            return here + blocks * (there - here)

        peaks = []
        for here, there in zip(self.peaks, one_deeper.peaks, strict=True):
            peaks.append(Counter({label: extend(here[label], there[label]) for label in {*here, *there}}))
        host_bytes = extend(self.host_bytes, one_deeper.host_bytes)
        return replace(self, peaks=tuple(peaks), host_bytes=host_bytes, flops=extend(self.flops, one_deeper.flops))


def trace(
    model: Decoder,
    objective: Objective,
    config: TrainConfig,
    layout: Layout,
    workload: Workload,
    ranks: Ranks,
    keeps_start: bool,
) -> Trace:
    """`model` is on the meta device, and is not changed. `layout` recomputes either every block or none."""

    def trace_without(left_out: list[nn.Module]) -> Trace:
        tracker = MemoryTracker("cpu")
        is_usual = objective == Objective() and not model.backend.edited
        with (
            _mesh(ranks, layout.shard) as mesh,
            FakeTensorMode(allow_non_fake_inputs=True),
            nullcontext() if is_usual else InventedValues(),
            tracker,
        ):
            tracker.label = "weights"
            fake_model = _fake_copy(model, left_out, _TracedBackend(**vars(model.backend), tracker=tracker))
            step = _TracedStep(Learner(fake_model, objective), layout, tracker)
            step.load(mesh)
            step.take_earlier_step(config)
            step.forward_and_backward(workload)
        return step.result(keeps_start)

    alike = max((list(run) for _, run in groupby(model.blocks, _likeness)), key=len)
    if len(alike) <= 2 * DEPTH:
        return trace_without([])
    shallow = trace_without(alike[DEPTH:])
    deeper = trace_without(alike[DEPTH + 1 :])
    return shallow.deepened(len(alike) - DEPTH, deeper)


class _TracedStep:
    """A step on a fake model, in the parts whose peaks are kept apart."""

    def __init__(self, learner: Learner, layout: Layout, tracker: MemoryTracker) -> None:
        self.learner = learner
        self.model = learner.model
        self.layout = layout
        self.tracker = tracker
        self.peaks: list[Counter[str]] = []
        self.activations_before_block: list[int] = []
        self.trained_bytes = 0
        self.uses_start = False
        self.model.swap_in_start = self._swap_in_start

    def load(self, mesh: Any) -> None:
        model = self.model

        def announce_weights(on_loaded: OnLoaded) -> None:
            for name in list(base_weights(model)):
                on_loaded(name)

        place(self.learner, self.layout, CPU, mesh, announce_weights)
        on_host = [p for p in model.parameters() if is_sharded(p) and self.layout.offload == "all"]
        if model.embedding_on_host:
            on_host.append(cast(nn.Parameter, model.embedding.weight))
        for parameter in on_host:
            self.tracker.book(local_shard(parameter).untyped_storage(), HOST)
        self.tracker.next_part()  # loading is gradual, and this was not

    def take_earlier_step(self, config: TrainConfig) -> None:
        """Only its end, which leaves the gradients and the optimizer's state behind."""
        tracker = self.tracker
        on_host = self.layout.offload == "all"
        tracker.label = HOST if on_host else "optimizer"

        def book_gradient(parameter: Tensor) -> None:
            tracker.book(local_shard(parameter.grad).untyped_storage(), HOST if on_host else "gradients")

        parameters = Parameters(self.model)
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
            book_gradient(parameter)
            parameter.register_post_accumulate_grad_hook(book_gradient)
        self.trained_bytes = sum(local_shard(parameter).nbytes for parameter in parameters)
        self.optimizer = make_optimizer(parameters, config)
        self.optimizer.step()
        self._end_part()

    def forward_and_backward(self, workload: Workload) -> None:
        tracker = self.tracker
        tracker.label = "activations"
        if workload.held_out is not None:
            with torch.no_grad():
                self.learner.eval()(workload.held_out, 1, 1)
            self._end_part()
        if not workload.accumulates:
            self.optimizer.zero_grad()

        tracker.flops = 0
        for block in self.model.blocks:
            block.register_forward_pre_hook(self._before_block)
        self.model.blocks[-1].register_forward_hook(self._end_part_at_gradient)
        self.model.embedding.register_forward_hook(self._end_part_at_gradient)
        loss, _ = self.learner.train()(workload.batch, 1, 1)
        tracker.label = "backward"
        loss.backward()
        self._end_part()

    def result(self, keeps_start: bool) -> Trace:
        peaks = self.peaks
        host_bytes = self.tracker.host_peak
        if (keeps_start or self.uses_start) and self.layout.offload == "all":
            host_bytes += self.trained_bytes
        elif keeps_start or self.uses_start:
            peaks = [peak + Counter({"starting weights": self.trained_bytes}) for peak in peaks]
        before = self.activations_before_block
        kept_by_block = before[-1] - before[-2] if len(before) > 1 else 0
        return Trace(tuple(peaks), host_bytes, self.tracker.flops, kept_by_block, self.uses_start)

    @contextmanager
    def _swap_in_start(self) -> Iterator[None]:
        self.uses_start = True
        yield

    def _end_part(self, *_: object) -> None:
        self.peaks.append(self.tracker.next_part())

    def _before_block(self, *_: object) -> None:
        if self.tracker.label == "activations" and torch.is_grad_enabled():  # not recomputing, and not a reference
            self.activations_before_block.append(self.tracker.live["activations"])

    def _end_part_at_gradient(self, module: nn.Module, inputs: object, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(self._end_part)


@dataclass(frozen=True)
class _TracedBackend(Backend):
    """The run's backend, with each kernel replaced by what it allocates."""

    tracker: Any = None

    def pick(self, kernel: str, twin: Function) -> Function:
        if kernel == "nf4":  # it fills a buffer that it is given, through scratch of a fixed few MB
            return cast(Function, lambda *parts: None)
        if kernel in self.fast | self.compiled:
            return cast(Function, self.tracker.as_one_op(twin))
        if kernel == "cross_entropy":
            return cast(Function, _cross_entropy_of_first_rows)
        return twin


def _cross_entropy_of_first_rows(logits: Tensor, targets: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """The twin takes a few rows at a time. All cost alike, and tracing them all would be most of a long trace."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    cross_entropy(logits[:TWIN_ROWS], targets[:TWIN_ROWS], None if scales is None else scales[:TWIN_ROWS])
    return losses, logits


def _likeness(block: nn.Module) -> list[object]:
    return [(name, x.shape, x.requires_grad) for name, x in block.named_parameters()]


def _fake_copy(model: Decoder, left_out: list[nn.Module], backend: Backend) -> Decoder:
    """`deepcopy` takes what its memo holds for an object in place of a copy of it."""
    memo: dict[int, Any] = {id(model.backend): backend}
    for block in left_out:
        memo[id(block)] = None
    modules = [block for block in model.blocks if id(block) not in memo]
    modules += [model.embedding, model.final_norm]
    if model.lm_head is not None:
        modules.append(model.lm_head)
    for module in modules:
        for x in (*module.parameters(), *module.buffers()):
            fake = torch.empty(x.shape, dtype=x.dtype)
            memo[id(x)] = nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake

    fake_model = copy.deepcopy(model, memo)
    trunk = fake_model.get_submodule(model.names.trunk)
    trunk.add_module(model.names.blocks, nn.ModuleList(fake_model.blocks))  # without the gaps
    return fake_model


@contextmanager
def _mesh(ranks: Ranks, shard: bool) -> Iterator[Any]:
    """As many ranks as the run has. Collectives on fake tensors send nothing, so the others need not exist."""
    if not shard:
        yield None
        return
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        yield DeviceMesh.from_group(ranks.hosts, "cpu")
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks.world_size)
    try:
        yield init_device_mesh("cpu", (ranks.world_size,))
    finally:
        dist.destroy_process_group()
