"""What a trace runs on: a shallow copy of the model whose tensors have no values, and ranks that do not exist."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minitune.distributed.ranks import Ranks
from minitune.models.decoder import Decoder
from minitune.ops import adamw8bit
from minitune.ops.backend import GROUPED, Backend
from minitune.ops.edits import Function
from minitune.ops.loss import FALLBACK_TOKENS, Loss
from minitune.planner.few_experts import N_RUN, FewExperts, is_long_loop
from minitune.planner.work import work_of_grouped_matmul

# These kernels write into tensors that they are given, and allocate nothing.
IN_PLACE = {"dequantize_into", "split_gradients", "to_fp8", "update"}
LOSSES = ("cross_entropy", "divergence")
NF4_ALIGN = 16  # FSDP shards the parts of an NF4 weight end to end, each padded to a multiple of this many bytes


@dataclass(frozen=True)
class TracedBackend(Backend):
    """The run's backend. A kernel cannot run with no values, so something that allocates as it would runs instead."""

    tracker: Any = None

    def pick(self, kernel: str, fallback: Function) -> Function:
        is_kernel = kernel in self.fast | self.compiled
        stand_in: Any = fallback
        is_in_place = is_kernel and fallback.__name__ in IN_PLACE
        if kernel == GROUPED:
            stand_in = self.tracker.as_one_op(_nothing, work_of_grouped_matmul)
        elif is_in_place or kernel == "nf4":  # whose fallback has a fixed few MB of scratch
            stand_in = self.tracker.as_one_op(_nothing)
        elif is_kernel:
            stand_in = self.tracker.as_one_op(_losses if kernel in LOSSES else fallback)
        # These fallbacks are loops. Each turn needs the same memory, and tracing them all would be most of a trace.
        elif kernel in LOSSES:
            stand_in = partial(_loss_of_first_rows, fallback)
        elif kernel == "adamw8bit":
            stand_in = _update_of_first_rows
        return cast(Function, stand_in)


def _nothing(*arguments: Any) -> None:
    return None


def _losses(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty(len(logits), dtype=torch.float32), logits


def _loss_of_first_rows(
    fallback: Loss, logits: Tensor, targets: Tensor, scales: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    result = _losses(logits)
    first = slice(FALLBACK_TOKENS)
    fallback(logits[first], targets[first], None if scales is None else scales[first], *rest)
    return result


def _update_of_first_rows(rows: adamw8bit.Rows, step: adamw8bit.Step) -> None:
    n_rows = max(1, adamw8bit.CHUNK // rows.weight.shape[1])
    adamw8bit.update(adamw8bit.Rows._make(matrix[:n_rows] for matrix in rows), step)


def fake_copy(model: Decoder, blocks: Sequence[int], backend: TracedBackend, shards: int) -> Decoder:
    """With only these blocks. Call it under a fake mode.

    `deepcopy` takes what its memo holds for an object in place of a copy of it.
    """
    memo: dict[int, Any] = {id(model.backend): backend}
    for i, block in enumerate(model.blocks):
        if i not in blocks:
            memo[id(block)] = None
            continue
        for experts in filter(is_long_loop, block.modules()):
            memo[id(experts)] = _few_experts(list(experts.children()), model, backend, shards)
    _add_fakes(model, memo)

    fake_model = copy.deepcopy(model, memo)
    trunk = fake_model.get_submodule(model.names.trunk)
    trunk.add_module(model.names.blocks, nn.ModuleList(fake_model.blocks))  # without the gaps
    return fake_model


def _few_experts(experts: list[nn.Module], model: Decoder, backend: TracedBackend, shards: int) -> FewExperts:
    copies = []
    for times in (1, 1, len(experts) - N_RUN, 1):
        memo: dict[int, Any] = {id(model.backend): backend}
        _add_fakes(experts[0], memo, times, shards)
        copies.append(copy.deepcopy(experts[0], memo))
    return FewExperts(copies, len(experts), backend.tracker)


def _add_fakes(module: nn.Module, memo: dict[int, Any], times: int = 1, shards: int = 1) -> None:
    """For each tensor in the module that the memo does not yet replace."""
    for x in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        fake = torch.empty(_shape_of_many(x, times, shards), dtype=x.dtype)
        memo[id(x)] = nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake
    for child in module.children():
        if id(child) not in memo:
            _add_fakes(child, memo, times, shards)


def _shape_of_many(x: Tensor, times: int, shards: int) -> tuple[int, ...]:
    """Of one tensor that takes the memory of so many like x, each with the padding that FSDP would give it."""
    if times == 1:
        return tuple(x.shape)
    multiple = shards if shards == 1 or isinstance(x, nn.Parameter) else shards * NF4_ALIGN
    return (times * multiple * math.ceil(len(x) / multiple), *x.shape[1:])


@contextmanager
def fake_mesh(ranks: Ranks) -> Iterator[Any]:
    """As many ranks as the run has. Collectives on fake tensors send nothing, so the others need not exist."""
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if dist.is_initialized():
        yield DeviceMesh.from_group(ranks.hosts or dist.new_group(backend="gloo"), "cpu")
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks.world_size)
    try:
        yield init_device_mesh("cpu", (ranks.world_size,))
    finally:
        dist.destroy_process_group()
