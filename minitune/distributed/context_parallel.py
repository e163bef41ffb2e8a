"""Context parallelism: a group of ranks shares each micro-batch, for examples that are too long for one GPU.

Each rank has a slice of the tokens. Only attention needs the others, and it treats each head alone. So around it, an
all-to-all trades tokens for heads (DeepSpeed-Ulysses; Jacobs et al., 2023). With N ranks in the group:

    [tokens / N, heads, width]  ->  [tokens, heads / N, width]  ->  attention  ->  and back

What an objective reads at the end is put together on every rank. So each finds the same whole loss, of which it counts
1/N, and an objective need not know of any of this.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from minitune.batch import Batch
from minitune.device import is_traced, to_device
from minitune.distributed.group import COLLECTIVE_TIMEOUT
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, counted
from minitune.models.forks import is_ours
from minitune.models.spec import Spec

NO_IMAGES = "train.context_parallel cannot split an example that has an image. Set it to 1."


@dataclass(frozen=True)
class ContextGroup:
    """The ranks that share this one's micro-batches. A trace needs no `processes`."""

    size: int
    rank: int = 0
    processes: Any = None

    @classmethod
    def of(cls, ranks: Ranks, size: int) -> Self:
        """Neighbouring ranks make a group, since on one machine their links are the fastest."""
        processes = dist.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)[0] if size > 1 else None
        return cls(size, ranks.rank % size, processes)

    def split(self, batch: Batch) -> Batch:
        """The same batch, with this rank's `part` of it."""
        if self.size == 1:
            return batch
        if batch.image_ids is not None:
            raise UserError(NO_IMAGES)
        n_tokens = len(batch.tokens) // self.size
        places = torch.nonzero(batch.logits_indices // n_tokens == self.rank)[:, 0]
        segments = replace(batch.segments, group=self)
        own = replace(
            batch,
            tokens=self.own(batch.tokens),
            positions=self.own(batch.positions),
            segments=segments,
            last_block_segments=segments,  # every rank must send as many queries, so none is skipped
            logits_indices=batch.logits_indices[places] % n_tokens,
            targets=batch.targets[places],
        )
        return batch.with_part(Part(own, places, len(batch.targets), self))

    def own(self, x: Tensor) -> Tensor:
        """This rank's slice of the first dimension."""
        return x.unflatten(0, (self.size, -1))[self.rank]

    def tokens_to_heads(self, x: Tensor) -> Tensor:
        """[tokens / N, heads, width] -> [tokens, heads / N, width]."""
        repeats = self.size // math.gcd(self.size, x.shape[1])  # so that every rank gets whole KV heads
        if repeats > 1:
            x = x.repeat_interleave(repeats, dim=1)
        for_each_rank = x.unflatten(1, (self.size, -1)).transpose(0, 1)
        return self._all_to_all(for_each_rank).flatten(0, 1)

    def heads_to_tokens(self, x: Tensor) -> Tensor:
        """The other way."""
        for_each_rank = x.unflatten(0, (self.size, -1))
        return self._all_to_all(for_each_rank).transpose(0, 1).flatten(1, 2)

    def add_up(self, x: Tensor) -> Tensor:
        """The sum of the group's tensors, on each of its ranks."""
        total: Tensor = Collective.apply(x, lambda x, out: dist.all_reduce(out.copy_(x), group=self.processes))
        return total

    def _all_to_all(self, x: Tensor) -> Tensor:
        """x[i] goes to rank i, and what rank i sends takes its place."""
        swapped: Tensor = Collective.apply(x, lambda x, out: dist.all_to_all_single(out, x, group=self.processes))
        return swapped


class Collective(torch.autograd.Function):
    """Either of those two. Each is its own transpose, so backward does the same to the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, send: Callable[[Tensor, Tensor], object]) -> Tensor:
        ctx.send = send
        x = x.contiguous()
        out = torch.empty_like(x)
        if not is_traced(x):
            send(x, out)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return Collective.apply(dy, ctx.send), None


@dataclass(frozen=True)
class Part:
    """One rank's share of a micro-batch."""

    batch: Batch  # with its own tokens, and the targets that those predict
    places: Tensor  # where those are among the whole batch's targets
    n_targets: int
    group: ContextGroup

    def gather(self, values: Tensor) -> Tensor:
        """A row for each of its own targets -> one for each of the whole batch's."""
        spread = values.new_zeros(self.n_targets, *values.shape[1:]).index_copy_(0, self.places, values)
        return self.group.add_up(spread)

    def to(self, device: torch.device) -> Self:
        return replace(self, batch=self.batch.to(device), places=to_device(self.places, device))


def busiest_part(batch: Batch, size: int) -> Batch:
    """For a trace: the batch as the rank with the most targets has it."""
    owners = batch.logits_indices // (len(batch.tokens) // size)
    return ContextGroup(size, rank=int(owners.bincount(minlength=1).argmax())).split(batch)


def check_context_parallel(size: int, world_size: int, spec: Spec, name: str) -> None:
    if size == 1:
        return
    problem = None
    if world_size % size:
        problem = f"the run has {counted(world_size, 'device')}. Set train.devices to a multiple of it"
    elif spec.state_shape is not None:
        problem = f"{name} is a Qwen3.5, whose gated DeltaNets take the tokens in order. Set it to 1"
    elif not is_ours(type(spec)):
        problem = f"{type(spec).__name__} is a family of your own, whose tokens may meet outside attention. Set it to 1"
    elif spec.heads % size:
        problem = f"{name} has {spec.heads} attention heads to share out. Set it to a divisor of that"
    if problem:
        raise UserError(f"train.context_parallel is {size}, and {problem}.")
