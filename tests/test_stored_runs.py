"""Run folders as each release stored them must resume and export for ever. Never regenerate one: add another."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import minitune
from tests.support import ROOT, assert_all_close


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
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


def test_a_finished_run_is_known_as_one_and_can_be_extended(stored, capsys):
    minitune.train("finished/config.yaml")
    assert "already finished" in capsys.readouterr().out
    assert len(eval_losses(minitune.train("finished/config.yaml", "train.steps=4"))) == 5
