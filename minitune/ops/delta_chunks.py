"""The delta rule in chunks of 64 rows, where nearly all of it is matmuls. These are kernels/delta_rule.py's fallbacks.

In one chunk and head, S is the state that it starts from, and G the running sum of g. Then e = exp(G) is how much of S
each row sees, D[i, j] = exp(G[i] - G[j]) how much of row j, and f = exp(G[-1] - G) how much of a row the end sees.

    row i writes u[i] = beta[i] (v[i] - e[i] S^T k[i] - the sum over j < i of D[i, j] (k[i] . k[j]) u[j])

That is a triangular system. With A = beta D * K K^T below the diagonal, M = (1 + A)^-1, and P = D * Q K^T up to it:

    forward     U = M R, where R = beta (V - e K S)        what is written
                O = e Q S + P U                            what is read
                S' = e[-1] S + (f K)^T U                   the next chunk's state
    backward    dR = M^T (P^T dO + f K dS')                dA = -dR U^T
                dS = e[-1] dS' + (e Q)^T dO - (beta e K)^T dR

The rest of backward is the product rule. Only the two scans wait for another chunk: a chunk's S is its parent's S'.
Where a prefix is shared, several chunks have one parent, and their dS add up. All of it is in fp32.
"""

from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from minitune.device import is_traced
from minitune.ops.token_tree import CHUNK, Chunks


