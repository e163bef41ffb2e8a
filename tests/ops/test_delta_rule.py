"""The delta rule and its convolution over trees of rows, against each example alone in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minitune import Example
from minitune.batch import Segments
from minitune.data.packing import Packing, pack
from minitune.ops import delta_rule
from minitune.ops.convolution import causal_convolution
from minitune.ops.delta_rule import gated_delta_rule
from minitune.ops.token_tree import TokenTree
from tests.support import (
    DTYPES,
    EACH_FUSED_PATH,
    EACH_KERNEL,
    EACH_PATH,
    FUSED,
    TRITON,
    distance,
    rounding,
    skip_without,
    slow_but,
)
from tests.support.memory import Watch

TAPS = 4
CPU = torch.device("cpu")


def random_trees(seed, examples=6, longest=100):
    """Segments whose examples each begin with some of an earlier one, and each example's rows."""
    rng = np.random.default_rng(seed)
    texts = [np.zeros(0, np.int32)]
    for _ in range(examples):
        earlier = texts[rng.integers(len(texts))]
        own = rng.integers(0, 300, rng.integers(2, longest), dtype=np.int32)
        texts.append(np.concatenate([earlier[: rng.integers(len(earlier) + 1)], own]))
    (batch,) = pack([Example(text, np.arange(len(text)) > 0) for text in texts[1:]], Packing(2**20, share=True))
    segments = batch.segments
    rows = torch.arange(len(batch.tokens)) if segments.key_index is None else segments.key_index
    return segments, rows.split(segments.key_lengths)


def random_inputs(tokens, dtype=torch.float32, key_heads=1, heads=2, key=24, value=20, fading=0.02):
    """With so little fading, a state that leaked into another example would show at its end."""
    q, k = (F.normalize(torch.randn(tokens, key_heads, key), dim=2).to(dtype) for _ in range(2))
    v = torch.randn(tokens, heads, value).to(dtype)
    return [q, k, v, -fading * torch.rand(tokens, heads), torch.rand(tokens, heads)]


