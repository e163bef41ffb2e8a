"""The real step, run on tensors that have shapes and no values, to learn its memory and its work.

They are meta tensors that pose as the CPU's, since FSDP refuses the meta device by name. Model, objective and
sharding are the ones that train. Only a few blocks run (depth.py), and timeline.py extends them to the whole depth.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from minitune.batch import Batch
from minitune.config import TrainConfig
from minitune.distributed.context_parallel import busiest_part
from minitune.distributed.ranks import is_sharded, local_shard
from minitune.hardware import CPU
from minitune.layers.experts import RoutedExperts, adapters_to_stack
from minitune.models.decoder import Decoder
from minitune.ops.edits import edited_ops
from minitune.planner.dry_run import InventedValues
from minitune.planner.fakes import TracedBackend, fake_copy
from minitune.planner.layout import Layout, OnLoaded, place
from minitune.planner.memory_tracker import HOST, MemoryTracker
from minitune.planner.quick_fakes import QuickFakeMode
from minitune.planner.timeline import BACKWARD, BETWEEN, EVALUATION, FORWARD, UPDATE, Stretch, Trace, deepened
from minitune.planner.work import Work
from minitune.planner.workload import Workload
from minitune.sampling.passes import idle_pass
from minitune.training.objective import Objective, Root
from minitune.training.optimizer import Parameters, make_optimizer
from minitune.weights.load import base_weights

JOINED_UPDATE = 0.25  # PyTorch's optimizers update many weights at once. Each takes the host this share of a launch.


class Tracer:
    """A fake model, perhaps sharded or offloaded. It is loaded once, and traces any number of passes."""

    def __init__(
        self,
        model: Decoder,
        stand_ins: Sequence[int],
        objective: Objective,
        config: TrainConfig,
        offload: str,
        mesh: Any,
        keeps_start: bool,
        beside: Counter[str] | None = None,
    ) -> None:
        """`model` is on the meta device, and is not changed. `mesh` is what FSDP shards over, or None.

        `beside` are the bytes of other models on the device.
        """
        self.beside = beside or Counter()
        self.model = model
        self.stand_ins = stand_ins
        self.traced_blocks = sorted(set(stand_ins))
        self.objective = objective
        self.config = config
        self.offload = offload
        self.mesh = mesh
        self.shards = mesh.size() if mesh is not None else 1
        self.keeps_start = keeps_start
        self.uses_start = False
        self.on_host = offload == "all"  # the trained weights, their gradients and the optimizer
        self.tracker = MemoryTracker("cpu")
        self.backend = TracedBackend(**vars(model.backend), tracker=self.tracker)
        self.clock = _Clock(self.tracker)
        self.root: Root | None = None

    def trace(self, workload: Workload, recompute: bool) -> Trace:
        """A step of one pass, in which every block is recomputed, or none."""
        group_size = self.config.context_parallel
        held_out = workload.held_out and busiest_part(workload.held_out, group_size)
        workload = replace(workload, batch=busiest_part(workload.batch, group_size), held_out=held_out)
        is_usual = self.objective == Objective() and not edited_ops()
        with self._fake_mode, nullcontext() if is_usual else InventedValues(), self.tracker:
            if self.root is None:
                self.root = self._load()
                self.at_rest = self._weights_and_gradients(self.root.model)
                self.update = self._update()
            self.root.model.recomputed = len(self.traced_blocks) if recompute else 0
            in_pass = self._pass(self.root, workload)

        at_rest = self.at_rest + Counter(self.update.at_end) + self.beside
        if self.keeps_start or self.uses_start:
            at_rest[HOST if self.on_host else "starting weights"] += self._trained_bytes()
        scratch = Stretch(UPDATE, None, {}, self.update.at_peak, self.update.host_peak, self.update.work)
        stretches = (Stretch(BETWEEN, None, at_rest), scratch, *deepened(in_pass, self.stand_ins))
        return Trace(stretches, self.uses_start)

    def cache_sizes(self) -> tuple[int, int]:
        """The bytes of a row and of a state of the KV cache, in the whole depth. One token shows what is stored."""
        with self._fake_mode, InventedValues(), self.tracker, torch.no_grad():
            backend = TracedBackend(tracker=self.tracker)
            model = fake_copy(self.model, self.traced_blocks, backend, 1).eval()
            _announce_weights(model, lambda name: None)
            batch, view = idle_pass(CPU)
            model.next_logits(batch, view)
            pairs = zip(self.traced_blocks, model.blocks, strict=True)
            copies = {layer: self.stand_ins.count(index) for index, block in pairs for layer in block.modules()}
            row_bytes, state_bytes = (
                sum(copies[layer] * tensor[0].nbytes for (layer, _), tensor in stored.items())
                for stored in (view.cache.keys_and_values, view.cache.states)
            )
        return row_bytes, state_bytes

    def forward_bytes(self, batch: Batch) -> int:
        """The peak of a pass with no backward and no head, beyond the weights."""
        with self._fake_mode, InventedValues(), self.tracker, torch.no_grad():
            model = fake_copy(self.model, self.traced_blocks, self.backend, 1).eval()
            _announce_weights(model, lambda name: None)
            self.tracker.next_part()
            weights = self.tracker.live.total()
            model.hidden_states(model.embed(batch.tokens), batch)
        return self.tracker.at_peak.total() - weights

    @cached_property
    def _fake_mode(self) -> QuickFakeMode:
        return QuickFakeMode()  # this imports much of torch

    # What is there between steps.

    def _load(self) -> Root:
        """With the gradients that an earlier pass leaves behind."""
        tracker = self.tracker
        tracker.label = "weights"
        model = fake_copy(self.model, self.traced_blocks, self.backend, self.shards)
        model.swap_in_start = self._swap_in_start
        root = Root(model)
        layout = Layout(micro_tokens=0, recomputed=0, shard=self.mesh is not None, offload=self.offload)
        place(root, layout, CPU, self.mesh, partial(_announce_weights, model))

        on_host = [p for p in model.parameters() if is_sharded(p) and self.on_host]
        if model.embedding_on_host:
            on_host.append(cast(nn.Parameter, model.embedding.weight))
        for parameter in on_host:
            tracker.book(local_shard(parameter).untyped_storage(), HOST)
        for parameter in Parameters(model):
            parameter.grad = torch.empty_like(parameter)
            self._book_gradient(parameter)
            parameter.register_post_accumulate_grad_hook(self._book_gradient)
        self.clock.watch(model, self.traced_blocks)
        return root

    def _book_gradient(self, parameter: Tensor) -> None:
        self.tracker.book(local_shard(parameter.grad).untyped_storage(), HOST if self.on_host else "gradients")

    def _weights_and_gradients(self, fake_model: Decoder) -> Counter[str]:
        """Of the whole depth."""
        total = self.tracker.live.copy()
        for index, block in zip(self.traced_blocks, fake_model.blocks, strict=True):
            gradients = [p.grad for p in block.parameters() if p.grad is not None]
            held = self.tracker.allocations_of(map(local_shard, (*block.parameters(), *block.buffers(), *gradients)))
            for label, size in held.items():
                total[label] += (self.stand_ins.count(index) - 1) * size
        return total

    def _update(self) -> Stretch:
        """The optimizer's state, scratch and work. Weights of one shape cost alike, so it gets one of each shape."""
        tracker = self.tracker
        label = HOST if self.on_host else "optimizer"
        state = scratch = 0
        work = Work()
        for shape, count in self._trained_shapes.items():
            holder = nn.ParameterList([torch.empty(shape)])
            holder[0].grad = torch.empty(shape)
            parameters = Parameters(holder)
            parameters.backend = self.backend.without({"adamw8bit"}) if self.on_host else self.backend
            optimizer = make_optimizer(parameters, self.config)
            tracker.label = "optimizer"
            self.clock.start(UPDATE)
            optimizer.step()
            (step,) = self.clock.stop()
            state += count * step.at_end["optimizer"]
            scratch = max(scratch, step.at_peak["optimizer"] - step.at_end["optimizer"])
            work += replace(step.work, launches=1 if self.config.optimizer == "adamw8bit" else JOINED_UPDATE) * count
            optimizer.state.clear()
        if self.on_host:
            return Stretch(UPDATE, None, {label: state}, host_peak=scratch, work=work)
        return Stretch(UPDATE, None, {label: state}, {label: scratch}, work=work)

    @cached_property
    def _trained_shapes(self) -> Counter[tuple[int, ...]]:
        """How many trained weights have each shape, on this rank."""
        counts = Counter(tuple(p.shape) for p in self.model.parameters() if p.requires_grad)
        for linears in adapters_to_stack(self.model):
            for rows, columns in (p.shape for p in linears[0].get_submodule("lora").parameters() if p.requires_grad):
                counts[rows, columns] -= len(linears)
                counts[len(linears) * rows, columns] += 1
        return Counter((math.ceil(shape[0] / self.shards), *shape[1:]) if shape else () for shape in counts.elements())

    def _trained_bytes(self) -> int:
        return torch.float32.itemsize * sum(count * math.prod(shape) for shape, count in self._trained_shapes.items())

    # A pass.

    def _pass(self, root: Root, workload: Workload) -> list[Stretch]:
        clock = self.clock
        self.tracker.label = "activations"
        clock.start(EVALUATION)
        if workload.held_out is not None:
            with torch.no_grad():
                root.eval()(self.objective.batch_loss, workload.held_out, 1, 1)

        if not workload.accumulates:
            for index, block in zip(self.traced_blocks, root.model.blocks, strict=True):
                clock.cut(BETWEEN, index)
                block.zero_grad()
            clock.cut(BETWEEN)
            root.zero_grad()

        clock.cut(FORWARD)
        loss, _ = root.train()(self.objective.batch_loss, workload.batch, 1, 1)
        self.tracker.label = "backward"
        clock.cut(BACKWARD)
        loss.backward()
        return clock.stop()

    @contextmanager
    def _swap_in_start(self) -> Iterator[None]:
        self.uses_start = True
        yield


