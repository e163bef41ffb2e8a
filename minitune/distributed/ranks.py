"""The processes of a run, one for each device, and how they talk. With one rank, every call here is trivial.

Under FSDP a parameter is a DTensor: each rank holds a run of its rows. `local_shard`, `full_tensor` and `shard_like`
go between that and an ordinary tensor, and pass an ordinary one through, so most code need not know which it has.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from minitune.device import to_host
from minitune.errors import UserError

T = TypeVar("T")
BUCKET_BYTES = 2**26


@dataclass(frozen=True)
class Ranks:
    """This process's device and place among the run's processes, and the collectives that they call together."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # this rank's number among those of its machine
    hosts: Any = None  # a gloo group for Python values. It waits as long as a download may take.
    to_caller: Callable[[Any], object] | None = None  # on rank 0: takes a message to whoever started the run

    @property
    def is_main(self) -> bool:
        """Rank 0 alone prints, and writes in the run's folder."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. None goes on until all have called."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.hosts)
        return values

    def from_main(self, value: T) -> T:
        """Rank 0's `value`, on every rank."""
        return self.all_gather(value)[0]

    def merge(self, mine: dict[int, T]) -> dict[int, T]:
        """Every rank's share of some results, as one dict on every rank."""
        return {place: result for share in self.all_gather(mine) for place, result in share.items()}

    def barrier(self) -> None:
        self.all_gather(None)

    def check_same(self, value: object, what: str, fix: str) -> None:
        values = self.all_gather(value)
        for rank, theirs in enumerate(values):
            if theirs != values[0]:
                raise UserError(f"{what}: rank {rank} reads other contents than rank 0. {fix}")

    def add_up(self, sums: dict[str, Tensor]) -> dict[str, float]:
        """Every rank's, added up. All get the same numbers, so all decide alike what to do about them."""
        totals: dict[str, float] = {}
        for theirs in self.all_gather(to_host(sums) if sums else {}):
            for name, value in theirs.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0, then one rank on each other machine, then the rest, who find what those have cached."""
        if self.is_main:
            turn = 0
        elif self.local_rank == 0:
            turn = 1
        else:
            turn = 2
        for _ in range(turn):
            self.barrier()
        yield
        for _ in range(2 - turn):
            self.barrier()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor. The others pass an empty one of its shape and type."""
        if self.world_size > 1:
            tensor = tensor.to(self.device)
            dist.broadcast(tensor, src=0)
        return tensor

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's tensor."""
        if self.world_size > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor)
        return tensor

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its mean over the ranks."""
        if self.world_size == 1:
            return
        for bucket in _buckets(tensors):
            parts = [tensor.flatten() for tensor in bucket]
            flat = torch.cat(parts) if len(parts) > 1 else parts[0]
            means = self.all_reduce(flat).div_(self.world_size)
            sizes = [tensor.numel() for tensor in bucket]
            for tensor, mean in zip(bucket, means.split(sizes), strict=True):
                tensor.copy_(mean.view_as(tensor))


def _buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Small tensors travel together, since each message has a fixed cost."""
    buckets: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.nbytes > room:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(tensor)
        room -= tensor.nbytes
    return buckets


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor to ask would slow the start of every run


def local_shard(tensor: Any) -> Tensor:
    """This rank's rows."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def local_bytes(tensors: Iterable[Tensor], device: torch.device) -> int:
    """What this rank's rows of them take of the device's memory."""
    shards = [local_shard(tensor) for tensor in tensors]
    return sum(shard.nbytes for shard in shards if shard.device.type == device.type)


def full_tensor(tensor: Any) -> Tensor:
    """All the rows. Every rank must call this, for the same tensors in the same order."""
    if not is_sharded(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def shard(tensor: Tensor, mesh: Any, device: torch.device) -> Tensor:
    """A copy of this rank's rows, as FSDP deals them: the last ranks may get fewer, or none."""
    from torch.distributed.tensor import DTensor, Shard

    rows = math.ceil(len(tensor) / mesh.size())
    start = mesh.get_local_rank() * rows
    mine = tensor.detach()[start : start + rows].clone()
    return DTensor.from_local(mine, mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride()).to(device)


def shard_like(parameter: Any, tensor: Tensor) -> Tensor:
    """A copy of `tensor`, kept as `parameter` is."""
    if is_sharded(parameter):
        return shard(tensor, parameter.device_mesh, parameter.device)
    return tensor.to(parameter.device, copy=True)
