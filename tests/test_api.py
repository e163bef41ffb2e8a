"""The Python API, the examples of forking, and the ways to watch a run."""

import json
import os
import runpy
import subprocess
import sys

import pytest
import torch
import yaml

import minitune
from tests.support import ROOT, assert_all_close, reference


def test_a_dict_trains_as_its_file_does(job, tmp_path):
    expected, settings = job.train(), yaml.safe_load(job.config.read_text())
    assert minitune.train(settings | {"output": job.output}, "train.seed=0", restart=True) == job.output
    assert_all_close(job.saved(), expected, 0)
    assert minitune.load(job.output).evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)
    with pytest.raises(minitune.UserError, match=r"Did you mean train\.lr"):
        minitune.train(settings | {"train": {"lrr": 1}})
    assert all(getattr(minitune, name) for name in minitune.__all__)


NOTEBOOK = """
import minitune

def twice(model, batch):
    losses = model.token_losses(model.hidden_states(model.embed(batch.tokens), batch), batch.targets)
    return 2 * losses.sum(), {{}}

run = minitune.train({config!r}, "train.devices=2", objective=minitune.Objective(twice))
print("scored", minitune.load(run).evaluate(base=True).loss)
"""


def test_two_devices_with_an_objective_that_is_in_no_file(job):
    pytest.importorskip("cloudpickle")
    code = NOTEBOOK.format(config=str(job.config))
    done = subprocess.run([sys.executable, "-"], input=code, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "2 ranks" in done.stderr, done.stderr
    assert job.metrics("eval_loss")[0] == pytest.approx(2 * float(done.stdout.split("scored")[1]), rel=1e-5)


@pytest.mark.usefixtures("quick_ranks")
def test_without_cloudpickle_that_is_refused_and_the_rest_works(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(minitune.UserError, match="pip install cloudpickle"):
        minitune.train(job.config, "train.devices=2", objective=minitune.Objective(lambda model, batch: None))
    assert (minitune.train(job.config, "train.devices=2") / "adapter").is_dir()


@pytest.mark.parametrize("stop", [[], ["train.max_time=0.000001s"]], ids=["finished", "stopped"])
def test_another_objective_or_optimizer_is_refused_by_name(job, stop):
    def sgd(parameters, config):
        return torch.optim.SGD(parameters)

    per_example = minitune.Objective(denominator=len)
    minitune.train(job.config, *stop, optimizer=sgd)
    with pytest.raises(minitune.UserError, match=r"run with another optimizer\."):
        minitune.train(job.config)
    with pytest.raises(minitune.UserError, match=r"run with another denominator\."):
        minitune.train(job.config, objective=per_example, optimizer=sgd)
    assert (minitune.train(job.config, optimizer=sgd) / "adapter").is_dir()


def run_example(name, job, monkeypatch, *settings):
    path = ROOT / "examples" / f"{name}.py"
    assert len(path.read_text().splitlines()) < 60
    monkeypatch.setattr(sys, "argv", [path, str(job.config), f"output={job.output}", *settings])
    runpy.run_path(str(path), run_name="__main__")


def test_the_example_of_another_objective(job, tiny, monkeypatch):
    run_example("stay_close", job, monkeypatch)
    base, examples = reference.load(tiny), job.examples()
    targets, supervised = (
        torch.tensor([x for e in examples for x in getattr(e, part)[1:]]) for part in ("tokens", "supervised")
    )

    def probabilities(model):
        return reference.all_logits(model, examples).softmax(dim=1).gather(1, targets.long()[:, None])[supervised]

    before, after = probabilities(base), probabilities(reference.with_adapter(base, job.output / "adapter"))
    drift = (before / after - 1 - (before / after).log()).mean().item()
    assert job.metrics("eval_drift") == pytest.approx([0, drift], rel=1e-4, abs=1e-6)
    assert job.metrics("eval_loss")[1] == pytest.approx(-after.log().mean().item() + 0.1 * drift, rel=1e-5)


@pytest.mark.usefixtures("quick_ranks")
def test_the_example_of_another_optimizer_resumes_and_shards(job, monkeypatch):
    settings = "train.schedule=constant", "train.warmup_steps=0", "train.devices=2", "train.shard=all"
    run_example("lion", job, monkeypatch, *settings, "train.steps=1")
    assert all((x.abs() == 0.01).all() for name, x in job.saved().items() if "lora_B" in name)
    run_example("lion", job, monkeypatch, *settings)
    resumed = job.saved()
    job.output = job.folder / "unbroken"
    run_example("lion", job, monkeypatch, *settings)
    assert_all_close(resumed, job.saved(), 0)


@pytest.mark.unhurried
def test_the_picture_is_kept_current_and_the_summary_gives_commands_that_work(job, monkeypatch, capsys):
    image, take_step, seen = pytest.importorskip("matplotlib.image"), minitune.training.loop.Trainer.take_step, []

    def looking(self, *arguments):
        seen.append((job.output / "loss.png").exists())
        return take_step(self, *arguments)

    monkeypatch.setattr("minitune.runs.metrics.PLOT_SECONDS", 0)
    monkeypatch.setattr("minitune.training.loop.Trainer.take_step", looking)
    job.train()
    assert seen == [False, True, True] and image.imread(job.output / "loss.png").std() > 0.05
    summary, _, commands = capsys.readouterr().out.partition("Next:\n")
    assert "3 steps in" in summary and "Eval loss went from" in summary
    monkeypatch.setattr("sys.stdin", open(os.devnull))  # noqa: SIM115
    arguments = [line.rpartition("minitune ")[2].split() for line in commands.splitlines()]
    assert [minitune.cli.main(words) for words in arguments] == [0, 0, 0]


@pytest.mark.parametrize("name", ["tensorboard/events", "loss.png"])
def test_another_programs_curves_are_never_deleted(job, name, capsys):
    (theirs := job.output / name).parent.mkdir(parents=True)
    theirs.write_text("theirs")
    assert "is not from a minitune run" in job.refusal(capsys) and theirs.read_text() == "theirs"


def test_tensorboard_gets_each_step_once(job):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert job.exit_code("train.report_to=tensorboard", "train.max_time=0.000001s") == 0
    assert job.exit_code("train.report_to=tensorboard") == 0
    found = events.EventAccumulator(str(job.output / "tensorboard")).Reload().Scalars("loss")
    assert [x.step for x in found] == [1, 2, 3] and [x.value for x in found] == pytest.approx(job.metrics("loss"))


def test_wandb_gets_the_numbers(job, monkeypatch, tmp_path):
    wandb, logged = pytest.importorskip("wandb"), []
    places = dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    for name, value in (
        places | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    ).items():
        monkeypatch.setenv(name, value)
    log = wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, numbers: (logged.append(numbers), log(run, numbers)))
    job.train("train.report_to=wandb")
    wandb.teardown()
    assert logged == [json.loads(line) for line in (job.output / "metrics.jsonl").read_text().splitlines()]
    assert [*job.output.glob("wandb/offline-run-*/*.wandb")]


def test_a_tracker_that_is_missing_or_misspelt_is_refused(job, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in job.refusal(capsys, "train.report_to=wandb") and not job.output.exists()
    assert "Did you mean tensorboard?" in job.refusal(capsys, "train.report_to=tensorbord")
