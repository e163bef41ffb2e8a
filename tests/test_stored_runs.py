"""Run folders as each release stored them must resume and export for ever. Never regenerate one: add another."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import minitune
from tests.support import GROUPING, ROOT, Grouping, assert_all_close, slow_but
from tests.support.llama_cpp import needs_llama_cpp

FIRST = ROOT / "tests" / "fixtures" / "format-1"
THIRD = ROOT / "tests" / "fixtures" / "format-3"
FIFTH = ROOT / "tests" / "fixtures" / "format-5"


@pytest.fixture(params=slow_but([FIRST, FIFTH], sorted(FIRST.parent.glob("format-*"))), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    shutil.copytree(FIRST / "base", "base", dirs_exist_ok=True)
    shutil.copy(FIRST / "train.jsonl", "train.jsonl")
    return tmp_path / "stored"


def eval_losses(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["eval_loss"] for line in lines if "eval_loss" in line]


def test_a_stopped_run_resumes_to_the_result_that_it_had_then(stored):
    resumed = minitune.train("stopped/config.yaml", "train.max_time=null")
    assert_all_close(
        *(load_file(run / "adapter" / "adapter_model.safetensors") for run in (resumed, stored / "finished")), 1e-3
    )
    assert eval_losses(resumed) == pytest.approx(eval_losses(stored / "finished"), rel=1e-4)


@pytest.mark.parametrize("run", ["stopped", "finished"])
def test_it_scores_and_exports_as_it_did_then(stored, run):
    model, expected = minitune.load(run), eval_losses(stored / run)[-1]
    merged = minitune.load(
        model.export("merged"), "model.dtype=fp32", "data.prompt={question}", "data.response={answer}"
    )
    assert [model.evaluate().loss, merged.evaluate("train.jsonl").loss] == pytest.approx([expected] * 2, rel=1e-4)


@needs_llama_cpp
def test_it_can_be_written_as_a_gguf(stored, capsys):
    pytest.importorskip("gguf")
    minitune.load("stopped").export("model.gguf", type="f32")
    said = capsys.readouterr().err
    assert "of the run's examples" in said and "divergence of 0.00000" in said and "warning" not in said


def test_a_finished_run_is_known_as_one_and_can_be_extended(stored, capsys):
    minitune.train("finished/config.yaml")
    assert "already finished" in capsys.readouterr().out
    assert len(eval_losses(minitune.train("finished/config.yaml", "train.steps=4"))) == 5


@pytest.mark.parametrize("stored", [FIFTH], indirect=True, ids=["format-5"])
@pytest.mark.parametrize("objective", ["kto", "grpo"])
def test_a_stopped_run_of_another_objective_resumes(stored, objective):
    """KTO's is a full fine-tune, with the reference's scores."""
    resumed = minitune.train(f"{objective}/config.yaml", "train.max_time=null")
    found, expected = (
        [json.loads(line).get("grad_norm") for line in path.read_text().splitlines()]
        for path in (resumed / "metrics.jsonl", stored / f"{objective}-metrics.jsonl")
    )
    assert found == pytest.approx(expected, rel=1e-3) and all(expected)


def two_rates(parameters, config):
    groups = [{"params": parameters[0::2], "lr": 1.0}, {"params": parameters[1::2], "lr": 4.0}]
    return torch.optim.SGD(groups, momentum=0.9)


def test_a_forks_groups_go_on_at_the_rates_that_they_had(stored):
    """Format 1 gave both groups one rate. The run is stopped once more, and so also passes through today's format."""
    minitune.train("two-rates/config.yaml", optimizer=two_rates)
    resumed = minitune.train("two-rates/config.yaml", "train.max_time=null", optimizer=two_rates)
    found = load_file(resumed / "adapter" / "adapter_model.safetensors")
    assert_all_close(found, load_file("two-rates-result.safetensors"), 1e-4)


@pytest.mark.parametrize("stored", [THIRD], indirect=True, ids=["format-3"])
@pytest.mark.parametrize("grouped", [False, True], ids=["loop", "grouped"])
def test_a_stopped_run_with_routed_experts_scores_exports_and_resumes(stored, grouped, monkeypatch):
    """QLoRA with adamw8bit. Its checkpoint has each expert's adapters, and their moments, under names of their own."""
    monkeypatch.setattr(Grouping, "calls", 0)
    if grouped:
        monkeypatch.setattr("minitune.layers.grouped_linear.LEAST_RUN", 8)  # these experts' width
        monkeypatch.setattr("minitune.weights.source.checked_backend", lambda *_: GROUPING)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIRST / "base" / name, "experts-base")
    model = minitune.load("experts")
    merged = minitune.load(model.export("merged"), "model.dtype=fp32")
    expected = eval_losses(stored / "experts")[-1]
    assert [model.evaluate().loss, merged.evaluate("train.jsonl").loss] == pytest.approx([expected] * 2, rel=1e-4)

    resumed = minitune.train("experts/config.yaml", "train.max_time=null")
    found = load_file(resumed / "adapter" / "adapter_model.safetensors")
    assert_all_close(found, load_file("experts-finished/adapter_model.safetensors"), 1e-3)
    assert eval_losses(resumed) == pytest.approx(eval_losses(stored / "experts-finished"), rel=1e-4)
    assert bool(Grouping.calls) == grouped
