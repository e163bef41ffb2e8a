"""Attention with sinks, and with heads too wide for flash attention, on every path."""

from functools import partial

import pytest
import torch

from minitune import Backend, attention
from minitune.batch import Segments
from minitune.ops.backend import BF16_SCORES, FLASH, SINKS
from tests.ops.test_long_attention import HEADS, KINDS, TILE, by_definition, case, output_and_gradients
from tests.support import FUSED, PLAIN, distance, rounding, skip_without, slow_but
from tests.support.flash import flash_on_cpu
from tests.support.held import bytes_held
from tests.support.memory import Watch

WITH_SINKS = ["causal", "a prompt", "a shared prefix", "a narrow window", "a wide window, and a prompt"]
GPU_PATHS = Backend(frozenset([FLASH, SINKS]))


def with_sinks_by_definition(q, k, v, sinks, segments, scale, window, slopes):
    """One query at a time."""
    rows = torch.arange(len(k)) if segments.key_index is None else segments.key_index.cpu()
    kv_head = torch.arange(HEADS) // (HEADS // k.shape[1])
    outputs = []
    for n_queries, keys in zip(segments.query_lengths, rows.split(segments.key_lengths), strict=True):
        for position in range(len(keys) - n_queries, len(keys)):
            seen = keys[: position + 1][-(window or len(keys)) :]
            weights = ((k[seen][:, kv_head] * q[len(outputs)]).sum(-1) * scale).exp()
            outputs.append((weights[..., None] * v[seen][:, kv_head]).sum(0) / (weights.sum(0) + sinks.exp())[:, None])
    return torch.stack(outputs)


def assert_sinks_are_right(kind, backend, dtype, device, limit):
    inputs, options = case(61, dtype, device, **KINDS[kind])
    options["segments"] = options["segments"].to(torch.device(device))
    inputs.append(torch.tensor([-1.0, 0.5, 2.0, 4.0], device=device, requires_grad=True))
    found = output_and_gradients(lambda q, k, v, s: attention(q, k, v, backend=backend, sinks=s, **options), inputs)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected = output_and_gradients(partial(with_sinks_by_definition, **options), wide)
    assert max(map(distance, found, expected)) < limit


@pytest.mark.parametrize("backend", [PLAIN, FUSED], ids=["reference", "tiles"])
@pytest.mark.parametrize("kind", WITH_SINKS)
def test_sinks_enter_each_softmax_once(kind, backend, monkeypatch):
    monkeypatch.setattr(TILE, 8)
    assert_sinks_are_right(kind, backend, torch.float32, "cpu", rounding(torch.float32))
    assert_sinks_are_right(kind, backend, torch.float16, "cpu", 2 * rounding(torch.float16))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", WITH_SINKS)
def test_sinks_through_flash_attention(kind, device):
    skip_without(torch.bfloat16, device)  # the cards without it have no flash attention either
    with flash_on_cpu():
        assert_sinks_are_right(kind, GPU_PATHS, torch.float16, device, 2 * rounding(torch.float16))


def wide_heads(n, dtype, device, width=512):
    sizes = [(n, HEADS, width), (n, 1, width), (n, 1, width)]
    inputs = [torch.randn(size).to(device, dtype).requires_grad_() for size in sizes]
    segments = Segments.of([5, n - 5], [5, n - 5], None).to(torch.device(device))
    return inputs, {"segments": segments, "scale": width**-0.5, "window": None, "slopes": None}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_heads_of_512_pass_flash_attention_by(device):
    inputs, options = wide_heads(40, torch.float16, device)
    with flash_on_cpu():  # it refuses them, as the kernel does
        found = output_and_gradients(partial(attention, backend=GPU_PATHS, **options), inputs)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected = output_and_gradients(partial(by_definition, **options), wide)
    assert max(map(distance, found, expected)) < 2 * rounding(torch.float16)


def one_pass(n, kind, backend, dtype, device):
    inputs, options = wide_heads(n, dtype, device, 512 if kind == "wide" else 8)
    if "sinks" in kind:
        options["sinks"] = torch.zeros(HEADS, device=device, requires_grad=True)
    if "window" in kind:
        options["window"] = 50
    attention(*inputs, backend=backend, **options).sum().backward()


@pytest.mark.parametrize("backend", [FUSED, GPU_PATHS], ids=["no flash", "flash"])
@pytest.mark.parametrize("kind", ["sinks", "sinks and a window", "wide"])
def test_traced_memory_is_linear_in_the_length(kind, backend):
    peaks = []
    for n in (6400, 64000):
        with Watch() as watch:
            one_pass(n, kind, backend, torch.float16, "meta")
        peaks.append(watch.peak)
    assert peaks[1] < 11 * peaks[0]


@pytest.mark.parametrize("dtype", slow_but([torch.float32], [torch.float32, torch.bfloat16]), ids=["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["sinks", "sinks and a window", "wide"])
def test_what_a_cpu_holds_is_linear_in_the_length(kind, dtype, monkeypatch):
    monkeypatch.setattr(TILE, 20)
    backend = Backend(frozenset([BF16_SCORES]))
    short, long = (bytes_held(partial(one_pass, n, kind, backend, dtype, "cpu")) for n in (200, 2000))
    assert long < 11 * short
