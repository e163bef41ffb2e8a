from dataclasses import replace

import pytest
import torch

from minitune.checks import selftest
from minitune.checks.choose import checked_backend
from minitune.cli import main
from minitune.config.reader import read_config
from minitune.errors import UserError
from minitune.hardware import Hardware, detect
from minitune.models.families import read_spec
from minitune.ops.backend import FLASH, GROUPED, KERNELS, TILED, choose_backend
from tests.support import A100, H100, ON_CPU, T4, TWINS
from tests.support.flash import flash_on_cpu

USUAL = set(KERNELS) - {"fp8"}
CPU = Hardware("cpu", "CPU", 2**34, bf16=True)
SMALL = selftest.Widths(hidden=40, ffn=24, heads=4, kv_heads=2, head_dim=8, vocab=50)


@pytest.mark.parametrize(
    ("setting", "hardware", "dtype", "head_dim", "expected"),
    [
        ("auto", A100, torch.bfloat16, 128, {*USUAL, FLASH}),
        ("auto", A100, torch.float32, 128, USUAL),
        ("auto", A100, torch.bfloat16, 100, USUAL),
        ("auto", H100, torch.bfloat16, 128, {*KERNELS, FLASH, GROUPED}),
        ("auto", T4, torch.float16, 128, USUAL),
        ("auto", replace(A100, triton_problem="no Triton"), torch.bfloat16, 128, {FLASH}),
        ("auto", CPU, torch.bfloat16, 128, {TILED}),
        ("auto", CPU, torch.float32, 128, set()),
        ("triton", CPU, torch.float32, 128, USUAL),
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
    "is wrong": (lambda dy, gate, up: (dy * up, dy * gate), "differs from its twin"),
    "gives NaN": (lambda dy, gate, up: (dy * torch.nan, dy), "differs from its twin by nan"),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_fails_at_start_up_gives_way_to_its_twin(fault, tiny, monkeypatch, capsys):
    broken, words = FAULTS[fault]
    monkeypatch.setattr("minitune.kernels.swiglu.swiglu_backward", broken)
    where = A100, ON_CPU, torch.float16, read_spec(tiny / "config.json")
    with flash_on_cpu():
        assert checked_backend(settings("auto"), *where).fast == {*USUAL, FLASH} - {"swiglu", "adamw8bit"}
        said = capsys.readouterr().err
        assert "swiglu" in said and words in said
        with pytest.raises(UserError, match=rf"train.kernels is triton.*swiglu.*{words}"):
            checked_backend(settings("triton"), *where)


@pytest.mark.interpreter
def test_when_nothing_launches_the_twins_are_left_and_not_the_plain_path(tiny, monkeypatch, capsys):
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *a, **k: raises())
    spec = read_spec(tiny / "config.json")
    assert checked_backend(settings("auto"), A100, ON_CPU, torch.float16, spec) == TWINS
    assert capsys.readouterr().err.count("failed its check") == 7


@pytest.mark.interpreter
def test_the_table(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "Widths", lambda: SMALL)
    assert main(["selftest"]) == 0
    table = capsys.readouterr().out
    assert (
        torch.__version__.split("+")[0] in table
        and table.count(" ok\n") == 21 + detect().bf16
        and table.count("not used") == 12 - detect().bf16
    )
    monkeypatch.setattr("minitune.kernels.rope.rotate", raises)
    assert main(["selftest"]) == 1
    assert capsys.readouterr().out.count("FAILED: RuntimeError: ptxas is missing") == 3
