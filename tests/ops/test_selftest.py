import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from minitune import Backend, Example, UserError
from minitune.checks import selftest
from minitune.checks.choose import checked_backend
from minitune.checks.fast_paths import choose_backend
from minitune.cli import main
from minitune.config.reader import read_config
from minitune.data.packing import Packing
from minitune.hardware import Hardware, detect
from minitune.models.families import read_spec
from minitune.ops import fp8
from minitune.ops.backend import BF16_SCORES, CASCADE, FAST_PATHS, FLASH, GROUPED, KERNELS, ONEDNN, SINKS
from minitune.ops.flash_attention import flash_attention
from tests.support import A100, FUSED, H100, ON_CPU, ROOT, T4
from tests.support.flash import bottom_right, flash_on_cpu, top_left
from tests.support.sampling import sampler_of, write
from tests.support.tiny import load_model, loss_and_gradients, random_examples, sharing_examples

USUAL = set(KERNELS) - {"fp8"}
CPU = Hardware("cpu", "CPU", 2**34, bf16=True)
SMALL = selftest.Widths(hidden=40, ffn=24, heads=4, kv_heads=2, head_dim=8, vocab=50)


@pytest.mark.parametrize(
    ("setting", "hardware", "dtype", "head_dim", "expected"),
    [
        ("auto", A100, torch.bfloat16, 128, {*USUAL, FLASH, SINKS}),
        ("auto", A100, torch.float32, 128, USUAL),
        ("auto", A100, torch.bfloat16, 100, USUAL),
        ("auto", H100, torch.bfloat16, 128, {*KERNELS, FLASH, SINKS}),
        ("auto", T4, torch.float16, 128, USUAL - {GROUPED, "delta_rule"}),
        ("auto", replace(A100, triton_problem="no Triton"), torch.bfloat16, 128, {FLASH, SINKS}),
        ("auto", CPU, torch.bfloat16, 128, {BF16_SCORES, CASCADE, ONEDNN}),
        ("auto", CPU, torch.float32, 128, {CASCADE, ONEDNN}),
        ("triton", CPU, torch.float32, 128, {*USUAL, CASCADE, ONEDNN}),
        ("plain", A100, torch.bfloat16, 128, set()),
    ],
)
def test_paths_follow_the_description_of_the_hardware(setting, hardware, dtype, head_dim, expected):
    backend = choose_backend(setting, hardware, dtype, head_dim)
    assert (backend.fast, backend.plain) == (expected, setting == "plain")


def test_asking_for_triton_where_it_cannot_run_is_an_error(job, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "TRITON_INTERPRET=1" in job.refusal(capsys, "train.kernels=triton")


def settings(kernels):
    return read_config(None, ["model.name=m", "data.train=t", "output=o", f"train.kernels={kernels}"])


def raises(*args):
    raise RuntimeError("ptxas is missing")


FAULTS = {
    "does not launch": (raises, "ptxas is missing"),
    "is wrong": (lambda dy, gate, up: (dy * up, dy * gate), "differs from its PyTorch fallback"),
    "gives NaN": (lambda dy, gate, up: (dy * torch.nan, dy), "differs from its PyTorch fallback by nan"),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_fails_at_start_up_falls_back_to_pytorch(fault, tiny, monkeypatch, capsys):
    broken, words = FAULTS[fault]
    monkeypatch.setattr("minitune.kernels.swiglu.swiglu_backward", broken)
    where = A100, ON_CPU, torch.float16, read_spec(tiny / "config.json")
    with flash_on_cpu():
        unused = {"adamw8bit", "delta_rule", "cached_attention", "divergence"}
        assert checked_backend(settings("auto"), *where).fast == {*USUAL, FLASH} - {"swiglu", GROUPED, *unused}
        said = capsys.readouterr().err
        assert "swiglu" in said and words in said
        with pytest.raises(UserError, match=rf"train.kernels is triton.*swiglu.*{words}"):
            checked_backend(settings("triton"), *where)


@pytest.mark.interpreter
def test_when_nothing_launches_the_fallbacks_are_left_and_not_the_plain_path(tiny, monkeypatch, capsys):
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *a, **k: raises())
    spec = read_spec(tiny / "config.json")
    assert checked_backend(settings("auto"), A100, ON_CPU, torch.float16, spec) == FUSED
    assert capsys.readouterr().err.count("failed its check") == 7


def wrong_where(is_wrong):
    """Top-left for some sizes of segment, and right for the rest."""
    return lambda n_queries, n_keys, *window: (top_left if is_wrong(n_queries, n_keys) else bottom_right)(
        n_queries, n_keys, *window
    )


WRONG_FLASH = {
    "top-left": (top_left, None),
    "top-left in backward": (bottom_right, top_left),
    "top-left for one query": (wrong_where(lambda n_queries, n_keys: n_queries == 1), None),
    "top-left for several queries": (wrong_where(lambda n_queries, n_keys: n_queries > 1), None),
    "no window": (lambda n_queries, n_keys, left, right: bottom_right(n_queries, n_keys, -1, right), None),
    "a window one too wide": (lambda q, k, left, right: bottom_right(q, k, left + (left >= 0), right), None),
    "not causal": (lambda n_queries, n_keys, left, right: bottom_right(n_queries, n_keys, left, -1), None),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("fault", WRONG_FLASH)
def test_flash_with_a_wrong_mask_fails_its_check(fault, dtype):
    with flash_on_cpu():
        assert selftest.check(FLASH, SMALL, ON_CPU.device, dtype).problem is None
    with flash_on_cpu(*WRONG_FLASH[fault]):
        assert "differs from its PyTorch fallback" in selftest.check(FLASH, SMALL, ON_CPU.device, dtype).problem


def test_a_run_on_a_gpu_whose_flash_is_top_left_trains_without_it(tiny, capsys):
    where = replace(A100, triton_problem="no Triton"), ON_CPU, torch.bfloat16, read_spec(tiny / "config.json")
    with flash_on_cpu():
        assert checked_backend(settings("auto"), *where).fast == {FLASH}
    with flash_on_cpu(top_left):
        assert checked_backend(settings("auto"), *where) == FUSED
    assert "flash_attention failed its check (differs from its PyTorch fallback" in capsys.readouterr().err


def test_the_check_tries_every_shape_of_segment_that_training_and_generating_make(tiny, monkeypatch):
    shapes = set()  # shared keys are gathered for the kernel, so to it they are just more keys

    def note_shape(q, k, v, segments, scale, window, sinks):
        has_fewer_queries = segments.query_lengths != segments.key_lengths
        has_one_query = max(segments.query_lengths) == 1
        shapes.add((has_fewer_queries, has_one_query, window is not None, q.requires_grad))
        return flash_attention(q, k, v, segments, scale, window, sinks)

    monkeypatch.setattr("minitune.ops.attention.flash_attention", note_shape)
    model = load_model(tiny, Backend(frozenset([FLASH])), "cpu", torch.bfloat16, "full")
    one_token_answers = [Example(np.arange(i, i + 9, dtype=np.int32), np.arange(9) == 8) for i in range(3)]
    with flash_on_cpu():
        for examples in (random_examples(), sharing_examples(), one_token_answers):
            loss_and_gradients(model, examples, Packing(160, share=True, skip=True))
        for prompts in ([[5, 6, 7]], [[5, 6, 7], [8, 9]]):
            write(sampler_of(model), prompts, max_tokens=2)
        used = set(shapes)
        shapes.clear()
        selftest.check(FLASH, SMALL, ON_CPU.device, torch.bfloat16)

    for fewer, one, _, has_backward in used:
        for window in (False, True):  # a check with a backward has a forward too
            assert {(fewer, one, window, backward) for backward in (has_backward, True)} & shapes
    assert len(used) >= 5


def test_every_fast_path_has_a_case_and_a_row_in_the_docs():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "hardware.md").read_text(), re.MULTILINE)
    assert set(FAST_PATHS) == selftest.CASES.keys() <= set(re.findall(r"`(\w+)`", " ".join(rows)))


