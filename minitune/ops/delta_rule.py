"""The gated delta rule (Yang et al., 2024): attention with a memory of fixed size, in place of every earlier key.

Each head keeps a state S, [key width, value width], which maps keys to values. For each token:

    S = exp(g) S                    forget a little; g is below 0
    S = S + beta k (v - S^T k)^T    move what k recalls towards v
    o = S^T q                       read

S starts at zero with each example. A branch starts from the S that its shared prefix ended with. The reference takes
a token at a time.

The fused form takes chunks of 64 rows, where nearly all of it is matmuls over all the chunks at once.

In one chunk and head, S is the state that it starts from, and G the running sum of g. Then e = exp(G) is how much of S
each row sees, D[i, j] = exp(G[i] - G[j]) how much of row j, and f = exp(G[-1] - G) how much of a row the end sees.

    row i writes u[i] = beta[i] (v[i] - e[i] S^T k[i] - the sum over j < i of D[i, j] (k[i] . k[j]) u[j])

That is a triangular system. With A = beta D * K K^T below the diagonal, and M = (1 + A)^-1:

    U = M R, where R = beta (V - e K S)             what is written
    O = e Q S + (D * Q K^T) U                       what is read, with D zero above its diagonal
    S' = e[-1] S + (f K)^T U                        the next chunk's state

Only U and S' wait for the chunk before. They are delta_scan.py. Backward keeps M, U and S, and gets through the system
by dR = M^T dU and dA = -dR U^T. The rest of it is the product rule. All of it is in fp32.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.ops.backend import Backend
from minitune.ops.delta_scan import scan_backward, scan_forward
from minitune.ops.edits import reference
from minitune.ops.token_tree import CHUNK, NONE, Chunks, TokenTree

MOST_VALUES = 2**23  # at a time. Backward holds some twenty tensors of that size.


@reference("delta_rule", checksum="e1d7ce3c")
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    tree: TokenTree,
    backend: Backend,
    firsts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs, like v, and each segment's last state, which only generating needs and which has no gradient.

    q and k: [tokens, key heads, width]. v: [tokens, heads, width]. g and beta: [tokens, heads] in fp32. Generating also
    gives `firsts`: the state that each segment starts from. Those then share no prefix.
    """
    if backend.fuses("delta_rule"):
        return chunked_delta_rule(q, k, v, g, beta, tree.chunks, backend, firsts)

    _, heads, value_width = v.shape
    states = {NONE: v.new_zeros(1, heads, k.shape[2], value_width, dtype=torch.float32)}  # after each row
    given = {} if firsts is None else dict(zip(tree.bounds, firsts.split(1), strict=False))  # before a row
    outputs = []
    tokens = zip(q.split(1), k.split(1), v.split(1), g.split(1), beta.split(1), strict=True)
    for row, token in enumerate(tokens):
        output, states[row] = delta_step(given.get(row, states[tree.previous[row]]), *token)
        outputs.append(output)
    last_states = [states[end - 1].detach() for end in tree.bounds[1:]]
    return torch.cat(outputs), torch.cat(last_states)


