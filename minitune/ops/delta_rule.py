"""The gated delta rule (Yang et al., 2024): attention with a memory of fixed size, in place of every earlier key.

Each head keeps a state S, [key width, value width], which maps keys to values. For each token:

    S = exp(g) S                    forget a little; g is below 0
    S = S + beta k (v - S^T k)^T    move what k recalls towards v
    o = S^T q                       read

S starts at zero with each example. A branch starts from the S that its shared prefix ended with. The plain code takes
a token at a time. Training takes 64 at a time, by matmuls: see fused/delta_rule.py.
"""

import torch
from torch import Tensor

from minitune.ops.backend import Backend
from minitune.ops.fused.delta_rule import chunked_delta_rule
from minitune.ops.row_tree import NONE, RowTree


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    tree: RowTree,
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
