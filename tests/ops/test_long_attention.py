"""Attention in tiles: the reference's values, in memory that is linear in the length."""

from functools import partial

import pytest
import torch

from minitune import Backend, attention
from minitune.batch import Segments
from minitune.ops.backend import BF16_SCORES
from tests.support import FUSED, PLAIN, distance, rounding, skip_without, slow_but
from tests.support.held import bytes_held
from tests.support.memory import Watch

TILE = "minitune.ops.attention.TILE"
HEADS = 4
# What differs from a causal segment with as many queries as keys, two key heads, and one width.
KINDS = {
    "causal": {},
    "a prompt": {"prompt": 0.3},
    "a shared prefix": {"prompt": 0.5, "shares": True},
    "a narrow window": {"window": 0.07},
    "a wide window, and a prompt": {"window": 0.6, "prompt": 0.2},
    "alibi": {"alibi": True, "kv_heads": 4},
    "alibi, one key head and a prompt": {"alibi": True, "kv_heads": 1, "prompt": 0.5},
    "narrow values": {"value_width": 4, "prompt": 0.1},
    "wide values": {"value_width": 16},
}


def case(
    n, dtype=torch.float32, device="cpu", prompt=0, shares=False, window=0, alibi=False, kv_heads=2, value_width=8
):
    """A short segment, or a prefix, and then a segment of n keys. Returns q, k and v, and the other arguments."""
    n_prompt = int(prompt * n)
    first = n_prompt if shares else 5
    n_rows = n if shares else first + n
    key_index = torch.cat([torch.arange(first), torch.arange(n)]).to(device) if shares else None
    segments = Segments.of([first, n - n_prompt], [first, n], key_index)
    generator = torch.Generator().manual_seed(0)
    sizes = [(first + n - n_prompt, HEADS, 8), (n_rows, kv_heads, 8), (n_rows, kv_heads, value_width)]
    inputs = [torch.randn(size, generator=generator).to(device, dtype).requires_grad_() for size in sizes]
    slopes = 2.0 ** -torch.arange(4.0, 4 + HEADS, device=device) if alibi else None
    return inputs, {"segments": segments, "scale": 0.3, "window": int(window * n) or None, "slopes": slopes}


def by_definition(q, k, v, segments, scale, window, slopes):
    """One query at a time."""
    rows = torch.arange(len(k)) if segments.key_index is None else segments.key_index.cpu()
    kv_head = torch.arange(HEADS) // (HEADS // k.shape[1])
    outputs = []
    for n_queries, keys in zip(segments.query_lengths, rows.split(segments.key_lengths), strict=True):
        for position in range(len(keys) - n_queries, len(keys)):
            seen = keys[: position + 1][-(window or len(keys)) :]
            scores = (k[seen][:, kv_head] * q[len(outputs)]).sum(-1) * scale  # [seen, heads]
            if slopes is not None:
                scores = scores - torch.arange(len(seen)).flip(0)[:, None] * slopes.cpu()
            outputs.append((scores.softmax(0)[..., None] * v[seen][:, kv_head]).sum(0))
    return torch.stack(outputs)


def output_and_gradients(function, inputs):
    out = function(*inputs)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()  # exact in every type
    return [out, *torch.autograd.grad(out, inputs, d_out.to(out))]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(TILE, 8)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [PLAIN, FUSED], ids=["reference", "tiles"])
def test_it_gives_what_float64_does(backend, kind, dtype, device):
    skip_without(dtype, device)
    inputs, options = case(61, dtype, device, **KINDS[kind])
    found = output_and_gradients(partial(attention, backend=backend, **options), inputs)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected = output_and_gradients(partial(by_definition, **options), wide)
    assert distance(found[0], expected[0]) < rounding(dtype)
    assert max(map(distance, found[1:], expected[1:])) < 2 * rounding(dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_many_tiles_give_what_the_reference_does(kind):
    inputs, options = case(2100, **KINDS[kind])
    found = output_and_gradients(partial(attention, backend=FUSED, **options), inputs)
    expected = output_and_gradients(partial(attention, backend=PLAIN, **options), inputs)
    assert max(map(distance, found, expected)) < rounding(torch.float32)


@pytest.mark.usefixtures("small_tiles")
def test_learned_slopes_get_their_gradient():
    inputs, options = case(61, alibi=True)
    slopes = options["slopes"].requires_grad_()
    (found,) = torch.autograd.grad(attention(*inputs, backend=FUSED, **options).sum(), slopes)
    (expected,) = torch.autograd.grad(by_definition(*[x.double() for x in inputs], **options).sum(), slopes)
    assert distance(found, expected) < 1e-5


def forward_and_backward(n, kind, backend, dtype, device):
    inputs, options = case(n, dtype, device, **KINDS[kind])
    attention(*inputs, backend=backend, **options).sum().backward()


WAYS = {"fp32": (FUSED, torch.float32), "bf16": (Backend(frozenset([BF16_SCORES])), torch.bfloat16)}


@pytest.mark.parametrize("way", slow_but(["fp32"], WAYS))
@pytest.mark.parametrize("kind", KINDS)
def test_what_the_allocator_holds_is_linear_in_the_length(kind, way, monkeypatch):
    monkeypatch.setattr(TILE, 20)
    short, long = (bytes_held(partial(forward_and_backward, n, kind, *WAYS[way], "cpu")) for n in (200, 2000))
    assert long < 11 * short


@pytest.mark.parametrize("kind", KINDS)
def test_traced_memory_is_linear_and_tracing_takes_one_tile(kind):
    watches = []
    for n in (6400, 64000):
        with Watch() as watch:
            forward_and_backward(n, kind, FUSED, torch.float16, "meta")
        watches.append(watch)
    short, long = watches
    assert long.peak < 11 * short.peak
    assert long.ops["aten::bmm"] == short.ops["aten::bmm"] > 0
