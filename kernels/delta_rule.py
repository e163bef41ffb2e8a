"""The delta rule's walk from chunk to chunk, in one launch. The maths and the fallbacks are in ops/delta_scan.py.

No column of a state needs another. So a program takes a few columns of one head through all the chunks, in their
order, and waits for no other program. A chunk's parent need not be the chunk before, so states go through memory.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv, next_power_of_2

TILE = 16  # columns for one program, and rows for one product: the least that `tl.dot` takes


@triton.jit
def _tile(index: tl.tensor, rows: tl.tensor, cols: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The offsets of these rows and columns, in matrix number `index` of a stack of them."""
    return (index * HEIGHT + rows[:, None]) * WIDTH + cols[None, :]


@triton.jit(do_not_specialize=["n_chunks"])
def _forward(
    values_ptr: tl.tensor,
    readers_ptr: tl.tensor,
    writers_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    written_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    n_chunks: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    keys = tl.arange(0, KEY_BLOCK)
    in_values = (cols < VALUE)[None, :]
    in_keys = (keys < KEY)[None, :]
    in_state = (keys < KEY)[:, None] & in_values

    for chunk in range(n_chunks):
        here = head + tl.cast(chunk, tl.int64) * HEADS
        parent = tl.load(parents_ptr + chunk)
        start = tl.zeros([KEY_BLOCK, TILE], tl.float32)
        if parent >= 0:
            start = tl.load(ends_ptr + _tile(parent * HEADS + head, keys, cols, KEY, VALUE), mask=in_state, other=0.0)
        elif firsts_ptr is not None:  # the chunks with no parent come first
            start = tl.load(firsts_ptr + _tile(here, keys, cols, KEY, VALUE), mask=in_state, other=0.0)
        end = start * tl.load(decays_ptr + here)
        for first_row in range(0, CHUNK, TILE):
            rows = first_row + tl.arange(0, TILE)
            at_keys = _tile(here, rows, keys, CHUNK, KEY)
            at_values = _tile(here, rows, cols, CHUNK, VALUE)
            readers = tl.load(readers_ptr + at_keys, mask=in_keys, other=0.0)
            written = tl.load(values_ptr + at_values, mask=in_values, other=0.0)
            written -= tl.dot(readers, start, input_precision="ieee")
            tl.store(written_ptr + at_values, written, mask=in_values)
            writers = tl.load(writers_ptr + at_keys, mask=in_keys, other=0.0)
            end += tl.dot(tl.trans(writers), written, input_precision="ieee")
        at_state = _tile(here, keys, cols, KEY, VALUE)
        tl.store(starts_ptr + at_state, start, mask=in_state)
        tl.store(ends_ptr + at_state, end, mask=in_state)
        tl.debug_barrier()  # another of this program's threads may load what this one has stored


@triton.jit(do_not_specialize=["n_chunks"])
def _backward(
    d_written_ptr: tl.tensor,
    d_starts_ptr: tl.tensor,
    readers_ptr: tl.tensor,
    writers_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    d_values_ptr: tl.tensor,
    d_ends_ptr: tl.tensor,
    n_chunks: tl.tensor,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    keys = tl.arange(0, KEY_BLOCK)
    in_values = (cols < VALUE)[None, :]
    in_keys = (keys < KEY)[None, :]
    in_state = (keys < KEY)[:, None] & in_values

    for done in range(n_chunks):
        chunk = tl.cast(n_chunks - 1 - done, tl.int64)  # its children have all added to its dS' by now
        here = head + chunk * HEADS
        at_state = _tile(here, keys, cols, KEY, VALUE)
        d_end = tl.load(d_ends_ptr + at_state, mask=in_state, other=0.0)
        d_start = tl.load(d_starts_ptr + at_state, mask=in_state, other=0.0) + d_end * tl.load(decays_ptr + here)
        for first_row in range(0, CHUNK, TILE):
            rows = first_row + tl.arange(0, TILE)
            at_keys = _tile(here, rows, keys, CHUNK, KEY)
            at_values = _tile(here, rows, cols, CHUNK, VALUE)
            writers = tl.load(writers_ptr + at_keys, mask=in_keys, other=0.0)
            d_values = tl.load(d_written_ptr + at_values, mask=in_values, other=0.0)
            d_values += tl.dot(writers, d_end, input_precision="ieee")
            tl.store(d_values_ptr + at_values, d_values, mask=in_values)
            readers = tl.load(readers_ptr + at_keys, mask=in_keys, other=0.0)
            d_start -= tl.dot(tl.trans(readers), d_values, input_precision="ieee")
        parent = tl.load(parents_ptr + chunk)
        if parent >= 0:
            target = d_ends_ptr + _tile(parent * HEADS + head, keys, cols, KEY, VALUE)
            d_parent = tl.load(target, mask=in_state, other=0.0) + d_start
            tl.debug_barrier()  # every thread has loaded before any stores,
            tl.store(target, d_parent, mask=in_state)
            tl.debug_barrier()  # and has stored before any loads again


def scan_forward(
    values: Tensor,
    readers: Tensor,
    writers: Tensor,
    decays: Tensor,
    parents: Tensor,
    levels: Sequence[int],
    firsts: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    n_chunks, heads, _, value_width = values.shape
    inputs = [x.contiguous() for x in (values, readers, writers, decays, parents)]
    written = values.new_empty(values.shape)
    starts = values.new_empty(n_chunks, heads, readers.shape[3], value_width)
    ends = torch.empty_like(starts)
    grid, constants = _launch(values, readers)
    if firsts is not None:
        firsts = firsts.contiguous()
    _forward[grid](*inputs, firsts, written, starts, ends, n_chunks, **constants)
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
    inputs = [x.contiguous() for x in (d_written, d_starts, readers, writers, decays, parents)]
    d_values = d_written.new_empty(d_written.shape)
    d_ends = d_starts.new_zeros(d_starts.shape)
    grid, constants = _launch(d_written, readers)
    _backward[grid](*inputs, d_values, d_ends, len(d_written), **constants)
    return d_values, d_ends


def _launch(values: Tensor, readers: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    _, heads, rows, value_width = values.shape
    key_width = readers.shape[3]
    constants = {
        "HEADS": heads,
        "CHUNK": rows,
        "KEY": key_width,
        "VALUE": value_width,
        "KEY_BLOCK": max(TILE, next_power_of_2(key_width)),
        "TILE": TILE,
        "num_warps": 8,
        "num_stages": 1,  # no load may be moved ahead of the store that it waits for
    }
    return (heads, cdiv(value_width, TILE)), constants
