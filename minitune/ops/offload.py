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
        self.parked: list[Tensor] = []
        self.returning: dict[int, AsyncCopy] = {}

    @contextmanager
    def parking(self, x: Tensor) -> Iterator[None]:
        """Whatever saves x for backward in here saves its place in the stack instead."""
        leaving, place, shape = AsyncCopy(x.detach(), None), len(self.parked), x.shape
        with torch.autograd.graph.saved_tensors_hooks(lambda t: place if t.shape == shape else t, self._fetch):
            yield
        self.parked.append(leaving.result())

    def _fetch(self, saved: int | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        arriving = self.returning.pop(saved, None) or AsyncCopy(self.parked[saved], self.device)
        if saved > 0:
            self.returning[saved - 1] = AsyncCopy(self.parked[saved - 1], self.device)
        return arriving.result()


def in_chunks(rowwise: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`rowwise(x)`, with only one chunk's activations alive at a time, in backward too."""
    if len(x) <= MLP_ROWS:
        return rowwise(x)
    return torch.cat([checkpoint(rowwise, rows, use_reentrant=False) for rows in x.split(MLP_ROWS)])