def exact_delta_rule(q, k, v, g, beta):
    """One example, in the paper's form: S = exp(g) (1 - beta k k^T) S + beta k v^T. Outputs, and the last S."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1)[..., None] for x in (q, k))
    state = torch.zeros(v.shape[1], k.shape[2], v.shape[2], dtype=torch.float64)
    outputs = []
    for t in range(len(v)):
        strength = beta[t, :, None, None]
        erase = torch.eye(k.shape[2]) - strength * k[t] @ k[t].mT
        state = g[t, :, None, None].exp() * erase @ state + strength * k[t] @ v[t, :, None]
        outputs.append((state.mT @ q[t])[..., 0])
    return torch.stack(outputs), state


def assert_close_with_gradients(found, expected, inputs, wide, limit):
    dy = torch.randn(found.shape).bfloat16()
    assert distance(found, expected) < limit
    gradients = torch.autograd.grad(found, inputs, dy.to(found)), torch.autograd.grad(expected, wide, dy.double())
    assert max(map(distance, *gradients)) < limit


def assert_rule_is_right(segments, paths, values, backend, device, limit):
    inputs = [x.to(device).requires_grad_() for x in values]
    wide = [x.detach().double().requires_grad_() for x in values]
    found, states = gated_delta_rule(*inputs, TokenTree(segments, TAPS, torch.device(device)), backend)
    alone = [exact_delta_rule(*(x[rows] for x in wide)) for rows in paths]
    expected = torch.cat([out[-n:] for (out, _), n in zip(alone, segments.query_lengths, strict=True)])
    assert found.dtype == values[2].dtype
    in_tf32 = device == "cuda" and found.dtype == torch.bfloat16
    assert distance(states, torch.stack([state for _, state in alone])) < (limit if in_tf32 else 3e-6)
    assert_close_with_gradients(found, expected, inputs, wide, limit)


@EACH_PATH
@DTYPES
def test_state_restarts_with_each_example_and_passes_to_each_branch(backend, device, dtype):
    skip_without(dtype, device)
    segments, paths = random_trees(0)
    assert segments.key_index is not None and segments.key_lengths != segments.query_lengths
    values = random_inputs(sum(segments.query_lengths), dtype)
    assert_rule_is_right(segments, paths, values, backend, device, 2 * rounding(dtype))


@pytest.mark.parametrize("seed", range(1, 9))
def test_random_trees_a_few_heads_at_a_time(seed, monkeypatch):
    monkeypatch.setattr(delta_rule, "MOST_VALUES", 1)
    segments, paths = random_trees(seed, examples=8, longest=(40, 150)[seed % 2])
    values = random_inputs(sum(segments.query_lengths), key_heads=3, heads=6, key=16, value=4)
    assert_rule_is_right(segments, paths, values, FUSED, "cpu", 4e-6)


@EACH_KERNEL
@pytest.mark.parametrize("seed", slow_but([1], range(1, 5)))
def test_the_kernels_on_random_trees_with_several_tiles_to_a_head(backend, device, seed):
    segments, paths = random_trees(seed, examples=5, longest=(150, 40)[seed % 2])
    values = random_inputs(sum(segments.query_lengths), key_heads=2, heads=2 * (1 + seed // 2), key=40, value=48)
    assert_rule_is_right(segments, paths, values, backend, device, 4e-6)


@pytest.mark.interpreter
@pytest.mark.parametrize("repeats_a_key", [False, True])
def test_tf32_adds_little_to_bf16s_own_rounding(repeats_a_key, monkeypatch):
    """A tensor core drops the last 13 bits of each factor, which the interpreter does not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    create_dot = InterpreterBuilder.create_dot

    def in_tf32(builder, a, b, *rest):
        cut = (TensorHandle((x.data.view(np.int32) & -(2**13)).view(np.float32), x.dtype) for x in (a, b))
        return create_dot(builder, *cut, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", in_tf32)
    values = random_inputs(300, torch.bfloat16, heads=1, fading=0.002)
    if repeats_a_key:
        values[1] = F.normalize(values[1][:1] + 0.3 * values[1], dim=2)
    inputs, wide = (
        [x.to(dtype or x.dtype, copy=True).requires_grad_() for x in values] for dtype in (None, torch.double)
    )
    found, _ = gated_delta_rule(*inputs, TokenTree(Segments.of([300]), TAPS, CPU), TRITON)
    assert_close_with_gradients(found, exact_delta_rule(*wide)[0], inputs, wide, rounding(torch.bfloat16))


def test_runs_that_do_not_wait_for_each_other_share_a_launch():
    unrelated = Segments.of([150, 3, 70, 129])
    answers_to_a_prompt = Segments.of([100 + 30, 80, 5], [130, 100 + 80, 100 + 5])
    assert [TokenTree(one, TAPS, CPU).chunks.depths for one in (unrelated, answers_to_a_prompt)] == [(4,), (1, 3)]


@EACH_FUSED_PATH
@pytest.mark.parametrize("kind", ["one key again and again", "a state that fades at once"])
def test_the_hardest_inputs_for_chunks(backend, device, kind):
    """The first makes the triangular system its worst. Under the second, exp(-G) is past fp32's range."""
    values = random_inputs(130, fading=30 if "fades" in kind else 0.001)
    if "key" in kind:
        values[1] = F.normalize(values[1][:1] + 0.05 * values[1], dim=2)
        values[4] = 1 - 0.05 * values[4]
    assert_rule_is_right(Segments.of([130], [130], None), [torch.arange(130)], values, backend, device, 1e-4)


@EACH_PATH
@pytest.mark.parametrize("seed", range(4))
def test_the_convolution_reads_only_its_own_example(backend, device, seed):
    segments, paths = random_trees(seed, examples=12, longest=(4, 60)[seed % 2])
    values = [torch.randn(sum(segments.query_lengths), 6), torch.randn(6, 1, TAPS)]
    inputs = [x.to(device).requires_grad_() for x in values]
    x, weight = wide = [x.detach().double().requires_grad_() for x in values]
    found = causal_convolution(*inputs, TokenTree(segments, TAPS, torch.device(device)), backend)
    alone = [F.conv1d(F.pad(x[rows].T, (TAPS - 1, 0)), weight, groups=6).T for rows in paths]
    expected = torch.cat([y[-n:] for y, n in zip(alone, segments.query_lengths, strict=True)])
    assert_close_with_gradients(found, expected, inputs, wide, rounding(torch.float32))


def watch_a_pass(lengths, device="cpu"):
    with torch.device(device):
        inputs = [x.requires_grad_() for x in random_inputs(sum(lengths))]
        weight = torch.randn(40, 1, TAPS, requires_grad=True)
    with Watch() as watch:
        tree = TokenTree(Segments.of(lengths, lengths, None), TAPS, torch.device(device))
        out, _ = gated_delta_rule(*inputs, tree, FUSED)
        causal_convolution(out.flatten(1), weight, tree, FUSED).sum().backward()
    return watch


def test_launches_do_not_grow_with_the_number_of_examples():
    assert watch_a_pass([150, 3]).ops.total() == watch_a_pass([150, 3, 70, 129] * 50).ops.total()


def test_tracing_takes_no_longer_for_a_long_example():
    assert watch_a_pass([640], "meta").ops.total() == watch_a_pass([64000], "meta").ops.total()


def test_memory_is_linear_in_the_length():
    assert watch_a_pass([6400]).peak < 11 * watch_a_pass([640]).peak
