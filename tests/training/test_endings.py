"""Exit 0 means that a finite result is on the disk, and no way of ending loses the training."""

import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

import minitune
from minitune import Trainer
from minitune.cli import main
from minitune.store.metrics_file import MetricsFile
from minitune.training.objective import next_token_loss
from minitune.weights import write
from tests.support import ROOT, assert_all_close
from tests.support.steps import before_each_step

pty = pytest.importorskip("pty")
SLOW = pytest.mark.slow
DIVERGING = "model.dtype=fp16", "train.lr=10"
TWO_RANKS = ["train.devices=2", "train.shard=all"]


def checkpoints(job):
    return sorted(int(path.name.removeprefix("step-")) for path in job.output.glob("checkpoints/*"))


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["data.eval=null"],
        ["data.eval=null", "train.steps=5", "train.save_every=1", "train.warmup_steps=0"],
        ["data.eval=null", "train.method=full", "train.lr=1e5"],
        pytest.param(["data.eval=null", *TWO_RANKS], marks=SLOW),
    ],
    ids=["eval", "no eval", "a checkpoint", "too large for fp16", "two ranks"],
)
def test_an_update_that_breaks_the_model_is_never_saved(job, settings, capsys):
    said = job.refusal(capsys, *DIVERGING, "train.steps=1", *settings, code=1)
    assert said.startswith("error: step 1: ") and "is not finite" in said and "Lower train.lr" in said
    assert not list(job.output.rglob("*.safetensors"))
    text = (job.output / "metrics.jsonl").read_text()
    assert [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    assert main(["export", str(job.output), "--to", str(job.folder / "merged")]) == 2


@pytest.mark.parametrize("at", [3, 4], ids=["a checkpoint", "the result"])
def test_a_nan_that_no_example_reaches_does_not_replace_good_checkpoints(job, at):
    class Spoiling(torch.optim.SGD):
        def step(self):
            super().step()
            self.steps = getattr(self, "steps", 0) + 1
            if self.steps == at:
                self.param_groups[0]["params"][0].data[-1, 0] = math.nan

    settings = "train.method=full", "train.steps=4", "train.save_every=1"
    with pytest.raises(minitune.RunError, match=rf"step {at}: model\.embed_tokens\.weight is not finite"):
        minitune.train(job.config, *settings, optimizer=lambda parameters, config: Spoiling(parameters))
    assert checkpoints(job) == [at - 2, at - 1] and not (job.output / "model").exists()


def test_gradients_that_overflow_at_every_scale_stop_the_run(job):
    def steep(model, batch):
        total, _ = next_token_loss(model, batch)
        return total * 1e12, {}

    with pytest.raises(minitune.RunError, match="step 1: the gradient is not finite"):
        minitune.train(job.config, "model.dtype=fp16", objective=minitune.Objective(steep))
    assert not list(job.output.rglob("*.safetensors"))


def test_checking_the_weights_changes_no_result_and_calls_no_objective(job):
    calls = []

    def drifting(model, batch):
        calls.append(model.training)
        return next_token_loss(model, batch)[0] * len(calls) * torch.rand(()), {}

    results = []
    for every in ("null", "1"):
        calls.clear()
        settings = "data.eval=null", "lora.dropout=0.2", f"train.save_every={every}"
        minitune.train(job.config, *settings, restart=True, objective=minitune.Objective(drifting))
        results.append(job.saved())
        assert all(calls)
    assert_all_close(*results, 0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_in_the_last_evaluation_or_write_lets_the_run_finish(job, number, monkeypatch):
    expected = job.train()
    for module, name in ((Trainer, "evaluate"), (write, "_write_file")):
        original = getattr(module, name)

        to_send = [number]

        def signalled(*arguments, original=original, to_send=to_send):
            if 3 in job.metrics("step") and to_send:
                signal.raise_signal(to_send.pop())
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(module, name, signalled)
            assert_all_close(job.train("train.save_every=null"), expected, 0)
        assert not to_send


@pytest.mark.parametrize(("handler", "code"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)], ids=["plain", "nohup"])
def test_a_hangup_saves_and_stops_unless_it_is_to_be_ignored(job, handler, code, monkeypatch):
    before_each_step(monkeypatch, lambda step: signal.raise_signal(signal.SIGHUP) if step == 2 else None)
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        assert job.exit_code() == code and signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert checkpoints(job) == [2 if code else 3]


# A full disk.


@pytest.fixture
def fill(monkeypatch):
    """No tensors can then be written under these folders."""

    def arrange(*folders):
        def until_full(path, *rest):
            if any(path.is_relative_to(folder) for folder in folders):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write_file(path, *rest)

        monkeypatch.setattr(write, "_write_file", until_full)

    write_file = write._write_file
    return arrange


def test_no_room_for_the_last_checkpoint_does_not_cost_the_result(job, fill, capsys):
    expected = job.train()
    fill(job.output / "checkpoints")
    assert_all_close(job.train(), expected, 0)
    assert "The last checkpoint cannot be written ([Errno 28]" in capsys.readouterr().err


def test_no_room_for_the_result_leaves_a_checkpoint_or_the_result_elsewhere(job, fill, capsys, monkeypatch):
    expected = job.train()
    fill(job.output / "adapter.minitune.partial")
    assert "Free some disk space" in job.refusal(capsys, "--restart", code=1) and checkpoints(job) == [3]
    fill()
    assert job.exit_code() == 0
    assert_all_close(job.saved(), expected, 0)

    monkeypatch.setattr(tempfile, "tempdir", str(job.folder))
    fill(job.folder)
    assert "No space left" in job.refusal(capsys, "train.save_every=null", "--restart", code=1)
    fill(job.output)
    said = job.refusal(capsys, "train.save_every=null", "--restart", code=1)
    (elsewhere,) = job.folder.glob("minitune-result-*")
    assert f"the result is in {elsewhere / 'adapter'}." in said
    shutil.move(elsewhere / "adapter", job.output)
    assert job.exit_code() == 0 and "already finished" in capsys.readouterr().out
    assert_all_close(job.saved(), expected, 0)


def test_a_disk_that_is_too_full_is_named_before_the_first_step(job, monkeypatch, capsys):
    usage = shutil.disk_usage(job.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    job.train()
    said = capsys.readouterr().err
    assert said.index("Free some disk space before the run ends") < said.index("step 0")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_metrics_wait_for_room(tmp_path, capsys):
    file = MetricsFile(tmp_path / "metrics.jsonl", None)
    for step, path in enumerate([file.path, Path("/dev/full"), Path("/dev/full"), file.path]):
        file.path = path
        file.append({"step": step})
    assert [json.loads(line)["step"] for line in file.path.read_text().splitlines()] == [0, 1, 2, 3]
    assert capsys.readouterr().err.count("Training goes on") == 1


# A terminal that has gone.


def with_no_reader(make, arguments, streams=("stdout", "stderr")):
    """The exit code of a command whose streams are a pipe or a terminal that is closed at the other end."""
    theirs, ours = make()
    os.close(theirs)
    with open(ours, "w", buffering=1) as stream, pytest.MonkeyPatch.context() as patch:
        for name in streams:
            patch.setattr(sys, name, stream)
        return main([*map(str, arguments)])


@pytest.mark.parametrize("make", [os.pipe, pty.openpty], ids=["a pipe", "a terminal"])
def test_training_and_exporting_outlive_their_reader(job, make):
    expected = job.train()
    assert with_no_reader(make, ["train", "--config", job.config, "--restart", "train.samples=1"]) == 0
    assert_all_close(job.saved(), expected, 0)
    assert with_no_reader(make, ["export", job.output, "--to", job.folder / "merged"]) == 0
    assert (job.folder / "merged" / "model.safetensors").exists()
    assert with_no_reader(make, ["train", "--config", job.config, "train.lrr=1"]) == 2


def test_output_that_was_not_delivered_shows_in_the_exit_code(job):
    job.train()
    assert with_no_reader(os.pipe, ["eval", job.output, "--json"]) == 141
    assert with_no_reader(os.pipe, ["generate", job.output, "--prompt", "Hi", "--max-tokens", "2"]) == 141
    assert with_no_reader(os.pipe, ["preview", "--config", job.config]) == 0
    assert with_no_reader(os.pipe, ["eval", job.output, "--json"], ["stderr"]) == 0


def start(job, *settings, **options):
    command = [sys.executable, "train.py", "--config", str(job.config), *settings]
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options)


@SLOW
@pytest.mark.parametrize("layout", [[], TWO_RANKS], ids=["one rank", "two"])
def test_a_real_process_outlives_head(job, layout):
    command = start(job, "train.eval_every=1", *layout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        command.stdout.readline()
        command.stdout.close()
        assert command.wait(timeout=600) == 0 and job.saved()
    finally:
        command.kill()


@SLOW
def test_ranks_save_when_their_terminal_closes(job, request):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under `nohup pytest`, the command would ignore it too
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    ours, theirs = pty.openpty()
    command = start(job, "train.steps=100000", "train.save_every=null", *TWO_RANKS, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        said = b""
        while b"step 0: eval loss" not in said:
            said += os.read(ours, 4096)
        os.close(ours)
        while command.poll() is None and (job.output / "metrics.jsonl").read_text().count("\n") < 4:
            time.sleep(0.1)
        os.killpg(command.pid, signal.SIGHUP)  # as a shell does to each of its jobs
        assert command.wait(timeout=600) == 129 and checkpoints(job) == job.metrics("step")[-1:]
    finally:
        command.kill()


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("when", ["in a file", pytest.param("at its folder", marks=SLOW)])
def test_under_fsdp_no_room_for_a_checkpoint_does_not_cost_the_result(job, when):
    def filling(parameters, config):
        """It runs in each rank."""
        bytes_of, count = write._bytes_of, iter(range(10**6))

        def until_full(*arguments):
            if next(count) == 3:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return bytes_of(*arguments)

        if when == "in a file":
            write._bytes_of = until_full
        return torch.optim.SGD(parameters)

    def blocking(line):
        if when == "at its folder":
            (job.output / "checkpoints").touch()

    minitune.train(job.config, optimizer=lambda parameters, config: torch.optim.SGD(parameters))
    expected = job.saved()
    minitune.train(job.config, *TWO_RANKS, optimizer=filling, on_step=blocking, restart=True)
    assert_all_close(job.saved(), expected, 1e-4)
    assert not list(job.output.glob("checkpoints/*"))
