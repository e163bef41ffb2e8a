"""Long examples: the input that each recomputed block keeps waits in RAM, and the MLP runs on a few rows at a time.

At 100,000 tokens of an 8B model, those inputs are 24 GiB in all, and one MLP's activations are 8 GiB. Copies run
beside the compute: a block's input leaves while that block runs, and comes back while the block above it does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minitune.hardware import AsyncCopy

MLP_ROWS = 4096


class HostStack:
    """One micro-batch's block inputs. They are pushed in forward, and popped in backward."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_host: list[Tensor] = []
        self.prefetched: dict[int, AsyncCopy] = {}  # by place in the stack

    @contextmanager
    def parking(self, x: Tensor) -> Iterator[None]:
        """Whatever saves x for backward in here saves its place in the stack instead."""
        copy_to_host = AsyncCopy(x.detach(), None)
        place = len(self.on_host)
        shape = x.shape  # autograd keeps `pack`, so naming x in there would keep x on the device

        def pack(saved: Tensor) -> int | Tensor:
            return place if saved.shape == shape else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield
        self.on_host.append(copy_to_host.result())

    def _unpack(self, saved: int | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        place = saved
        copy = self.prefetched.pop(place, None)
        if copy is None:
            copy = AsyncCopy(self.on_host[place], self.device)
        if place > 0:  # backward comes to the block below next
            self.prefetched[place - 1] = AsyncCopy(self.on_host[place - 1], self.device)
        return copy.result()


def in_chunks(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`mlp(x)`, with only one chunk's activations alive at a time, in backward too. `mlp` must not mix rows."""
    if len(x) <= MLP_ROWS:
        return mlp(x)
    outputs = [checkpoint(mlp, chunk, use_reentrant=False) for chunk in x.split(MLP_ROWS)]
    return torch.cat(outputs)
