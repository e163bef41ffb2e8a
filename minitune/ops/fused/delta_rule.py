"""The gated delta rule on chunks of 64 rows, where nearly all of it is matmuls over all the chunks at once.

In one chunk and head, with S the state that it starts from, G the running sum of g, and D[i, j] = exp(G[i] - G[j]):

    row i writes u[i] = beta[i] (v[i] - exp(G[i]) S^T k[i] - the sum over j < i of D[i, j] (k[i] . k[j]) u[j])

That is a triangular system. With A[i, j] = beta[i] D[i, j] (k[i] . k[j]) below the diagonal, and T = (1 + A)^-1 beta:

    U = T V - (T exp(G) K) S                        what is written
    O = exp(G) Q S + (D * Q K^T) U                  what is read, with D zero above its diagonal
    S' = exp(G[-1]) S + (exp(G[-1] - G) K)^T U      the next chunk's state

Only the first and the last line wait for the chunk before. They are delta_scan.py. All of it is in fp32.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minitune.ops.backend import Backend
from minitune.ops.fused.delta_scan import Scan
from minitune.ops.row_tree import CHUNK, Chunks

MOST_VALUES = 2**23  # at a time. Backward holds some twenty tensors of that size.


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks, backend: Backend
) -> tuple[Tensor, Tensor]:
    """`gated_delta_rule`. It keeps only its inputs, and a long batch goes a few heads at a time."""
    key_heads = k.shape[1]
    n_parts = min(key_heads, math.ceil(v.numel() / MOST_VALUES))
    at_once = math.ceil(key_heads / n_parts)
    v, g, beta = (x.unflatten(1, (key_heads, -1)) for x in (v, g, beta))

    outputs = []
    last_states = []
    for part in zip(*(x.split(at_once, dim=1) for x in (q, k, v, g, beta)), strict=True):
        output, state = checkpoint(_some_heads, *part, chunks, backend, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
        last_states.append(state)
    return torch.cat(outputs, dim=1), torch.cat(last_states, dim=1)


def _some_heads(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks, backend: Backend
) -> tuple[Tensor, Tensor]:
    dtype = v.dtype
    q, k = (_in_chunks(x[:, :, None], chunks) for x in (q, k))  # [chunks, key heads, 1, CHUNK, width]
    v = _in_chunks(v, chunks)  # [chunks, key heads, group, CHUNK, width]
    is_real = chunks.is_real[:, None, None]  # padding neither forgets nor writes
    g, beta = (_in_chunks(x[..., None], chunks) * is_real for x in (g, beta))

    total = g.cumsum(dim=3)  # G
    is_future = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=g.device).triu(1)
    decay = (total - total.mT).masked_fill(is_future, -torch.inf).exp()  # D
    identity = torch.eye(CHUNK, device=g.device)
    system = beta * decay * (k @ k.mT)  # the solver reads only what is below the diagonal
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    solved = inverse * beta.mT  # T

    whole = total[..., -1:, :]
    per_head = (solved @ v, (solved * total.exp().mT) @ k, (whole - total).exp() * k, whole.exp()[..., 0, 0])
    written, starts, last_states = Scan.apply(*(x.flatten(1, 2) for x in per_head), chunks, backend)
    written, starts = (x.unflatten(1, v.shape[1:3]) for x in (written, starts))

    out = total.exp() * (q @ starts) + (decay * (q @ k.mT)) @ written
    rows = out.flatten(1, 2).transpose(1, 2).to(dtype).flatten(0, 1)  # [chunks x CHUNK, heads, width]
    return rows.index_select(0, chunks.places), last_states


def _in_chunks(x: Tensor, chunks: Chunks) -> Tensor:
    """[tokens, key heads, group, width] -> [chunks, key heads, group, CHUNK, width], in fp32."""
    gathered = x.index_select(0, chunks.rows.flatten()).unflatten(0, chunks.rows.shape)
    return gathered.movedim(1, 3).to(torch.float32, memory_format=torch.contiguous_format)
