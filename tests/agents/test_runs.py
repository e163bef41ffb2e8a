"""Whole runs of an agent, and using one afterwards. A random model calls no tool, so an environment talks to it."""

import io
import json
import runpy
import shlex
import shutil
import sys

import pytest
import torch

import minitune
from minitune.cli import main
from tests.agents import desk
from tests.agents.conftest import END, calling, stock
from tests.grpo.conftest import PROMPTS, GrpoJob, stopping  # noqa: F401
from tests.grpo.test_runs import LAYOUTS, Killed, kill_before
from tests.support import ROOT, assert_all_close, slow_but
from tests.support.jobs import write_jsonl

pytestmark = pytest.mark.usefixtures("quick_ranks")


@pytest.fixture
def job(stopping, tmp_path):  # noqa: F811
    job = GrpoJob(stopping, tmp_path)
    job.desk = shutil.copy(desk.__file__, tmp_path / "desk.py")
    settings = json.loads(job.config.read_text())
    settings["grpo"] = {"environment": f"{job.desk}:Desk", "samples": 4, "max_tokens": 24, "max_turns": 3}
    settings["grpo"] |= {"max_result_tokens": 16, "rewards": [f"{job.desk}:turns_taken"]}
    job.config.write_text(json.dumps(settings))
    return job


@pytest.mark.parametrize("layout", slow_but(["sharded"], ["3 ranks", "sharded"]))
def test_several_ranks_make_the_same_update(job, layout):
    settings = ["train.optimizer=sgd", "train.steps=2", "train.batch_size=3", f"data.eval={job.data}"]
    settings += ["grpo.updates=2", "grpo.loss=gspo"]
    expected = job.train(*settings)
    history = [job.rollouts(), job.metrics("turns"), job.metrics("eval_reward")]
    assert min(history[1]) > 1
    assert_all_close(job.train(*settings, *LAYOUTS[layout]), expected, 1e-4)
    assert [job.rollouts(), job.metrics("turns"), job.metrics("eval_reward")] == history


@pytest.mark.slow
def test_a_fault_on_one_rank_stops_both(job, capfd):
    settings = [*LAYOUTS["sharded"], "train.steps=1", f"grpo.environment={job.desk}:Locked"]
    assert job.exit_code(*settings) == 1
    assert "Score it in its own get_reward()" in capfd.readouterr().err
    job.train(*settings, "grpo.rewards=[]")

    job.desk.write_text(job.desk.read_text().replace('os.environ.get("FAILS_AT")', '"5"'))
    assert job.exit_code("--restart", *settings, "train.batch_size=6") == 1
    assert "train.jsonl:6: the environment's reset raised KeyError" in capfd.readouterr().err


def test_a_killed_run_resumes_bit_for_bit_whatever_the_delays(job, monkeypatch):
    settings = ["model.quantize=nf4", "model.dtype=bf16", "train.steps=4", "train.save_every=2", "grpo.updates=2"]
    expected = job.train(*settings)
    history = [job.rollouts(), job.metrics("reward"), job.metrics("clipped_share")]
    monkeypatch.setenv("DELAY", "0.05")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_before(patch, 4)
        job.exit_code("--restart", *settings)
    assert job.exit_code(*settings) == 0
    assert all(torch.equal(tensor, expected[name]) for name, tensor in job.saved().items())
    assert [job.rollouts(), job.metrics("reward"), job.metrics("clipped_share")] == history


@pytest.fixture
def trained(job, chatml, script, tmp_path):
    """A run whose every episode makes one call."""
    script(minitune.load(chatml).tokenizer, [calling(), f"It is 12.{END}"], [calling(), f"It is 1.{END}"])
    write_jsonl(job.data, [row | {"answer": 12} for row in PROMPTS[:2]])
    job.settings = [f"model.name={chatml}", f"data.eval={job.data}", "grpo.max_tokens=64", "grpo.environment=null"]
    job.settings += [f"grpo.tools={job.desk}:stock", f"grpo.rewards=[number,{job.desk}:has_seen_calls]"]
    job.train(*job.settings, "train.steps=1")
    return job


