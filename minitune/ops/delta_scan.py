"""The part of the chunked delta rule in which each chunk waits for the one before it. For one chunk and head:

    forward     U = values - readers S                  S' = decay S + writers^T U
    backward    dU += writers dS'                       dS += decay dS' - readers^T dU

A chunk's S is its parent's S'. Where a prefix is shared, several chunks have one parent, and their dS add up.
These PyTorch fallbacks take a level at a time, so their launches grow only with the longest example's length.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from minitune.hardware import is_traced


def scan_forward(
    values: Tensor,
    readers: Tensor,
    writers: Tensor,
    decays: Tensor,
    parents: Tensor,
    levels: Sequence[int],
    firsts: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk's U, S and S'.

    values: [chunks, heads, rows, value width]. readers and writers: [chunks, heads, rows, key width].
    decays: [chunks, heads]. `firsts` are the S of the first level, if those are not zero.
    """
    n_chunks, heads, _, value_width = values.shape
    written = values.clone()
    starts = values.new_zeros(n_chunks, heads, readers.shape[3], value_width)
    ends = torch.empty_like(starts)
    if firsts is not None:
        starts[: len(firsts)] = firsts
    for level in _slices(levels, is_traced(values)):
        if level.start:
            torch.index_select(ends, 0, parents[level], out=starts[level])
        if level.start or firsts is not None:
            written[level] -= readers[level] @ starts[level]
        torch.matmul(writers[level].mT, written[level], out=ends[level])
        ends[level].addcmul_(decays[level, :, None, None], starts[level])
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
    for level in reversed(_slices(levels, is_traced(d_written))):
        d_values[level] += writers[level] @ d_ends[level]
        if level.start:
            d_start = torch.addcmul(d_starts[level], decays[level, :, None, None], d_ends[level])
            d_start -= readers[level].mT @ d_values[level]
            d_ends.index_add_(0, parents[level], d_start)
    return d_values, d_ends


def _slices(levels: Sequence[int], only_for_memory: bool) -> list[slice]:
    """Each level's chunks. In a trace, the first level and the widest of the others stand for all."""
    first, *others = (slice(start, stop) for start, stop in pairwise([0, *accumulate(levels)]))
    if only_for_memory and others:
        others = [max(others, key=lambda level: level.stop - level.start)]
    return [first, *others]