@pytest.mark.interpreter
@pytest.mark.slow
def test_the_table(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "Widths", lambda: SMALL)
    assert main(["selftest"]) == 0
    table = capsys.readouterr().out
    assert (
        torch.__version__.split("+")[0] in table
        and table.count(" ok\n") == 37 + 2 * detect().bf16
        and table.count("not used") == 14 - 2 * detect().bf16
    )


@pytest.mark.interpreter
@pytest.mark.slow
def test_the_table_names_a_kernel_that_raises(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "Widths", lambda: SMALL)
    monkeypatch.setattr("minitune.kernels.rope.rotate", raises)
    assert main(["selftest"]) == 1
    assert capsys.readouterr().out.count("FAILED: RuntimeError: ptxas is missing") == 3


@pytest.fixture
def casts_as_on_sm89(monkeypatch):
    """For that GPU, Triton 3.6 goes from fp32 to FP8 by way of fp16, and truncates on the first leg."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    to_fp8 = InterpreterBuilder.create_fp_to_fp

    def by_way_of_fp16(self, source, target, rounding):
        nearest = source.data.astype(np.float16)
        truncated = np.where(abs(nearest) > abs(source.data), np.nextafter(nearest, np.float16(0)), nearest)
        return to_fp8(self, TensorHandle(truncated.astype(np.float32), source.dtype), target, rounding)

    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", by_way_of_fp16)


@pytest.mark.interpreter
def test_fp8_passes_on_a_gpu_that_rounds_twice(casts_as_on_sm89, monkeypatch):
    where = replace(SMALL, hidden=256), ON_CPU.device, torch.float32
    assert selftest.check("fp8", *where) == selftest.Result(0.0, None)
    monkeypatch.setattr("minitune.kernels.fp8._round_to_odd", lambda x: x)
    assert "differs from its PyTorch fallback" in selftest.check("fp8", *where).problem


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [fp8.VALUES, fp8.GRADIENTS], ids=["e4m3", "e5m2"])
def test_such_a_gpu_rounds_every_tie_and_its_neighbours_as_pytorch_does(dtype, casts_as_on_sm89):
    codes = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    codes = codes[codes.isfinite()]
    ties = (codes[1:] + codes[:-1]) / 2
    x = torch.stack([ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1])])
    x = torch.cat([x, -x])
    found = fp8.cast(x, dtype, Backend(frozenset(["fp8"])), torch.tensor(1.0)).codes.float()
    assert torch.equal(found[: len(x), : len(ties)], x.to(dtype).float())