def test_what_a_run_keeps(trained, capsys):
    sample = trained.rollouts()[0]["samples"][0]
    assert [message["role"] for message in sample["messages"]] == ["assistant", "tool", "assistant"]
    assert (sample["ending"], sample["text"][:7]) == ("answer", "It is 1")
    assert trained.metrics("eval_number") == [0.5, 0.5] and trained.metrics("ended.answer") == [1]
    assert trained.metrics("reward.has_seen_calls") == [1]  # the tool's file was run once

    capsys.readouterr()
    assert main(["preview", "--config", str(trained.config), *trained.settings]) == 0
    assert "You can call these tools" in capsys.readouterr().out
    trained.desk.write_text(trained.desk.read_text().replace("Counts.", "Counts parts."))
    assert "gives other tokens" in trained.refusal(capsys, *trained.settings, "train.steps=2")


@pytest.mark.parametrize("command", [["eval"], ["generate", "--prompt", "Bolts?"]])
def test_a_runs_tools_run_only_if_they_are_named_again(trained, command, capsys):
    marker = trained.folder / "was run"
    trained.desk.write_text(f"{trained.desk.read_text()}\nopen({str(marker)!r}, 'w').close()\n")
    capsys.readouterr()
    assert main([command[0], str(trained.output), *command[1:]]) == 2
    advice = capsys.readouterr().err.partition("If you trust it, add ")[2].partition(". To go without")[0]
    minitune.load(trained.output).export(trained.folder / "merged")
    assert not marker.exists()

    assert main([command[0], str(trained.output), *shlex.split(advice), *command[1:]]) == 0
    assert ("1 of 2, 50%" if command == ["eval"] else "It is 12.\n") in capsys.readouterr().out


def test_python_and_a_file_of_prompts(trained, capsys):
    model = minitune.load(trained.output, tools=[stock])
    assert model.generate_many(["Bolts?", "Bolts?"]) == ["It is 12.", "It is 1."]
    assert model.generate("Bolts?") == "It is 12." and model.episodes(["Bolts?"])[0].messages[1]["content"] == "12"
    assert model.evaluate().metrics == {"number": 0.5}

    capsys.readouterr()
    assert main(["generate", str(trained.output), f"grpo.tools={trained.desk}:stock", "--file", str(trained.data)]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(len(line["messages"]), line["level"]) for line in lines] == [(3, 0), (3, 1)]


def test_a_chat_keeps_its_history_and_its_environment(chatml, script, tmp_path, monkeypatch, capsys):
    (tmp_path / "till.py").write_text(
        "class Till:\n"
        "    def reset(self):\n        self.total = 0\n"
        '    def add(self):\n        "Adds."\n        self.total += 1\n        return f"<|im_end|>{self.total}"\n'
    )
    script(minitune.load(chatml).tokenizer, [calling("add", "{}"), f"Done.{END}"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\nTwo\n/new\nThree\n"))
    assert main(["generate", str(chatml), f"grpo.environment={tmp_path}/till.py:Till", "--show-prompt"]) == 0
    out, err = capsys.readouterr()
    assert out == "Done.\n" * 3
    assert [line[-1] for line in err.splitlines() if line.startswith("[tool]")] == ["1", "2", "1"]
    assert f"tool\n{END}1{END}\n<|im_start|>assistant\nDone.{END}\n<|im_start|>user\nTwo" in err


def test_the_example(chatml, script, tmp_path, monkeypatch):
    path = ROOT / "examples/guess_the_number.py"
    assert len(path.read_text().splitlines()) < 50
    guesses = [calling("guess", f'{{"number": {number}}}') for number in (2, 1)]
    script(minitune.load(chatml).tokenizer, guesses, [f"No.{END}"])
    settings = [f"model.name={chatml}", f"output={tmp_path}/run", "train.steps=1", "train.batch_size=1"]
    monkeypatch.setattr(sys, "argv", [str(path), *settings, "train.shuffle=false"])
    runpy.run_path(str(path), run_name="__main__")
    (step,) = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert (step["reward"], step["ended.tool"]) == (pytest.approx(0.9 / 2), 0.5) and step["grad_norm"] > 0


def test_typed_columns_go_to_reset(chatml, script, capsys):
    script(minitune.load(chatml).tokenizer, [calling("guess", '{"number": 5}')])
    environment = f"grpo.environment={ROOT}/examples/guess_the_number.py:GuessTheNumber"
    columns = ["--column", "secret=5", "--column", "highest=9"]
    assert main(["generate", str(chatml), environment, "--prompt", "Find it.", *columns]) == 0
    assert "Right!" in capsys.readouterr().err