@reference("delta_rule", checksum="a9ffaddb")
def delta_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """One token of each of n sequences: their outputs, and their new states. state: [n, heads, key, value] in fp32."""
    group = v.shape[1] // k.shape[1]  # neighbouring heads share a query and a key
    q = q.float().repeat_interleave(group, dim=1)[..., None]
    k = k.float().repeat_interleave(group, dim=1)[..., None]

    state = state * g.exp()[..., None, None]
    recalled = (state * k).sum(dim=2)
    correction = beta[..., None] * (v - recalled)
    state = state + k * correction[:, :, None]
    return (state * q).sum(dim=2).to(v.dtype), state


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks, backend: Backend, firsts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`gated_delta_rule`. A long batch goes a few heads at a time."""
    key_heads = k.shape[1]
    n_values = chunks.rows.numel() * v.shape[1:].numel()
    at_once = math.ceil(key_heads / math.ceil(n_values / MOST_VALUES))
    grouped = (x.view(len(x), key_heads, -1, x.shape[2]) for x in (q, k, v, g[..., None], beta[..., None]))
    pieces = [x.split(at_once, dim=1) for x in grouped]
    first_states = [None] * len(pieces[0]) if firsts is None else firsts.split(at_once * v.shape[1] // key_heads, dim=1)
    parts = zip(*pieces, first_states, strict=True)
    outputs, last_states = zip(*(ChunkedDeltaRule.apply(*part, chunks, backend) for part in parts), strict=True)
    return torch.cat(outputs, dim=1).flatten(1, 2), torch.cat(last_states, dim=1).flatten(1, 2)


class Terms:
    """The inputs in chunks, and what is cheap to find from them. All are [chunks, key heads, group or 1, rows, ...]."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks) -> None:
        self.q, self.k, self.v = (_in_chunks(x, chunks) for x in (q, k, v))
        self.is_real = chunks.is_real[:, None, None]  # padding neither forgets nor writes
        self.beta = _in_chunks(beta, chunks) * self.is_real
        total = (_in_chunks(g, chunks) * self.is_real).cumsum(dim=3)  # G
        self.e = total.exp()
        self.f = (total[..., -1:, :] - total).exp()
        self.decay = (total - total.mT).tril_().exp_().tril_()  # D
        self.keys_by_keys = self.k @ self.k.mT
        self.scores = self.decay * (self.q @ self.k.mT)

    def for_scan(self, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What reads S and what writes to it, in U = M beta V - readers S and in S' = e[-1] S + writers^T U."""
        readers = (inverse * (self.beta * self.e).mT) @ self.k
        return readers.flatten(1, 2), (self.f * self.k).flatten(1, 2), self.e[..., -1, 0].flatten(1, 2)


class ChunkedDeltaRule(torch.autograd.Function):
    """Takes [tokens, key heads, group or 1, width]. Gives the outputs so, and each segment's last state."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        firsts: Tensor | None,
        chunks: Chunks,
        backend: Backend,
    ) -> tuple[Tensor, Tensor]:
        x = Terms(q, k, v, g, beta, chunks)
        system = x.beta * x.decay * x.keys_by_keys  # the solver reads only what is below the diagonal
        identity = torch.eye(CHUNK, device=v.device)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)

        values = ((inverse * x.beta.mT) @ x.v).flatten(1, 2)
        scan = backend.pick("delta_rule", scan_forward)
        scanned = scan(values, *x.for_scan(inverse), chunks.parents, chunks.levels, firsts)
        written, starts, ends = (y.unflatten(1, v.shape[1:3]) for y in scanned)
        out = (x.scores @ written).addcmul_(x.e, x.q @ starts)

        ctx.save_for_backward(q, k, v, g, beta, inverse, written, starts)
        ctx.chunks = chunks
        ctx.backend = backend
        last_states = ends.index_select(0, chunks.last)
        ctx.mark_non_differentiable(last_states)
        return _in_rows(out, chunks, v.dtype), last_states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, inverse, written, starts = ctx.saved_tensors
        chunks = ctx.chunks
        x = Terms(q, k, v, g, beta, chunks)
        d_out = _in_chunks(d_rows, chunks).mul_(x.is_real)

        # From O to U and S, and from each chunk to those before it.
        d_written = (x.scores.mT @ d_out).flatten(1, 2)
        d_starts = ((x.e * x.q).mT @ d_out).flatten(1, 2)
        scan = ctx.backend.pick("delta_rule", scan_backward)
        scanned = scan(d_written, d_starts, *x.for_scan(inverse), chunks.parents, chunks.levels)
        d_written, d_ends = (y.unflatten(1, v.shape[1:3]) for y in scanned)
        d_right = inverse.mT @ d_written  # dR

        # Through S: the gradients of e Q in O, of -beta e K in R, and of f K in S'.
        d_reading = d_out @ starts.mT
        d_recalling = d_right @ starts.mT
        d_writing = written @ d_ends.mT

        # Between the rows of a chunk.
        d_scores = d_out @ written.mT
        d_system = (d_right @ written.mT).mul_(x.decay).tril_(-1).neg_()  # dA * D
        d_queries_by_keys = d_scores * x.decay
        d_keys_by_keys = x.beta * d_system
        dq = (d_queries_by_keys @ x.k).addcmul_(x.e, d_reading)
        dk = (d_queries_by_keys.mT @ x.q).add_((d_keys_by_keys + d_keys_by_keys.mT) @ x.k)
        dk.addcmul_(x.f, d_writing).addcmul_(x.beta * x.e, d_recalling, value=-1)

        recalled = x.e * _dot(d_recalling, x.k)
        d_beta = _dot(d_right, x.v) - recalled + _dot(d_system, x.keys_by_keys)

        # G is in D, e and f, and its last row is in all of f and in S' too.
        through_decay = (d_scores * x.scores).addcmul_(d_keys_by_keys, x.keys_by_keys).tril_(-1)
        through_f = x.f * _dot(d_writing, x.k)
        d_total = (through_decay - through_decay.mT).sum(dim=4, keepdim=True)
        d_total += x.e * _dot(d_reading, x.q) - x.beta * recalled - through_f
        d_last = (through_f.sum(dim=3) + x.e[..., -1, :] * _dot(starts, d_ends).sum(dim=3))[..., None]
        dg = d_total.flip(3).cumsum(dim=3).flip(3) + d_last

        gradients = dq.sum_to_size(x.q.shape), dk.sum_to_size(x.k.shape), d_right.mul_(x.beta), dg, d_beta
        inputs = q, k, v, g, beta
        return *(_in_rows(d, chunks, like.dtype) for d, like in zip(gradients, inputs, strict=True)), None, None, None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Of each row."""
    return (a * b).sum(dim=-1, keepdim=True)


def _in_chunks(x: Tensor, chunks: Chunks) -> Tensor:
    """[tokens, key heads, group, width] -> [chunks, key heads, group, CHUNK, width], in fp32."""
    gathered = x.index_select(0, chunks.rows.flatten()).unflatten(0, chunks.rows.shape).movedim(1, 3)
    return gathered.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _in_rows(x: Tensor, chunks: Chunks, dtype: torch.dtype) -> Tensor:
    """The other way."""
    rows = x.movedim(3, 1).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return rows.flatten(0, 1).index_select(0, chunks.places)
