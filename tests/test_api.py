"""The Python API, the examples of forking, and the ways to watch a run."""

import json
import os
import subprocess
import sys
import threading

import pytest
import torch
import yaml

import minitune
from tests.support import ROOT, assert_all_close
from tests.support.steps import before_each_step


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


@pytest.mark.slow
def test_two_devices_with_an_objective_that_is_in_no_file(job):
    code = NOTEBOOK.format(config=str(job.config))
    done = subprocess.run([sys.executable, "-"], input=code, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "2 ranks" in done.stderr, done.stderr
    assert job.metrics("eval_loss")[0] == pytest.approx(2 * float(done.stdout.split("scored")[1]), rel=1e-5)


def test_what_cannot_be_sent_to_the_ranks_is_refused(job):
    lock = threading.Lock()
    with pytest.raises(minitune.UserError, match=r"cannot be sent to the other ranks .*lock.*top level of a file"):
        minitune.train(job.config, "train.devices=2", objective=minitune.Objective(lambda model, batch: lock))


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


@pytest.mark.unhurried
def test_the_picture_is_kept_current_and_the_summary_gives_commands_that_work(job, monkeypatch, capsys):
    image, seen = pytest.importorskip("matplotlib.image"), []
    monkeypatch.setattr("minitune.run.metrics.PLOT_SECONDS", 0)
    before_each_step(monkeypatch, lambda _: seen.append((job.output / "loss.png").exists()))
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
        places
        | {"WANDB_MODE": "offline", "WANDB_RUN_ID": "mine", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    ).items():
        monkeypatch.setenv(name, value)
    log = wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, numbers: (logged.append(numbers), log(run, numbers)))
    job.train("train.report_to=wandb")
    wandb.teardown()
    assert logged == [json.loads(line) for line in (job.output / "metrics.jsonl").read_text().splitlines()]
    assert [*job.output.glob("wandb/offline-run-*/run-mine.wandb")]


def test_a_tracker_that_is_missing_or_misspelt_is_refused(job, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in job.refusal(capsys, "train.report_to=wandb") and not job.output.exists()
    assert "Did you mean tensorboard?" in job.refusal(capsys, "train.report_to=tensorbord")
