"""Runs on a GPU of which other programs hold more or less. The GPU is described, and the CPU computes."""

import json
from dataclasses import replace

import pytest

from minitune.hardware import Hardware
from tests.support import A100, assert_all_close
from tests.support.jobs import ROWS, write_jsonl
from tests.support.tiny import write_model

SETTINGS = "lora.dropout=0.3", "train.batch_size=16", "train.steps=2", "data.eval=null", "train.offload=none"
STOP = "train.max_time=0.001s"
CARD = replace(A100, triton_problem="no Triton")


@pytest.fixture
def train_with(job, monkeypatch, capsys):
    """Trains with so many bytes free, and returns the plan and what was said."""
    write_jsonl(job.data, [row | {"question": f"{i} {row['question']}"} for i, row in enumerate(2 * ROWS)])
    monkeypatch.setattr("minitune.planner.planned_model.tune_for_cuda", lambda: None)
    monkeypatch.setattr(Hardware, "usual_budget", property(lambda self: self.memory))  # a tiny model needs no margin
    model = write_model(job.folder / "deep", num_hidden_layers=4)
    plans = []
    monkeypatch.setattr("minitune.run.job._announce", lambda job, *_: plans.append(job.planned.plan))

    def train(free, *arguments):
        monkeypatch.setattr(
            "minitune.planner.planned_model.detect", lambda _: CARD.with_in_use(CARD.memory - int(free))
        )
        capsys.readouterr()
        job.exit_code(f"model.name={model}", *SETTINGS, *arguments)
        return plans.pop(), capsys.readouterr().err

    return train


@pytest.mark.slow
@pytest.mark.unhurried
def test_a_resumed_run_ends_the_same_when_the_free_memory_differs(job, train_with):
    roomy, _ = train_with(CARD.memory)
    expected = job.saved()
    tight, _ = train_with(0.9 * roomy.peak_bytes, "--restart")
    expected_if_tight = job.saved()
    assert tight.layout != roomy.layout

    train_with(0.9 * roomy.peak_bytes, "--restart", STOP)
    resumed, said = train_with(CARD.memory)
    assert resumed.layout == tight.layout and "It keeps its layout" in said
    assert_all_close(job.saved(), expected_if_tight, 0)

    train_with(CARD.memory, "--restart", STOP)
    resumed, said = train_with(0.9 * roomy.peak_bytes)
    assert resumed.layout.recomputed and "with the same micro-batches" in said
    assert_all_close(job.saved(), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.unhurried
def test_a_resumed_run_whose_micro_batches_no_longer_fit_says_what_that_changes(job, train_with):
    roomy, _ = train_with(CARD.memory, STOP, "train.recompute=all")
    resumed, said = train_with(0.9 * roomy.peak_bytes, "train.recompute=all")
    assert resumed.layout.micro_tokens < roomy.layout.micro_tokens and "other dropout masks" in said
    assert len(job.metrics("loss")) == 2


def test_a_run_records_what_was_in_use_and_a_resume_leaves_that_alone(job, train_with):
    train_with(CARD.memory - 123, STOP)
    train_with(CARD.memory - 456)
    assert json.loads((job.output / "run.json").read_text())["in_use"] == 123
