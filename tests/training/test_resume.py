"""Stopping, being killed, and carrying on."""

import errno
import json
import multiprocessing
import os
import random
import signal
import time
from contextlib import closing
from datetime import datetime

import pytest
from safetensors.torch import load_file

from minitune.cli import main
from minitune.config.reader import read_config
from minitune.config.settings import seconds
from minitune.run import folder as folder_module
from minitune.run.folder import RunFolder
from minitune.run.fork import Fork
from minitune.store import files as manifest
from minitune.weights import write
from tests.support import ON_CPU, assert_all_close, slow_but
from tests.support.checkpoints import edit, edit_config
from tests.support.families import VARIANTS
from tests.support.jobs import ROWS, write_jsonl
from tests.support.ranks import PRELOAD
from tests.support.steps import before_each_step
from tests.support.tiny import write_model

JOB = "train.steps=6", "lora.dropout=0.2", "train.eval_every=2"  # an epoch is 3 steps


@pytest.fixture
def stop_after(monkeypatch):
    """Sends this process a signal as a step begins."""

    def arrange(step_number, number=signal.SIGTERM):
        pending = {step_number}

        def interrupt(step):
            if step in pending:
                pending.clear()
                signal.raise_signal(number)

        before_each_step(monkeypatch, interrupt)

    return arrange


def history(job):
    return [job.metrics(key) for key in ("step", "loss", "grad_norm", "lr", "eval_loss")]


def steps_saved(job):
    return sorted(int(path.name.removeprefix("step-")) for path in (job.output / "checkpoints").iterdir())


