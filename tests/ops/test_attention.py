from contextlib import nullcontext

import pytest
import torch

from minitune import Backend, attention
from minitune.batch import Segments
from minitune.ops.backend import BF16_SCORES, FLASH
from tests.support import FUSED, PLAIN, distance, rounding
from tests.support.flash import flash_on_cpu
from tests.support.memory import Watch

WITH_FLASH = Backend(frozenset([FLASH]))
WAYS = [
    pytest.param(PLAIN, "cpu", torch.float32, id="reference"),
    pytest.param(FUSED, "cpu", torch.float32, id="tiles"),
    pytest.param(FUSED, "cpu", torch.float16, id="tiles-fp16"),
    pytest.param(Backend(frozenset([BF16_SCORES])), "cpu", torch.bfloat16, id="tiles-bf16"),
    pytest.param(WITH_FLASH, "cpu", torch.float16, id="flash-stand-in"),
    pytest.param(FUSED, "cuda", torch.float16, id="tiles-gpu", marks=pytest.mark.gpu),
    pytest.param(WITH_FLASH, "cuda", torch.float16, id="flash-gpu", marks=pytest.mark.gpu),
]
# query lengths, key lengths, the rows that the keys come from
SHAPES = {
    "packed": ([5, 1, 19, 7], [5, 1, 19, 7], None),
    "fewer queries than keys": ([2, 1, 19], [9, 6, 19], None),
    "a shared prefix": ([4, 3, 2], [4, 7, 6], [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 7, 8]),
}


def exact(q, k, v, queries, keys, index):
    """One query at a time, from the definition."""
    rows, outputs, start = index or list(range(len(k))), [], 0
    kv_head = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    for n_queries, n_keys in zip(queries, keys, strict=True):
        for position in range(n_keys - n_queries, n_keys):
            seen = rows[start : start + position + 1]
            weights = ((k[seen][:, kv_head] * q[len(outputs)]).sum(-1) * 0.3).softmax(0)
            outputs.append((weights[..., None] * v[seen][:, kv_head]).sum(0))
        start += n_keys
    return torch.stack(outputs)


@pytest.mark.parametrize(("backend", "device", "dtype"), WAYS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_attention(backend, device, dtype, shape, kv_heads):
    if device == "cuda" and backend.fast and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no flash attention")
    queries, keys, index = SHAPES[shape]
    n_keys = max(index) + 1 if index else sum(keys)
    sizes = [(sum(queries), 4, 16), (n_keys, kv_heads, 16), (n_keys, kv_heads, 16)]
    inputs = [torch.randn(size).to(device, dtype).requires_grad_() for size in sizes]
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    segments = Segments.of(queries, keys, index and torch.tensor(index)).to(torch.device(device))
    dy = torch.randn(sizes[0]).to(dtype)
    with flash_on_cpu() if device == "cpu" else nullcontext():
        out = attention(*inputs, segments, 0.3, backend)
        out.backward(dy.to(device))
    expected = exact(*wide, queries, keys, index)
    expected.backward(dy.double())
    assert distance(out, expected) < rounding(dtype)
    assert max(distance(a.grad, b.grad) for a, b in zip(inputs, wide, strict=True)) < 2 * rounding(dtype)


def test_memory_is_linear_in_the_pack():
    def peak(examples):
        q, k, v = (torch.randn(64 * examples, 2, 8, requires_grad=True) for _ in range(3))
        with Watch() as watch:
            attention(q, k, v, Segments.of([64] * examples), 1.0, FUSED).sum().backward()
        return watch.peak

    assert peak(64) <= 8.1 * peak(8)


def test_tiles_keep_one_copy_of_a_shared_prefix():
    def kept(branches):
        prefix, own = torch.arange(500), torch.arange(500, 500 + branches)
        index = torch.cat([prefix, *(torch.cat([prefix, row[None]]) for row in own)])
        segments = Segments.of([500] + [1] * branches, [500] + [501] * branches, index)
        q, k, v = (torch.randn(500 + branches, 2, 8, requires_grad=True) for _ in range(3))
        with Watch() as watch:
            attention(q, k, v, segments, 1.0, FUSED).sum().backward()
        return watch.peak

    assert kept(20) < 1.1 * kept(1)


@pytest.mark.parametrize("favoured", ["earlier", "own"])
def test_when_one_part_outweighs_the_other(favoured):
    """By so much that the other's share of the softmax underflows."""
    q, k, v = torch.ones(2, 1, 8), torch.randn(5, 1, 8), torch.randn(5, 1, 8)
    k[slice(0, 3) if favoured == "earlier" else slice(3, 5)] += 64
    out = attention(q, k, v, Segments.of([2], [5]), 0.3, FUSED)
    assert distance(out, exact(q.double(), k.double(), v.double(), [2], [5], None)) < 1e-4


def test_large_scores_keep_their_differences_in_fp16():
    """Some Qwen models' are in the thousands, where fp16 has only whole numbers."""
    q, k, v = (torch.randn(6, 1, 16).half() for _ in range(3))
    q[:, :, 0] = k[:, :, 0] = 120
    out = attention(q, k, v, Segments.of([6]), 0.3, FUSED)
    assert distance(out, exact(q.double(), k.double(), v.double(), [6], [6], None)) < rounding(torch.float16)