class _Clock:
    """Cuts what a tracker counts into stretches."""

    def __init__(self, tracker: MemoryTracker) -> None:
        self.tracker = tracker
        self.stretches: list[Stretch] = []

    def watch(self, model: Decoder, indices: Sequence[int]) -> None:
        """Cuts before each block, and after the last. These hooks go before FSDP's, so its work is the block's."""
        for index, block in zip(indices, model.blocks, strict=True):
            block.register_forward_pre_hook(partial(self._before_forward, index), prepend=True)
            block.register_forward_hook(partial(self._after_forward, index), prepend=True)
        model.final_norm.register_forward_pre_hook(partial(self._before_forward, None), prepend=True)
        model.embedding.register_forward_hook(partial(self._after_forward, None), prepend=True)

    def start(self, stage: str, block: int | None = None) -> None:
        self.tracker.next_part()
        self.stage = stage
        self.block = block
        self.live = self.tracker.live.copy()
        self.work = self.tracker.work

    def cut(self, stage: str, block: int | None = None) -> None:
        tracker = self.tracker
        at_end = tracker.live.copy()
        at_end.subtract(self.live)
        at_peak = tracker.at_peak.copy()
        at_peak.subtract(self.live)
        del at_peak[HOST]
        host_peak = tracker.host_peak - self.live[HOST]
        self.stretches.append(Stretch(self.stage, self.block, at_end, at_peak, host_peak, tracker.work - self.work))
        self.start(stage, block)

    def stop(self) -> list[Stretch]:
        self.cut(BETWEEN)
        stretches, self.stretches = self.stretches, []
        return stretches

    def _before_forward(self, block: int | None, *_: object) -> None:
        if self.stage != BACKWARD:  # where a block's forward is its recomputation
            self.cut(self.stage, block)

    def _after_forward(self, block: int | None, module: nn.Module, inputs: object, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if self.stage != BACKWARD and hidden.requires_grad:
            hidden.register_hook(partial(self._before_backward, block))

    def _before_backward(self, block: int | None, gradient: Tensor) -> None:
        if self.stage == BACKWARD:
            self.cut(BACKWARD, block)


def _announce_weights(model: Decoder, on_loaded: OnLoaded) -> None:
    """What loading does, besides filling them."""
    for name in list(base_weights(model)):
        on_loaded(name)
    for module in model.modules():
        if isinstance(module, RoutedExperts):
            module.stack_weights()
