"""What a trace runs on: a shallow copy of the model whose tensors have no values, and ranks that do not exist."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minitune.distributed.ranks import Ranks
from minitune.models.decoder import Decoder
from minitune.planner.few_experts import N_RUN, FewExperts, is_long_loop
from minitune.planner.traced_backend import TracedBackend

NF4_ALIGN = 16  # FSDP shards the parts of an NF4 weight end to end, each padded to a multiple of this many bytes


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
        yield DeviceMesh.from_group(ranks.hosts, "cpu")
        return
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks.world_size)
    try:
        yield init_device_mesh("cpu", (ranks.world_size,))
    finally:
        dist.destroy_process_group()