@pytest.mark.parametrize("at", slow_but([4], [2, 3, 4]), ids=["mid-epoch", "at its border", "in the next"])
@pytest.mark.parametrize(
    "settings",
    [
        ["model.quantize=nf4", "model.add_tokens=follows"],
        ["train.method=full", "model.dtype=bf16"],
        ["model.dtype=fp16"],
        ["train.optimizer=sgd"],
        ["train.optimizer=adamw8bit", "model.fp8=true"],
    ],
    ids=["qlora", "full", "fp16", "sgd", "8 bits"],
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(job, stop_after, at, settings, capsys, monkeypatch):
    monkeypatch.setattr(write, "SHARD_BYTES", 2**30 if at == 2 else 50_000)
    monkeypatch.setattr("minitune.training.optimizer.LossScale.CALM_STEPS", 2)
    expected, lines = job.train(*JOB, *settings), history(job)
    stop_after(at)
    assert job.exit_code(*JOB, *settings, "--restart") == 128 + signal.SIGTERM
    assert steps_saved(job) == [at] and not list(job.output.glob("*/*.safetensors"))
    so_far = (job.output / "metrics.jsonl").read_bytes()
    assert job.exit_code(*JOB, *settings) == 0 and f"Resuming after step {at}" in capsys.readouterr().err
    assert_all_close(job.saved(), expected, 0)
    assert history(job) == lines and (job.output / "metrics.jsonl").read_bytes().startswith(so_far)


def test_an_expert_model_resumes_in_another_layout(job, stop_after, tmp_path):
    settings = f"model.name={write_model(tmp_path / 'base', VARIANTS['v3, balanced'])}", "train.optimizer=sgd"
    expected = job.train(*settings)
    stop_after(1, signal.SIGINT)
    assert job.exit_code(*settings, "--restart") == 130
    assert job.exit_code(*settings, "train.micro_tokens=1", "train.recompute=all", "train.kernels=plain") == 0
    assert_all_close(job.saved(), expected, 2e-5)


def test_only_the_last_few_are_kept_and_they_hold_no_base_weights_or_pickles(job):
    job.train("train.steps=7", "train.save_every=2")
    assert steps_saved(job) == [6, 7]
    last = job.output / "checkpoints" / "step-000000007"
    assert {path.name for path in last.iterdir()} == {"state.json", "model.safetensors"}
    assert all(".lora." in name for name in load_file(last / "model.safetensors"))
    job.train("train.save_every=0.000001s")
    assert steps_saved(job) == [2, 3]
    job.train("train.save_every=null")
    assert not (job.output / "checkpoints").exists()


def test_max_time_saves_and_stops(job, capsys):
    expected = job.train()
    codes = [job.exit_code("train.max_time=0.000001s", *flag) for flag in (["--restart"], [])]
    assert codes == [0, 0] and steps_saved(job) == [1, 2] and "Run the same command" in capsys.readouterr().out
    assert job.exit_code("train.max_time=0.000001s") == 0
    assert_all_close(job.saved(), expected, 0)
    assert [seconds(text) for text in ("90s", "30min", "1h 30m", "1.5d")] == [90, 1800, 5400, 129600]
    assert "a time, such as 30min" in job.refusal(capsys, "train.max_time=30")


def test_a_finished_run_can_be_extended_and_its_result_is_kept(job, capsys):
    constant = "train.schedule=constant", "train.warmup_steps=0"
    expected, first = job.train(*constant, "train.steps=5"), job.train(*constant)
    assert "is at step 3 already" in job.refusal(capsys, *constant, "train.steps=2")
    assert job.exit_code(*constant, "train.steps=5") == 0
    assert_all_close(job.saved(), expected, 0)
    assert_all_close(load_file(job.output / "adapter-1" / "adapter_model.safetensors"), first, 0)
    assert job.metrics("step") == [0, 1, 2, 3, 3, 4, 5, 5]


def test_any_other_change_is_refused_by_name(job, stop_after, capsys):
    stop_after(1)
    job.exit_code()
    assert "unfinished run with another lora.alpha, train.lr. Change output, or pass --restart" in job.refusal(
        capsys, "train.lr=1", "lora.alpha=1"
    )
    write_jsonl(job.data, [*ROWS[:-1], ROWS[-1] | {"answer": "edited"}])
    assert "data.train gives other tokens" in job.refusal(capsys)
    write_jsonl(job.data, ROWS)
    edit_config(job.output / "checkpoints" / "step-000000001", "state.json", format=5)
    assert "later format" in job.refusal(capsys)


def test_a_changed_base_model_is_refused(job, stop_after, tmp_path, capsys):
    name = f"model.name={write_model(tmp_path / 'base')}"
    stop_after(1)
    job.exit_code(name)
    edit(tmp_path / "base", lambda tensors: tensors["model.norm.weight"].add_(0.001))
    assert "model.name: the weights or config.json" in job.refusal(capsys, name)
    write_model(tmp_path / "base", rope_theta=50.0)
    assert "model.name: the weights or config.json" in job.refusal(capsys, name)
    write_model(tmp_path / "base")
    assert job.exit_code(name) == 0


def test_a_template_that_writes_the_date_resumes_on_another_day(job, stop_after, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    stop_after(1)
    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "datetime", type("Then", (datetime,), {"now": lambda: datetime(2001, 1, 1)}))
        job.exit_code(f"data.chat_template={tmp_path / 't.jinja'}")
    assert job.exit_code(f"data.chat_template={tmp_path / 't.jinja'}") == 0 and job.metrics("step")[-1] == 3


def test_a_damaged_or_unfinished_checkpoint_is_passed_over_and_that_is_reported(job, stop_after, capsys):
    expected, lines = job.train(*JOB), history(job)
    stop_after(4)
    job.exit_code(*JOB, "train.save_every=1", "--restart")
    newest = job.output / "checkpoints" / "step-000000004" / "model.safetensors"
    newest.write_bytes(newest.read_bytes()[:-5])
    (job.output / "checkpoints" / "step-000000005.partial").mkdir()
    capsys.readouterr()
    assert job.exit_code(*JOB) == 0
    said = capsys.readouterr().err
    assert "4 is damaged" in said and "5.partial is incomplete" in said and "Resuming after step 3" in said
    assert_all_close(job.saved(), expected, 0)
    assert history(job) == lines and 5 not in steps_saved(job)


def test_a_full_disk_leaves_the_last_checkpoint_whole(job, monkeypatch, capsys):
    expected, write_file = job.train(*JOB), write._write_file

    def until_full(path, *rest):
        write_file(path, *rest)
        if "step-000000003" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(write, "_write_file", until_full)
        assert "No space left" in job.refusal(capsys, *JOB, "train.save_every=1", "--restart", code=1)
    assert steps_saved(job) == [1, 2] and job.exit_code(*JOB) == 0
    assert_all_close(job.saved(), expected, 0)


def test_a_second_process_on_the_folder_is_refused(job, capsys):
    job.output.mkdir()
    with closing(RunFolder(read_config(job.config), False, ON_CPU, Fork())):
        assert "another process is training" in job.refusal(capsys, "--restart")
    assert job.exit_code() == 0


def in_a_child(arguments, cache):
    os.environ["MINITUNE_CACHE"] = cache
    os._exit(main(arguments))


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments(job, kills):
    """Every step saves, so about half the kills land in a save."""
    settings = [f"train.steps={12 * kills}", "lora.dropout=0.2", "train.save_every=1", "train.eval_every=5"]
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload([*PRELOAD, __name__])

    def start(*more):
        arguments = ["train", "--config", str(job.config), *settings, *more]
        child = context.Process(target=in_a_child, args=(arguments, os.environ["MINITUNE_CACHE"]))
        child.start()
        return child

    def finish(*more):
        (child := start(*more)).join()
        assert child.exitcode == 0
        return job.saved(), history(job)

    def steps_logged():
        path = job.output / "metrics.jsonl"
        return path.read_text().count('"loss"') if path.exists() else 0

    expected, lines = finish()
    step_time = sorted(job.metrics("seconds"))[6 * kills]
    job.output.rename(job.folder / "unbroken")
    for _ in range(kills):
        child, target = start(), steps_logged() + rng.randrange(4)  # with 0, it dies as it starts up
        while steps_logged() < target and child.is_alive():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 3 * step_time))
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    found, found_lines = finish()
    assert_all_close(found, expected, 0)
    assert found_lines == lines and json.loads((job.output / "run.json").read_text())["format"] == manifest.FORMAT
