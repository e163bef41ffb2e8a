"""The gated delta rule (Yang et al., 2024): attention with a memory of fixed size, in place of every earlier key.

Each head keeps a state S, [key width, value width], which maps keys to values. For each token:

    S = exp(g) S                    forget a little; g is below 0
    S = S + beta k (v - S^T k)^T    move what k recalls towards v
    o = S^T q                       read

S starts at zero with each example. A branch starts from the S that its shared prefix ended with. The reference takes
a token at a time. The fused form takes chunks of 64: see delta_chunks.py.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.ops.backend import Backend
from minitune.ops.delta_chunks import Terms, chunk_gradients, scan_backward, scan_forward, solve_chunks
from minitune.ops.edits import reference
from minitune.ops.token_tree import NONE, Chunks, TokenTree

MOST_VALUES = 2**23  # at a time. The fallback's backward holds some twenty tensors of that size,
MOST_VALUES_IN_KERNELS = 2**25  # and the kernels' four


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
    n_pieces = math.ceil(n_values / (MOST_VALUES_IN_KERNELS if "delta_rule" in backend.fast else MOST_VALUES))
    grouped = [x.view(len(x), key_heads, -1, x.shape[2]) for x in (q, k, v, g[..., None], beta[..., None])]
    if n_pieces == 1:
        output, last_state = ChunkedDeltaRule.apply(*grouped, firsts, chunks, backend)
        return output.flatten(1, 2), last_state.flatten(1, 2)

    at_once = math.ceil(key_heads / n_pieces)
    pieces = [x.split(at_once, dim=1) for x in grouped]
    first_states = [None] * len(pieces[0]) if firsts is None else firsts.split(at_once * v.shape[1] // key_heads, dim=1)
    parts = zip(*pieces, first_states, strict=True)
    outputs, last_states = zip(*(ChunkedDeltaRule.apply(*part, chunks, backend) for part in parts), strict=True)
    return torch.cat(outputs, dim=1).flatten(1, 2), torch.cat(last_states, dim=1).flatten(1, 2)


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
        x = Terms(tuple(map(Tensor.contiguous, (q, k, v, g, beta))), chunks)
        inverse, scores = backend.pick("delta_rule", solve_chunks)(x)
        out, written, ends = backend.pick("delta_rule", scan_forward)(x, inverse, scores, firsts)

        ctx.save_for_backward(*x.inputs, inverse, scores, written, ends)
        ctx.chunks = chunks
        ctx.backend = backend
        ctx.has_firsts = firsts is not None
        last_states = ends.index_select(0, chunks.last)
        ctx.mark_non_differentiable(last_states)
        ctx.set_materialize_grads(False)
        return out, last_states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        assert not ctx.has_firsts, "stored states are only for generating"
        *inputs, inverse, scores, written, ends = ctx.saved_tensors
        x = Terms(tuple(inputs), ctx.chunks)
        d_out = d_out.contiguous()
        d_right, d_ends = ctx.backend.pick("delta_rule", scan_backward)(x, inverse, scores, d_out)
        gradients = ctx.backend.pick("delta_rule", chunk_gradients)(x, scores, written, ends, d_out, d_right, d_ends)
        return *(d.sum_to_size(like.shape) for d, like in zip(gradients, inputs, strict=True)), None, None, None