class Terms:
    """The inputs, and what is cheap to find from them, which is all [chunks, key heads, group or 1, rows, ...]."""

    def __init__(self, inputs: tuple[Tensor, ...], chunks: Chunks) -> None:
        self.inputs = inputs  # q, k, v, g and beta, each [tokens, key heads, group or 1, width]
        self.chunks = chunks

    @cached_property
    def qkv(self) -> list[Tensor]:
        return [self.in_chunks(x) for x in self.inputs[:3]]

    @cached_property
    def gates(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """G, e, f and beta."""
        g, beta = (self.in_chunks(x, zero_padding=True) for x in self.inputs[3:])  # it neither forgets nor writes
        total = g.cumsum(dim=3)
        return total, total.exp(), (total[..., -1:, :] - total).exp(), beta

    def decay(self) -> Tensor:
        total, *_ = self.gates
        return (total - total.mT).tril_().exp_().tril_()

    def for_scan(self, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What reads S, writes to it and keeps it, in U = M beta V - readers S and S' = kept S + writers^T U."""
        _, k, _ = self.qkv
        _, e, f, beta = self.gates
        return (inverse * (beta * e).mT) @ k, f * k, e[..., -1:, :]

    def levels(self) -> list[slice]:
        """The chunks that can be scanned at once. In a trace, the first level and the widest other stand for all."""
        first, *others = (slice(start, stop) for start, stop in pairwise([0, *accumulate(self.chunks.levels)]))
        if is_traced(self.inputs[0]) and others:
            others = [max(others, key=lambda level: level.stop - level.start)]
        return [first, *others]

    def in_chunks(self, x: Tensor, zero_padding: bool = False) -> Tensor:
        """[tokens, key heads, group, width] -> [chunks, key heads, group, CHUNK, width], in fp32."""
        rows = self.chunks.rows
        gathered = x.index_select(0, rows.flatten()).unflatten(0, rows.shape).movedim(1, 3)
        chunked = gathered.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return chunked.mul_(self.chunks.is_real[:, None, None]) if zero_padding else chunked

    def in_rows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The other way."""
        rows = x.movedim(3, 1).to(dtype, memory_format=torch.contiguous_format, copy=True)
        return rows.flatten(0, 1).index_select(0, self.chunks.places)


def solve_chunks(x: Terms) -> tuple[Tensor, Tensor]:
    """M and P."""
    q, k, _ = x.qkv
    *_, beta = x.gates
    decay = x.decay()
    system = beta * decay * (k @ k.mT)  # the solver reads only what is below the diagonal
    identity = torch.eye(CHUNK, device=k.device)
    return torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True), decay * (q @ k.mT)


def scan_forward(x: Terms, inverse: Tensor, scores: Tensor, firsts: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """O, like v, and each chunk's U and S'. `firsts` are the S of the chunks with no parent, if those are not zero."""
    q, k, v = x.qkv
    _, e, _, beta = x.gates
    readers, writers, kept = x.for_scan(inverse)
    written = (inverse * beta.mT) @ v
    starts = v.new_zeros(*v.shape[:3], k.shape[4], v.shape[4])
    ends = torch.empty_like(starts)
    if firsts is not None:
        starts[: len(firsts)] = firsts.unflatten(1, v.shape[1:3])

    for level in x.levels():
        if level.start:
            torch.index_select(ends, 0, x.chunks.parents[level], out=starts[level])
        if level.start or firsts is not None:
            written[level] -= readers[level] @ starts[level]
        torch.matmul(writers[level].mT, written[level], out=ends[level])
        ends[level].addcmul_(kept[level], starts[level])
    out = (scores @ written).addcmul_(e, q @ starts)
    return x.in_rows(out, x.inputs[2].dtype), written, ends


def scan_backward(x: Terms, inverse: Tensor, scores: Tensor, d_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each chunk's dR and dS'."""
    q, _, _ = x.qkv
    _, e, _, _ = x.gates
    readers, writers, kept = x.for_scan(inverse)
    d_out = x.in_chunks(d_rows, zero_padding=True)
    d_written = scores.mT @ d_out
    d_starts = (e * q).mT @ d_out
    d_ends = torch.zeros_like(d_starts)

    for level in reversed(x.levels()):
        d_written[level] += writers[level] @ d_ends[level]
        if level.start:
            d_start = torch.addcmul(d_starts[level], kept[level], d_ends[level])
            d_start -= readers[level].mT @ d_written[level]
            d_ends.index_add_(0, x.chunks.parents[level], d_start)
    return inverse.mT @ d_written, d_ends


def chunk_gradients(
    x: Terms, scores: Tensor, written: Tensor, ends: Tensor, d_rows: Tensor, d_right: Tensor, d_ends: Tensor
) -> list[Tensor]:
    """Those of the five inputs. For q and k, each head of a group has its own, and they are yet to be added up."""
    q, k, v = x.qkv
    _, e, f, beta = x.gates
    decay = x.decay()
    keys_by_keys = k @ k.mT
    d_out = x.in_chunks(d_rows, zero_padding=True)
    starts = ends.index_select(0, x.chunks.parents.clamp(min=0))
    starts[: x.chunks.levels[0]] = 0

    # Through S: the gradients of e Q in O, of -beta e K in R, and of f K in S'.
    d_reading = d_out @ starts.mT
    d_recalling = d_right @ starts.mT
    d_writing = written @ d_ends.mT

    # Between the rows of a chunk.
    d_scores = d_out @ written.mT
    d_system = (d_right @ written.mT).mul_(decay).tril_(-1).neg_()  # dA * D
    d_queries_by_keys = d_scores * decay
    d_keys_by_keys = beta * d_system
    dq = (d_queries_by_keys @ k).addcmul_(e, d_reading)
    dk = (d_queries_by_keys.mT @ q).add_((d_keys_by_keys + d_keys_by_keys.mT) @ k)
    dk.addcmul_(f, d_writing).addcmul_(beta * e, d_recalling, value=-1)

    recalled = e * _dot(d_recalling, k)
    d_beta = _dot(d_right, v) - recalled + _dot(d_system, keys_by_keys)

    # G is in D, e and f, and its last row is in all of f and in S' too.
    through_decay = (d_scores * scores).addcmul_(d_keys_by_keys, keys_by_keys).tril_(-1)
    through_f = f * _dot(d_writing, k)
    d_total = (through_decay - through_decay.mT).sum(dim=4, keepdim=True)
    d_total += e * _dot(d_reading, q) - beta * recalled - through_f
    d_last = (through_f.sum(dim=3) + e[..., -1, :] * _dot(starts, d_ends).sum(dim=3))[..., None]
    dg = d_total.flip(3).cumsum(dim=3).flip(3) + d_last

    gradients = dq, dk, beta * d_right, dg, d_beta
    return [x.in_rows(gradient, like.dtype) for gradient, like in zip(gradients, x.inputs, strict=True)]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Of each row."""
    return (a * b).sum(dim=-1, keepdim=True)
