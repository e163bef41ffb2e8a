"""Joining the processes of a run into one group, over NCCL on GPUs and gloo on CPUs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from minitune.distributed.ranks import Ranks
from minitune.errors import UserError


@contextmanager
def mesh_of(ranks: Ranks, shard: bool) -> Iterator[DeviceMesh | None]:
    """What FSDP shards over. It needs a process group even for one rank."""
    alone = shard and not dist.is_initialized()
    if alone:
        card = torch.cuda.current_device() if ranks.device.type == "cuda" else 0
        join(ranks.device.type, dist.HashStore(), rank=0, size=1, local_rank=card)
    try:
        yield init_device_mesh(ranks.device.type, (ranks.world_size,)) if shard else None
    finally:
        if alone:
            dist.destroy_process_group()


def join(kind: str, store: dist.Store, rank: int, size: int, local_rank: int) -> Ranks:
    device = torch.device(kind, local_rank) if kind == "cuda" else torch.device(kind)
    if kind == "mps" or (kind == "cuda" and local_rank >= torch.cuda.device_count()):
        raise UserError(f"rank {rank} has no {kind} device of its own. Start no more ranks than there are GPUs.")
    if kind == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if kind == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    return Ranks(device, rank, size, local_rank, dist.new_group(backend="gloo", timeout=timedelta(days=7)))


@contextmanager
def only_main_prints(ranks: Ranks) -> Iterator[None]:
    with open(os.devnull, "w") as nowhere:
        out, err = (sys.stdout, sys.stderr) if ranks.is_main else (nowhere, nowhere)
        with redirect_stdout(out), redirect_stderr(err):
            yield
