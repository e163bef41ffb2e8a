"""The processes of a run, one for each device, and how they talk. With one rank, every call here is trivial.

Under FSDP a parameter is a DTensor: each rank holds a run of its rows. `local`, `whole` and `cut_like` go between
that and an ordinary tensor, and pass an ordinary one through, so most code need not know which it has.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
BUCKET_BYTES = 2**26


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    on_node: int = 0  # this rank's number among those of its machine
    hosts: Any = None  # a gloo group for Python values. It waits as long as a download may take.

    @property
    def is_first(self) -> bool:
        """The first rank alone prints, and writes in the run's folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. None goes on until all have called."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.hosts)
        return values

    def wait(self) -> None:
        self.gather(None)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """The first rank, then one on each other machine, then the rest, who find what those have cached."""
        turn = 0 if self.is_first else 1 if self.on_node == 0 else 2
        for _ in range(turn):
            self.wait()
        yield
        for _ in range(2 - turn):
            self.wait()

    def from_first(self, tensor: Tensor) -> Tensor:
        """The first rank's tensor. The others pass an empty one of its shape and type."""
        if self.size > 1:
            dist.broadcast(tensor := tensor.to(self.device), src=0)
        return tensor

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor := tensor.to(self.device))
        return tensor

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place. Small tensors travel together, since each message has a fixed cost."""
        if self.size == 1:
            return
        buckets: list[list[Tensor]] = []
        room = 0
        for tensor in tensors:
            if tensor.nbytes > room:
                buckets, room = [*buckets, []], BUCKET_BYTES
            buckets[-1].append(tensor)
            room -= tensor.nbytes
        for bucket in buckets:
            parts = [tensor.flatten() for tensor in bucket]
            flat = self.total(torch.cat(parts) if len(parts) > 1 else parts[0]).div_(self.size)
            for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(values.view_as(tensor))


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor to ask would slow the start of every run


def local(tensor: Any) -> Tensor:
    """This rank's rows."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All the rows. Every rank must call this, for the same tensors in the same order."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def cut(tensor: Tensor, mesh: Any, device: torch.device) -> Tensor:
    """A copy of this rank's rows, as FSDP deals them: the last ranks may get fewer, or none."""
    from torch.distributed.tensor import DTensor, Shard

    rows = -(-len(tensor) // mesh.size())
    mine = tensor.detach()[mesh.get_local_rank() * rows :][:rows].clone()
    return DTensor.from_local(mine, mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride()).to(device)


def cut_like(parameter: Any, tensor: Tensor) -> Tensor:
    """A copy of `tensor`, kept as `parameter` is."""
    if is_sharded(parameter):
        return cut(tensor, parameter.device_mesh, parameter.device)
    return tensor.to(parameter.device, copy=True)
