"""The part of the chunked delta rule in which each chunk waits for the one before it. For one chunk and head:

    forward     U = values - readers S                  S' = decay S + writers^T U
    backward    dU += writers dS'                       dS += decay dS' - readers^T dU

A chunk's S is its parent's S'. Where a prefix is shared, several chunks have one parent, and their dS add up.
The twins take a level at a time, so their launches grow with the longest example, and not with the number of examples.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.ops.backend import Backend
from minitune.ops.row_tree import Chunks


class Scan(torch.autograd.Function):
    """Gives each chunk's U and S, and the S' of each segment's last chunk.

    values: [chunks, heads, rows, value width]. readers and writers: [chunks, heads, rows, key width].
    decays: [chunks, heads].
    """

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, readers: Tensor, writers: Tensor, decays: Tensor, chunks: Chunks, backend: Backend
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, readers, writers, decays = (x.contiguous() for x in (values, readers, writers, decays))
        scan = backend.pick("delta_rule", scan_forward)
        written, starts, ends = scan(values, readers, writers, decays, chunks.parents, chunks.levels)
        ctx.save_for_backward(readers, writers, decays, written, starts)
        ctx.chunks = chunks
        ctx.backend = backend
        last_states = ends.index_select(0, chunks.last)
        ctx.mark_non_differentiable(last_states)
        return written, starts, last_states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_written: Tensor, d_starts: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        readers, writers, decays, written, starts = ctx.saved_tensors
        chunks = ctx.chunks
        scan = ctx.backend.pick("delta_rule", scan_backward)
        gradients = d_written.contiguous(), d_starts.contiguous()
        d_values, d_ends = scan(*gradients, readers, writers, decays, chunks.parents, chunks.levels)

        # These wait for nothing.
        d_readers = -(d_values @ starts.mT)
        d_writers = written @ d_ends.mT
        d_decays = (starts * d_ends).sum(dim=(2, 3))
        return d_values, d_readers, d_writers, d_decays, None, None


def scan_forward(
    values: Tensor, readers: Tensor, writers: Tensor, decays: Tensor, parents: Tensor, levels: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk's U, S and S'."""
    n_chunks, heads, _, value_width = values.shape
    written = values.clone()
    starts = values.new_zeros(n_chunks, heads, readers.shape[3], value_width)
    ends = torch.empty_like(starts)
    for level in _slices(levels):
        if level.start:
            torch.index_select(ends, 0, parents[level], out=starts[level])
            written[level] -= readers[level] @ starts[level]
        ends[level] = decays[level, :, None, None] * starts[level] + writers[level].mT @ written[level]
    return written, starts, ends


def scan_backward(
    d_written: Tensor,
    d_starts: Tensor,
    readers: Tensor,
    writers: Tensor,
    decays: Tensor,
    parents: Tensor,
    levels: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Each chunk's whole dU, and its dS'."""
    d_values = d_written.clone()
    d_ends = torch.zeros_like(d_starts)
    for level in reversed(list(_slices(levels))):
        d_values[level] += writers[level] @ d_ends[level]
        if level.start:
            through_state = decays[level, :, None, None] * d_ends[level] - readers[level].mT @ d_values[level]
            d_ends.index_add_(0, parents[level], d_starts[level] + through_state)
    return d_values, d_ends


def _slices(levels: Sequence[int]) -> Iterator[slice]:
    return (slice(start, stop) for start, stop in pairwise([0, *accumulate(levels)]))
