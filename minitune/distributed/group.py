"""Joining the processes of a run into one group, over NCCL on GPUs and gloo on CPUs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from minitune.distributed.ranks import Ranks
from minitune.errors import UserError

# During a save or a resume, the other ranks wait in a collective for rank 0's disk. NCCL's own limit is ten minutes.
# A long one costs little, since a rank that fails ends the others at once: see launch.py and spawn.py.
COLLECTIVE_TIMEOUT = timedelta(hours=6)


@contextmanager
def mesh_of(ranks: Ranks, shard: bool) -> Iterator[DeviceMesh | None]:
    """What FSDP shards over. It needs a process group even for one rank."""
    if not shard:
        yield None
        return
    needs_own_group = not dist.is_initialized()
    if needs_own_group:
        gpu = torch.cuda.current_device() if ranks.device.type == "cuda" else 0
        join(ranks.device.type, dist.HashStore(), rank=0, size=1, local_rank=gpu)
    try:
        yield init_device_mesh(ranks.device.type, (ranks.world_size,))
    finally:
        if needs_own_group:
            dist.destroy_process_group()


def join(kind: str, store: dist.Store, rank: int, size: int, local_rank: int) -> Ranks:
    """Takes this rank's device, and meets the other ranks through `store`."""
    too_few_gpus = kind == "cuda" and local_rank >= torch.cuda.device_count()
    if kind == "mps" or too_few_gpus:
        raise UserError(f"rank {rank} has no {kind} device of its own. Start no more ranks than there are GPUs.")
    if kind == "cuda":
        device = torch.device(kind, local_rank)
        torch.cuda.set_device(device)
        backend = "nccl"
        gpu = device  # without it NCCL guesses the GPU from the rank, and connects only at the first collective
    else:
        device = torch.device(kind)
        backend = "gloo"
        gpu = None
    if not dist.is_initialized():
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT, device_id=gpu
        )
    hosts = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    return Ranks(device, rank, size, local_rank, hosts)


@contextmanager
def only_main_prints(ranks: Ranks) -> Iterator[None]:
    if ranks.is_main:
        yield
        return
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        yield
