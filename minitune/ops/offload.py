"""Long examples: the input that each recomputed block keeps waits in RAM, and the MLP runs on a few tokens at a time.

At 100,000 tokens of an 8B model, those inputs are 24 GiB in all, and one MLP's activations are 8 GiB. Copies run
beside the compute: a block's input leaves while that block runs, and comes back while the block above it does.

The copies need pinned RAM. PyTorch rounds each such block up to a power of two, and keeps it for another of that size
alone. So an input is cut into pages of one size, which any later input can use again. Only its last is not full.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minitune.device import PINNED_BYTES, AsyncCopy, pinned_page

MLP_TOKENS = 4096


class Parked(NamedTuple):
    """A tensor that waits on the host."""

    pages: list[Tensor]
    shape: torch.Size


class HostStack:
    """One micro-batch's block inputs. They are pushed in forward, and popped in backward."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_host: list[Parked] = []
        self.prefetched: dict[int, tuple[Tensor, AsyncCopy]] = {}  # by place in the stack

    @contextmanager
    def parking(self, x: Tensor) -> Iterator[None]:
        """Whatever saves x for backward in here saves its place in the stack instead."""
        place = len(self.on_host)
        if place == 0:  # the last micro-batch's pages can be used again only once their copies are done
            AsyncCopy.finish_all(self.device)
        pieces = _cut_into_pages(x.detach())
        pages = [pinned_page(piece) for piece in pieces]
        copy = AsyncCopy(pieces, pages, self.device)
        shape = x.shape  # autograd keeps `pack`, so naming x in there would keep x on the device

        def pack(saved: Tensor) -> int | Tensor:
            return place if saved.shape == shape else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
            yield
        copy.wait()
        self.on_host.append(Parked(pages, shape))

    def _unpack(self, saved: int | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        place = saved
        x, copy = self.prefetched.pop(place) if place in self.prefetched else self._fetch(place)
        if place > 0:  # backward comes to the block below next
            self.prefetched[place - 1] = self._fetch(place - 1)
        copy.wait()
        return x

    def _fetch(self, place: int) -> tuple[Tensor, AsyncCopy]:
        """A tensor on the device, and the copy that is filling it."""
        pages, shape = self.on_host[place]
        x = torch.empty(shape, dtype=pages[0].dtype, device=self.device)
        return x, AsyncCopy(pages, _cut_into_pages(x), self.device)


def _cut_into_pages(x: Tensor) -> tuple[Tensor, ...]:
    return x.flatten().split(PINNED_BYTES // x.itemsize)


def in_chunks(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`mlp(x)`, with only one chunk's activations alive at a time, in backward too. `mlp` must not mix tokens."""
    if len(x) <= MLP_TOKENS:
        return mlp(x)
    outputs = [checkpoint(mlp, chunk, use_reentrant=False) for chunk in x.split(MLP_TOKENS)]
    return torch.cat(outputs)
