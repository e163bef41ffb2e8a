"""The real step, run on tensors that have shapes and no values, to learn its memory and its work.

They are meta tensors that pose as the CPU's, since FSDP refuses the meta device by name. Model, loss, sharding and
optimizer are the ones that train. Only a kernel cannot run, so its twin does, with its temporaries left uncounted.

Like blocks cost alike. So a deep model is traced twice, with 3 and with 4 of them, and the rest is a straight line.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from minitune.batch import Batch
from minitune.config import TrainConfig
from minitune.distributed.ranks import Ranks, is_sharded, local_shard
from minitune.models.decoder import Decoder
from minitune.ops.backend import Backend, F
from minitune.planner.layout import Layout, place
from minitune.planner.memory_tracker import HOST, MemoryTracker
from minitune.training.objective import Learner, Objective
from minitune.training.optimizer import make_optimizer
from minitune.weights.load import base_weights

DEPTH = 3  # the first and the last block differ from the rest, and FSDP fetches one ahead
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Workload:
    """The heaviest that a run has to do."""

    batch: Batch
    accumulates: bool  # a step has more passes than one, so gradients are there before a pass begins
    held_out: Batch | None


@dataclass(frozen=True)
class Trace:
    # What is on the device at the peak of each part of a step. Each part's grows with depth at its own rate.
    peaks: tuple[Counter[str], ...]
    host_bytes: int
    flops: int
    kept_by_block: int  # for backward

    @property
    def at_peak(self) -> Counter[str]:
        return max(self.peaks, key=Counter.total)

    def deepened(self, blocks: int, one_deeper: "Trace") -> "Trace":
        """With so many more blocks, given the trace with one more."""

        def along(here: int, there: int) -> int:
            return here + blocks * (there - here)

        pairs = zip(self.peaks, one_deeper.peaks, strict=True)
        peaks = tuple(Counter({label: along(a[label], b[label]) for label in {*a, *b}}) for a, b in pairs)
        host_bytes, flops = along(self.host_bytes, one_deeper.host_bytes), along(self.flops, one_deeper.flops)
        return Trace(peaks, host_bytes, flops, self.kept_by_block)


def trace(model: Decoder, config: TrainConfig, layout: Layout, work: Workload, ranks: Ranks) -> Trace:
    """`model` is on the meta device, and is not changed. `layout` recomputes either every block or none."""
    runs = [list(run) for _, run in groupby(model.blocks, _likeness)]
    alike = max(runs, key=len)
    if len(alike) <= 2 * DEPTH:
        return _trace_without(model, [], config, layout, work, ranks)
    shallow, deeper = (
        _trace_without(model, alike[depth:], config, layout, work, ranks) for depth in (DEPTH, DEPTH + 1)
    )
    return shallow.deepened(len(alike) - DEPTH, deeper)


def _likeness(block: nn.Module) -> list[object]:
    return [(name, x.shape, x.requires_grad) for name, x in block.named_parameters()]


@dataclass(frozen=True)
class _TracedBackend(Backend):
    tracker: Any = None

    def pick(self, kernel: str, twin: F) -> F:
        if kernel == "nf4":  # it fills a buffer that it is given, through scratch of a fixed few MB
            return cast(F, lambda *parts: None)
        return cast(F, self.tracker.as_one_op(twin)) if kernel in self.fast | self.compiled else twin


def _trace_without(
    model: Decoder, left_out: list[nn.Module], config: TrainConfig, layout: Layout, work: Workload, ranks: Ranks
) -> Trace:
    tracker, peaks = MemoryTracker("cpu"), []

    def end_part(*_: object) -> None:
        peaks.append(tracker.next_part())

    with _mesh(ranks, layout.shard) as mesh, FakeTensorMode(allow_non_fake_inputs=True), tracker:
        tracker.label = "weights"
        model = _fake_copy(model, left_out, _TracedBackend(**vars(model.backend), tracker=tracker))
        learner = Learner(model, Objective())
        place(learner, layout, CPU, mesh, lambda take: list(map(take, list(base_weights(model)))))
        on_host = [p for p in model.parameters() if is_sharded(p) and layout.offload == "all"]
        for parameter in (*on_host, *[model.embedding.weight] * model.embedding_on_host):
            tracker.book(local_shard(parameter).untyped_storage(), HOST)
        tracker.next_part()  # loading is gradual, and this was not

        # The end of an earlier step, which leaves the optimizer's state behind.
        trained = [p for p in model.parameters() if p.requires_grad]
        gradients, tracker.label = (HOST, HOST) if on_host else ("gradients", "optimizer")
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
            book = _gradient_booker(tracker, gradients)
            book(parameter)
            parameter.register_post_accumulate_grad_hook(book)
        (optimizer := make_optimizer(trained, config)).step()
        end_part()

        tracker.label = "activations"
        if work.held_out is not None:
            with torch.no_grad():
                learner.eval()(work.held_out, 1, 1)
            end_part()
        if not work.accumulates:
            optimizer.zero_grad()
        tracker.flops, live = 0, []
        for block in model.blocks:
            block.register_forward_pre_hook(
                lambda *_: live.append(tracker.live["activations"]) if tracker.label == "activations" else None
            )
        model.blocks[-1].register_forward_hook(lambda _, __, out: _on_gradient(out[0], end_part))
        model.embedding.register_forward_hook(lambda _, __, out: _on_gradient(out, end_part))
        loss, _ = learner.train()(work.batch, 1, 1)
        tracker.label = "backward"
        loss.backward()
        end_part()
    return Trace(tuple(peaks), tracker.host_peak, tracker.flops, live[-1] - live[-2] if len(live) > 1 else 0)


def _gradient_booker(tracker: MemoryTracker, label: str) -> Callable[[Tensor], None]:
    return lambda parameter: tracker.book(local_shard(parameter.grad).untyped_storage(), label)


def _on_gradient(x: Tensor, hook: Callable[..., None]) -> None:
    if x.requires_grad:
        x.register_hook(hook)


def _fake_copy(model: Decoder, left_out: list[nn.Module], backend: Backend) -> Decoder:
    stand_ins: dict[int, Any] = {id(model.backend): backend} | dict.fromkeys(map(id, left_out))
    trunk = model.get_submodule(model.names.trunk)
    kept = [block for block in model.blocks if id(block) not in stand_ins]
    for module in (*kept, model.embedding, trunk.get_submodule(model.names.norm), *filter(None, [model.lm_head])):
        for x in (*module.parameters(), *module.buffers()):
            fake = torch.empty(x.shape, dtype=x.dtype)
            stand_ins[id(x)] = nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake
    fake_model = copy.deepcopy(model, stand_ins)
    fake_model.get_submodule(model.names.trunk).add_module(model.names.blocks, nn.ModuleList(fake_model.blocks))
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
