"""`model.adapter` names a run's folder, and `model.name` is left out."""

import json
import shutil
import tempfile

import pytest
import yaml

import minitune
from minitune.cli import main
from tests.support import ROOT, assert_all_close, slow_but
from tests.support.checkpoints import edit
from tests.support.tiny import write_model
from tests.weights.test_adapter import peft_adapter

STOP = "train.max_time=0.000001s"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def forget_model_and_lora(job):
    settings = json.loads(job.config.read_text())
    del settings["model"]["name"], settings["lora"]
    job.config.write_text(json.dumps(settings))


@pytest.mark.parametrize("state", slow_but(["stopped"], ["finished", "stopped"]))
def test_training_goes_on_from_where_the_run_was(state, job, tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "mine.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")
    earlier = tmp_path / "earlier"
    settings = ["model.quantize=nf4", "model.add_tokens=[follows]", f"data.chat_template={tmp_path / 'mine.jinja'}"]
    settings += ["lora.targets=[q_proj,down_proj]", "lora.also_train=[norm]", "lora.dora=true", "lora.rslora=true"]
    assert job.exit_code(*settings, "train.eval_every=1", *([STOP] if state == "stopped" else [])) == 0
    loss = job.metrics("eval_loss")[-1]
    before = contents(job.output.rename(earlier))
    forget_model_and_lora(job)

    used = minitune.load(tiny, f"model.adapter={earlier}", "model.quantize=nf4", "model.dtype=fp32")
    assert used.evaluate(job.data).loss == pytest.approx(loss, rel=1e-6)
    del used

    capsys.readouterr()
    expected = job.train(f"model.adapter={earlier}")
    assert job.metrics("eval_loss")[0] == pytest.approx(loss, rel=1e-6) and "QLoRA of" in capsys.readouterr().err
    assert job.exit_code("--restart", f"model.adapter={earlier}", STOP) == 0
    assert minitune.load(job.output).evaluate(start=True).loss == pytest.approx(loss, rel=1e-6)
    assert job.exit_code(f"model.adapter={earlier}") == 0
    assert_all_close(job.saved(), expected, 0)

    for command in ("preview", "plan"):
        assert main([command, "--config", str(job.config), f"model.adapter={earlier}"]) == 0
    assert "holds the adapter" in job.refusal(capsys, f"model.adapter={earlier}", f"output={earlier}", "--restart")
    assert contents(earlier) == before and not list(tmp_path.glob("minitune-*"))


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda path: path.name)
def test_from_a_stopped_run_of_an_earlier_release(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "here"))
    earlier = shutil.copytree(stored / "stopped", tmp_path / "earlier")
    data = yaml.safe_load((earlier / "config.yaml").read_text())["data"]
    run = minitune.train({"model": {"adapter": earlier, "dtype": "fp32"}, "data": data}, "train.steps=1")
    lines = [(folder / "metrics.jsonl").read_text().splitlines() for folder in (earlier, run)]
    assert json.loads(lines[1][0])["eval_loss"] == pytest.approx(json.loads(lines[0][-1])["eval_loss"], rel=1e-4)


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.slow
def test_on_two_ranks(job, tmp_path):
    assert job.exit_code(STOP, "model.add_tokens=[follows]") == 0
    settings = f"model.adapter={job.output.rename(tmp_path / 'earlier')}", "train.optimizer=sgd"
    forget_model_and_lora(job)
    expected = job.train(*settings)
    assert_all_close(job.train(*settings, "train.devices=2", "train.shard=all"), expected, 2e-5)


def test_the_base_comes_with_its_commit_and_what_is_given_wins(job, hub, tmp_path):
    job.train("model.name=owner/tiny", "model.quantize=nf4")
    earlier = job.output.rename(tmp_path / "earlier")
    forget_model_and_lora(job)
    job.train(f"model.adapter={earlier}", "model.quantize=none")
    then, now = (yaml.safe_load((run / "config.yaml").read_text())["model"] for run in (earlier, job.output))
    assert then["revision"] and now == then | {"adapter": str(earlier), "quantize": "none"}


def test_a_plain_adapter_names_its_base(job, tiny, tmp_path):
    peft_adapter(tiny, tmp_path / "start")
    expected = job.train(f"model.adapter={tmp_path / 'start'}")
    forget_model_and_lora(job)
    assert_all_close(job.train(f"model.adapter={tmp_path / 'start'}"), expected, 0)


def test_another_base_is_reported_or_refused(job, tiny, tmp_path, capsys):
    assert job.exit_code(STOP) == 0
    start = f"model.adapter={job.output.rename(tmp_path / 'earlier')}"
    narrow = write_model(tmp_path / "narrow", intermediate_size=64)
    assert "Leave model.name out" in job.refusal(capsys, start, f"model.name={narrow}")
    retuned = shutil.copytree(tiny, tmp_path / "retuned")
    edit(retuned, lambda tensors: tensors["model.norm.weight"].add_(0.1))
    job.train(start, f"model.name={retuned}")
    assert "retuned are not those that" in capsys.readouterr().err


def test_runs_that_have_no_adapter_to_give(job, tmp_path, capsys):
    job.train("train.method=full")
    full = job.output.rename(tmp_path / "full")
    assert f"Set model.name to {full / 'model'}" in job.refusal(capsys, f"model.adapter={full}")

    assert job.exit_code(STOP) == 0
    first = job.output.rename(tmp_path / "first")
    assert job.exit_code(STOP, f"model.adapter={first}") == 0
    assert job.exit_code(STOP, f"model.adapter={job.output}", f"output={first}", "--restart") == 0
    assert "began from it" in job.refusal(capsys, f"model.adapter={first}", f"output={tmp_path / 'third'}")
    shutil.rmtree(first / "checkpoints")
    assert "neither a result nor a checkpoint" in job.refusal(capsys, f"model.adapter={first}", "--restart")


def test_a_damaged_result_is_not_trained_on(job, tmp_path, capsys):
    job.train()
    earlier = job.output.rename(tmp_path / "earlier")
    weights = earlier / "adapter" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "does not match its checksum" in job.refusal(capsys, f"model.adapter={earlier}")
