"""A CPU stand-in for PyTorch's flash kernels, so that the code around them can run.

It asserts what the CUDA kernel requires, and aligns the causal mask as that kernel does. Or it takes another mask.
"""

from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch


def bottom_right(n_queries, n_keys, left, right):
    """[queries, keys]: who sees whom in one segment. The last query lines up with the last key."""
    return _window(torch.arange(n_keys) - torch.arange(n_keys - n_queries, n_keys)[:, None], left, right)


def top_left(n_queries, n_keys, left, right):
    """As on ROCm: the first query lines up with the first key."""
    return _window(torch.arange(n_keys) - torch.arange(n_queries)[:, None], left, right)


def _window(ahead, left, right):
    return ((ahead <= right) | (right < 0)) & ((-ahead <= left) | (left < 0))


def _probabilities(mask, q, k, v, q_offsets, k_offsets, max_q, max_k, causal, options):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[2] == k.shape[2] == v.shape[2] and q.shape[2] % 8 == 0 and q.shape[2] <= 256
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1 and q.shape[1] % k.shape[1] == 0
    assert q_offsets.dtype == k_offsets.dtype == torch.int32 and len(q_offsets) == len(k_offsets)
    assert (q_offsets[-1], k_offsets[-1]) == (len(q), len(k)), "tokens past the last offset get NaN gradients"
    assert max_q >= q_offsets.diff().max() and max_k >= k_offsets.diff().max()
    left, right = options.get("window_size_left", -1), 0 if causal else options.get("window_size_right", -1)
    allowed = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True):
        allowed[q0:q1, k0:k1] = mask(q1 - q0, k1 - k0, left, right)
    scale = options.get("scale") or q.shape[2] ** -0.5
    scores = torch.einsum("qhd,khd->hqk", q.float(), _spread(k, q)) * scale
    scores = scores.masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1), scores.logsumexp(-1), scale


def _spread(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _forward(mask, q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, causal, debug, **options):
    p, logsumexp, _ = _probabilities(mask, q, k, v, q_offsets, k_offsets, max_q, max_k, causal, options)
    out = torch.einsum("hqk,khd->qhd", p, _spread(v, q)).to(q.dtype).contiguous()
    return out, logsumexp, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _backward(
    mask, dy, q, k, v, out, logsumexp, q_offsets, k_offsets, max_q, max_k, dropout, causal, *unused, **options
):
    """Like the kernel, it trusts the `out` and the `logsumexp` that it is given."""
    p, own_logsumexp, scale = _probabilities(mask, q, k, v, q_offsets, k_offsets, max_q, max_k, causal, options)
    assert logsumexp.is_contiguous() and logsumexp.dtype == torch.float32
    p = p * (own_logsumexp - logsumexp).exp()[..., None]
    dp = torch.einsum("qhd,khd->hqk", dy.float(), _spread(v, q))
    ds = p * (dp - (dy.float() * out).sum(-1).T[..., None]) * scale
    dq = torch.einsum("hqk,khd->qhd", ds, _spread(k, q))
    dk, dv = torch.einsum("hqk,qhd->khd", ds, q.float()), torch.einsum("hqk,qhd->khd", p, dy.float())
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))
    return tuple(x.to(q.dtype).contiguous() for x in (dq, dk, dv))


@contextmanager
def flash_on_cpu(mask=bottom_right, backward_mask=None):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", partial(_forward, mask), "CPU")
        library.impl("_flash_attention_backward", partial(_backward, backward_mask or mask), "CPU")
        yield
