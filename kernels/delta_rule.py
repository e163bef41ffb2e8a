"""The delta rule in four kernels. The maths, the names and the fallbacks are in minitune/ops/delta_chunks.py.

Two of them take each chunk and head on its own. The other two scan: a program keeps a few columns of one head's state
in its registers, and takes them through one run of chunks. Runs that do not wait for each other share a launch, so a
pack of unrelated examples is one launch, and a prompt with its answers is two.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import LEAST_DOT, cdiv, next_power_of_2

CHUNK = tl.constexpr(64)
TILE = tl.constexpr(16)  # columns of the keys or the values, at a time


@triton.jit
def _read_chunk(x: tl.tuple, chunk: tl.tensor, head: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its rows among the values' heads and among the keys', which of them are real, G and beta.

    Rows are a pair: the first, in int64, and the steps from there, which in int32 take half the registers.
    """
    _, _, _, g_ptr, beta_ptr, rows_ptr, is_real_ptr = x
    token = tl.load(rows_ptr + chunk * CHUNK)
    own = tl.arange(0, CHUNK)
    is_real = tl.load(is_real_ptr + chunk * CHUNK + own)
    places = (token * SIZES[0] + head, own * SIZES[0])
    key_places = (token * SIZES[1] + head // (SIZES[0] // SIZES[1]), own * SIZES[1])
    total = tl.cumsum(tl.load(g_ptr + places[0] + places[1], mask=is_real, other=0.0), axis=0)
    return places, key_places, is_real, total, tl.load(beta_ptr + places[0] + places[1], mask=is_real, other=0.0)


@triton.jit
def _load(ptr: tl.tensor, rows: tl.tuple, is_real: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    offsets = rows[1][:, None] * WIDTH + columns[None, :]
    inside = is_real[:, None] & (columns < WIDTH)[None, :]
    return tl.load(ptr + rows[0] * WIDTH + offsets, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _store(
    ptr: tl.tensor, rows: tl.tuple, is_real: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    offsets = rows[1][:, None] * WIDTH + columns[None, :]
    inside = is_real[:, None] & (columns < WIDTH)[None, :]
    tl.store(ptr + rows[0] * WIDTH + offsets, values, mask=inside)


@triton.jit
def _square(ptr: tl.tensor, here: tl.tensor) -> tl.tensor:
    """Where one chunk and head has its M, or its P."""
    return ptr + here * CHUNK * CHUNK + (tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :])


@triton.jit
def _decays(total: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """e and f, as columns, and e[-1]."""
    last = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, total, 0.0), axis=0)
    return tl.exp(total)[:, None], tl.exp(last - total)[:, None], tl.exp(last)


@triton.jit
def _between_rows(total: tl.tensor) -> tl.tensor:
    """D."""
    is_seen = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    return tl.exp(tl.where(is_seen, total[:, None] - total[None, :], -float("inf")))


@triton.jit
def _solve(
    x: tl.tuple, inverse_ptr: tl.tensor, scores_ptr: tl.tensor, SIZES: tl.constexpr, PRECISION: tl.constexpr
) -> None:
    """SIZES are the heads, the key heads, the keys' width and the values'."""
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    _, key_places, is_real, total, beta = _read_chunk(x, chunk, head, SIZES)
    keys_by_keys = tl.zeros([CHUNK, CHUNK], tl.float32)
    queries_by_keys = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, SIZES[2], TILE):
        q = _load(x[0], key_places, is_real, start + tl.arange(0, TILE), SIZES[2])
        k = _load(x[1], key_places, is_real, start + tl.arange(0, TILE), SIZES[2])
        keys_by_keys += tl.dot(k, tl.trans(k), input_precision=PRECISION)
        queries_by_keys += tl.dot(q, tl.trans(k), input_precision=PRECISION)

    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    here = chunk * SIZES[0] + head
    decay = _between_rows(total)
    tl.store(_square(scores_ptr, here), decay * queries_by_keys)

    # Invert ever larger blocks on the diagonal. Two neighbours' inverses, and what lies between them, give theirs.
    system = tl.where(i > j, beta[:, None] * decay * keys_by_keys, 0.0)
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -system, 0.0))
    size = 2
    while size < CHUNK:
        between = tl.where((i // size) ^ (j // size) == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision=PRECISION), inverse, input_precision=PRECISION)
        size *= 2
    tl.store(_square(inverse_ptr, here), inverse)


@triton.jit(do_not_specialize=["first_run"])
def _forward(
    x: tl.tuple,
    tree: tl.tuple,
    inverse_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    written_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    first_run: tl.tensor,
    SIZES: tl.constexpr,
    PRECISION: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    runs_ptr, in_order_ptr, parents_ptr = tree
    run = runs_ptr + 4 * (first_run + tl.program_id(0))
    head = tl.program_id(1)
    columns = tl.program_id(2) * TILE + tl.arange(0, TILE)
    keys = tl.arange(0, KEYS)
    own = tl.arange(0, CHUNK)

    first = tl.load(in_order_ptr + tl.load(run))
    parent = tl.load(parents_ptr + first)
    is_key = keys < SIZES[2]
    state = tl.zeros([KEYS, TILE], tl.float32)
    if parent >= 0:
        state = _load(ends_ptr, ((parent * SIZES[0] + head) * SIZES[2], keys), is_key, columns, SIZES[3])
    elif firsts_ptr is not None:  # the chunks with no parent come first
        state = _load(firsts_ptr, ((first * SIZES[0] + head) * SIZES[2], keys), is_key, columns, SIZES[3])

    for place in range(tl.load(run), tl.load(run + 1)):
        chunk = tl.load(in_order_ptr + place)
        here = chunk * SIZES[0] + head
        places, key_places, is_real, total, beta = _read_chunk(x, chunk, head, SIZES)
        e, f, kept = _decays(total)

        out = e * tl.dot(_load(x[0], key_places, is_real, keys, SIZES[2]), state, input_precision=PRECISION)
        k = _load(x[1], key_places, is_real, keys, SIZES[2])
        v = _load(x[2], places, is_real, columns, SIZES[3])
        right = beta[:, None] * (v - e * tl.dot(k, state, input_precision=PRECISION))
        written = tl.dot(tl.load(_square(inverse_ptr, here)), right, input_precision=PRECISION)
        _store(written_ptr, (here * CHUNK, own), is_real, columns, SIZES[3], written)

        out += tl.dot(tl.load(_square(scores_ptr, here)), written, input_precision=PRECISION)
        _store(out_ptr, places, is_real, columns, SIZES[3], out)

        k = _load(x[1], key_places, is_real, keys, SIZES[2])  # again, which frees its registers meanwhile
        state = kept * state + tl.dot(tl.trans(k), f * written, input_precision=PRECISION)
        _store(ends_ptr, (here * SIZES[2], keys), is_key, columns, SIZES[3], state)


@triton.jit(do_not_specialize=["first_run"])
def _backward(
    x: tl.tuple,
    tree: tl.tuple,
    inverse_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    d_right_ptr: tl.tensor,
    d_ends_ptr: tl.tensor,
    d_starts_ptr: tl.tensor,
    first_run: tl.tensor,
    SIZES: tl.constexpr,
    PRECISION: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Each run leaves its first chunk's dS in `d_starts`, where the run before it adds them up in a fixed order."""
    runs_ptr, in_order_ptr, _ = tree
    number = (first_run + tl.program_id(0)).to(tl.int64)
    run = runs_ptr + 4 * number
    head = tl.program_id(1)
    columns = tl.program_id(2) * TILE + tl.arange(0, TILE)
    keys = tl.arange(0, KEYS)
    own = tl.arange(0, CHUNK)
    is_key = keys < SIZES[2]

    d_state = tl.zeros([KEYS, TILE], tl.float32)
    for child in range(tl.load(run + 2), tl.load(run + 3)):
        d_state += _load(d_starts_ptr, ((child * SIZES[0] + head) * SIZES[2], keys), is_key, columns, SIZES[3])

    stop = tl.load(run + 1)
    for done in range(0, stop - tl.load(run)):
        chunk = tl.load(in_order_ptr + stop - 1 - done)
        here = chunk * SIZES[0] + head
        places, key_places, is_real, total, beta = _read_chunk(x, chunk, head, SIZES)
        e, f, kept = _decays(total)
        _store(d_ends_ptr, (here * SIZES[2], keys), is_key, columns, SIZES[3], d_state)

        d_out = _load(d_out_ptr, places, is_real, columns, SIZES[3])
        q = _load(x[0], key_places, is_real, keys, SIZES[2])
        d_start = kept * d_state + tl.dot(tl.trans(q), e * d_out, input_precision=PRECISION)
        d_written = tl.dot(tl.trans(tl.load(_square(scores_ptr, here))), d_out, input_precision=PRECISION)

        k = _load(x[1], key_places, is_real, keys, SIZES[2])
        d_written += f * tl.dot(k, d_state, input_precision=PRECISION)
        d_right = tl.dot(tl.trans(tl.load(_square(inverse_ptr, here))), d_written, input_precision=PRECISION)
        _store(d_right_ptr, (here * CHUNK, own), is_real, columns, SIZES[3], d_right)
        d_state = d_start - tl.dot(tl.trans(k), beta[:, None] * e * d_right, input_precision=PRECISION)
    _store(d_starts_ptr, ((number * SIZES[0] + head) * SIZES[2], keys), is_key, columns, SIZES[3], d_state)


@triton.jit
def _gradients(
    x: tl.tuple,
    parents_ptr: tl.tensor,
    saved: tl.tuple,
    gradients: tl.tuple,
    SIZES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    scores_ptr, written_ptr, ends_ptr, d_out_ptr, d_right_ptr, d_ends_ptr = saved
    dq_ptr, dk_ptr, dv_ptr, dg_ptr, d_beta_ptr = gradients
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    here = chunk * SIZES[0] + head
    parent = tl.load(parents_ptr + chunk)
    own = tl.arange(0, CHUNK)
    rows = (here * CHUNK, own)
    places, key_places, is_real, total, beta = _read_chunk(x, chunk, head, SIZES)
    e, f, kept = _decays(total)

    # Between the rows of a chunk.
    d_scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_system = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_beta = tl.zeros([CHUNK], tl.float32)
    for start in range(0, SIZES[3], TILE):
        columns = start + tl.arange(0, TILE)
        written = tl.trans(_load(written_ptr, rows, is_real, columns, SIZES[3]))
        d_right = _load(d_right_ptr, rows, is_real, columns, SIZES[3])
        d_scores += tl.dot(_load(d_out_ptr, places, is_real, columns, SIZES[3]), written, input_precision=PRECISION)
        d_system -= tl.dot(d_right, written, input_precision=PRECISION)
        d_beta += tl.sum(d_right * _load(x[2], places, is_real, columns, SIZES[3]), axis=1)
        _store(dv_ptr, places, is_real, columns, SIZES[3], beta[:, None] * d_right)

    keys_by_keys = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, SIZES[2], TILE):
        k = _load(x[1], key_places, is_real, start + tl.arange(0, TILE), SIZES[2])
        keys_by_keys += tl.dot(k, tl.trans(k), input_precision=PRECISION)

    is_below = own[:, None] > own[None, :]
    decay = _between_rows(total)
    d_system = tl.where(is_below, d_system * decay, 0.0)
    d_beta += tl.sum(d_system * keys_by_keys, axis=1)
    d_queries_by_keys = d_scores * decay
    d_keys_by_keys = beta[:, None] * d_system
    scores = tl.load(_square(scores_ptr, here))
    through_decay = tl.where(is_below, d_scores * scores + d_keys_by_keys * keys_by_keys, 0.0)
    d_total = tl.sum(through_decay, axis=1) - tl.sum(through_decay, axis=0)
    d_keys_by_keys += tl.trans(d_keys_by_keys)

    # Through S, a few of its rows at a time.
    d_last = 0.0
    for top in range(0, SIZES[2], TILE):
        keys = top + tl.arange(0, TILE)
        is_key = keys < SIZES[2]
        start_rows = ((parent * SIZES[0] + head) * SIZES[2], keys)
        is_in_start = keys < tl.where(parent >= 0, SIZES[2], 0)  # with no parent, S is zero
        d_reading = tl.zeros([CHUNK, TILE], tl.float32)
        d_recalling = tl.zeros([CHUNK, TILE], tl.float32)
        d_writing = tl.zeros([CHUNK, TILE], tl.float32)
        for start in range(0, SIZES[3], TILE):
            columns = start + tl.arange(0, TILE)
            state = tl.trans(_load(ends_ptr, start_rows, is_in_start, columns, SIZES[3]))
            d_end = tl.trans(_load(d_ends_ptr, (here * SIZES[2], keys), is_key, columns, SIZES[3]))
            d_out = _load(d_out_ptr, places, is_real, columns, SIZES[3])
            d_reading += tl.dot(d_out, state, input_precision=PRECISION)
            d_right = _load(d_right_ptr, rows, is_real, columns, SIZES[3])
            d_recalling += tl.dot(d_right, state, input_precision=PRECISION)
            written = _load(written_ptr, rows, is_real, columns, SIZES[3])
            d_writing += tl.dot(written, d_end, input_precision=PRECISION)
            d_last += kept * tl.sum(state * d_end)

        q = _load(x[0], key_places, is_real, keys, SIZES[2])
        k = _load(x[1], key_places, is_real, keys, SIZES[2])
        dq = tl.dot(d_queries_by_keys, k, input_precision=PRECISION) + e * d_reading
        _store(dq_ptr, places, is_real, keys, SIZES[2], dq)
        dk = tl.dot(tl.trans(d_queries_by_keys), q, input_precision=PRECISION)
        dk += tl.dot(d_keys_by_keys, k, input_precision=PRECISION) + f * d_writing - beta[:, None] * e * d_recalling
        _store(dk_ptr, places, is_real, keys, SIZES[2], dk)

        recalled = tl.sum(e * d_recalling * k, axis=1)
        through_f = tl.sum(f * d_writing * k, axis=1)
        d_beta -= recalled
        d_total += tl.sum(e * d_reading * q, axis=1) - beta * recalled - through_f
        d_last += tl.sum(through_f)

    tl.store(dg_ptr + places[0] + places[1], tl.cumsum(d_total, axis=0, reverse=True) + d_last, mask=is_real)
    tl.store(d_beta_ptr + places[0] + places[1], d_beta, mask=is_real)


# Each `x` is a `Terms`, of which a kernel reads only the inputs and the chunks.


def solve_chunks(x: Any) -> tuple[Tensor, Tensor]:
    inverse = _for_each_chunk(x, CHUNK.value, CHUNK.value)
    scores = torch.empty_like(inverse)
    _solve[len(inverse), _heads(x)](_pointers(x), inverse, scores, **_constants(x))
    return inverse, scores


def scan_forward(x: Any, inverse: Tensor, scores: Tensor, firsts: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    _, k, v, _, _ = x.inputs
    out = torch.empty_like(v)
    written = _for_each_chunk(x, CHUNK.value, v.shape[3])
    ends = _for_each_chunk(x, k.shape[3], v.shape[3])
    firsts = None if firsts is None else firsts.contiguous()
    for runs in _depths(x):
        _scan(_forward, x, runs, inverse, scores, firsts, out, written, ends)
    return out, written, ends


def scan_backward(x: Any, inverse: Tensor, scores: Tensor, d_rows: Tensor) -> tuple[Tensor, Tensor]:
    _, k, v, _, _ = x.inputs
    d_right = _for_each_chunk(x, CHUNK.value, v.shape[3])
    d_ends = _for_each_chunk(x, k.shape[3], v.shape[3])
    d_starts = d_ends.new_empty(len(x.chunks.runs), *d_ends.shape[1:])
    for runs in reversed(_depths(x)):
        _scan(_backward, x, runs, inverse, scores, d_rows, d_right, d_ends, d_starts)
    return d_right, d_ends


def chunk_gradients(x: Any, *saved: Tensor) -> list[Tensor]:
    v = x.inputs[2]
    gradients = [like.new_empty(*v.shape[:3], like.shape[3]) for like in x.inputs]
    _gradients[len(x.chunks.rows), _heads(x)](_pointers(x), x.chunks.parents, saved, tuple(gradients), **_constants(x))
    return gradients


def _scan(kernel: Any, x: Any, runs: range, *tensors: Tensor | None) -> None:
    _, k, v, _, _ = x.inputs
    tree = (x.chunks.runs, x.chunks.in_order, x.chunks.parents)
    grid = (len(runs), _heads(x), cdiv(v.shape[3], TILE.value))
    keys = max(LEAST_DOT, next_power_of_2(k.shape[3]))
    kernel[grid](_pointers(x), tree, *tensors, runs.start, KEYS=keys, **_constants(x))


def _depths(x: Any) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(x.chunks.depths)])]


def _for_each_chunk(x: Any, height: int, width: int) -> Tensor:
    v: Tensor = x.inputs[2]
    return v.new_empty(len(x.chunks.rows), *v.shape[1:3], height, width, dtype=torch.float32)


def _heads(x: Any) -> int:
    return int(x.inputs[2].shape[1:3].numel())


def _pointers(x: Any) -> tuple[Tensor, ...]:
    return *x.inputs, x.chunks.rows, x.chunks.is_real


def _constants(x: Any) -> dict[str, Any]:
    _, k, v, _, _ = x.inputs
    # Tensor cores take fp32 as tf32, which has three bits more than bf16. Three such products are as good as fp32.
    precision = "tf32" if v.dtype == torch.bfloat16 else "tf32x3"
    return {
        "SIZES": (_heads(x), k.shape[1], k.shape[3], v.shape[3]),
        "PRECISION": "ieee" if torch.version.hip else precision,
        "num_warps": 8,
        "num_stages": 1,
    }
