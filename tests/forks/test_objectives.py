"""Rows in memory, their columns, `on_step`, the reference models, and what the planner makes of a fork's objective."""

import json
import re
import shutil

import pytest
import torch

import minitune
from minitune.cli import main
from minitune.training.objective import next_token_loss
from tests.support import assert_all_close, reference
from tests.support.jobs import ROWS, write_jsonl

SGD = "train.optimizer=sgd", "train.lr=0.3", "train.max_grad_norm=null"
STOP = "train.max_time=0.000001s"
SHARDED = "train.devices=2", "train.shard=all"


def as_dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize("kind", [list, iter, as_dataset])
def test_rows_in_memory_train_and_score_as_their_file_does(job, kind):
    expected, losses = job.train(), job.metrics("eval_loss")
    job.data.unlink()
    minitune.train(job.config, restart=True, data=kind(ROWS), eval_data=kind(ROWS))
    assert_all_close(job.saved(), expected, 0)
    scores = minitune.load(job.output).evaluate(kind(ROWS))
    assert job.metrics("eval_loss") == losses and scores.loss == pytest.approx(losses[-1], rel=1e-5)
    assert scores.examples[2][0] == "data:3"


def test_a_run_keeps_its_rows(job, tmp_path, monkeypatch):
    expected, losses = job.train("data.eval=0.2"), job.metrics("eval_loss")
    job.data.unlink()
    minitune.train(job.config, "data.eval=0.2", STOP, restart=True, data=ROWS)
    with pytest.raises(minitune.UserError, match=r"with another data\.train"):
        minitune.train(job.config, "data.eval=0.2", data=ROWS[::-1])
    minitune.train(job.config, "data.eval=0.2", STOP, data=ROWS)
    monkeypatch.setenv("MINITUNE_CACHE", str(tmp_path / "another cache"))
    assert main(["train", "--config", str(job.output / "config.yaml"), "train.max_time=null"]) == 0
    assert_all_close(job.saved(), expected, 0)
    assert minitune.load(shutil.move(job.output, tmp_path / "moved")).evaluate().loss == pytest.approx(losses[-1])


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("devices", [1, 2])
def test_on_step_gets_each_steps_line_in_the_callers_process(job, devices):
    lines = []
    minitune.train(job.config, f"train.devices={devices}", data=iter(ROWS), on_step=lines.append)
    logged = map(json.loads, (job.output / "metrics.jsonl").read_text().splitlines())
    assert len(lines) == 3 and lines == [line for line in logged if "loss" in line]


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_exception_in_on_step_saves_the_run_first(job, devices):
    settings = f"train.devices={devices}", "train.steps=12"
    expected = job.train(*settings)
    with pytest.raises(ZeroDivisionError):
        minitune.train(job.config, *settings, restart=True, on_step=lambda line: 1 / (line["step"] - 2))
    (saved,) = job.output.glob("checkpoints/*")
    assert int(saved.name[5:]) == len(job.metrics("loss")) and (devices > 1 or len(job.metrics("loss")) == 2)
    minitune.train(job.config, *settings)
    assert_all_close(job.saved(), expected, 0)


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("layout", [[], ["train.micro_tokens=60", *SHARDED]], ids=["one pass", "many, on two ranks"])
def test_a_weight_is_so_many_copies_of_the_row(job, tiny, layout):
    weights, settings = [i % 3 for i in range(10)], (*SGD, "train.batch_size=20")
    write_jsonl(job.data, [row for row, weight in zip(ROWS, weights, strict=True) for _ in range(weight)])
    expected, before = job.train(*settings), reference.mean_loss(reference.load(tiny), job.examples()).item()
    write_jsonl(job.data, [row | {"w": weight} for row, weight in zip(ROWS, weights, strict=True)])
    assert_all_close(job.train(*settings, "data.weight=w", *layout), expected, 2e-5)
    assert [job.metrics("loss")[0], job.metrics("eval_loss")[0]] == pytest.approx([before] * 2, rel=1e-5)


def test_a_step_whose_weights_are_all_zero_has_no_loss(job):
    write_jsonl(job.data, [row | {"w": int(i >= 4)} for i, row in enumerate(ROWS)])
    job.train("data.weight=w", "train.shuffle=false")
    assert job.metrics("loss")[0] == job.metrics("grad_norm")[0] == 0 < job.metrics("loss")[1]


def losses_of(model, batch):
    return model.token_losses(model.hidden_states(model.embed(batch.tokens), batch), batch.targets)


def with_start(model, batch):
    """The reference comes between a forward and its backward, which must not warning."""
    tuned = losses_of(model, batch).sum()
    with model.as_started():
        start = losses_of(model, batch).sum()
    assert not start.requires_grad
    return tuned, {"start": start}


@pytest.fixture
def first_stage(job):
    job.train("lora.also_train=norm")
    return shutil.copytree(job.output / "adapter", job.folder / "first")


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    ("start", "layout"),
    [
        *((start, []) for start in ("base", "adapter", "full")),
        ("adapter", SHARDED),
        *(pytest.param(start, SHARDED, marks=pytest.mark.slow) for start in ("base", "full")),
        pytest.param("full", [*SHARDED, "train.offload=all", "model.dtype=fp32"], marks=pytest.mark.slow),
    ],
)
def test_as_started_is_the_model_before_the_first_step_even_after_a_resume(job, tiny, first_stage, start, layout):
    settings = {
        "base": ["lora.dropout=0.3"],
        "adapter": [f"model.adapter={first_stage}", "lora.dropout=0.3", "train.recompute=all"],
        "full": ["train.method=full"],
    }[start]
    settings += [*SGD, "train.batch_size=10", *layout]
    theirs = reference.load(tiny)
    theirs = reference.with_adapter(theirs, first_stage) if start == "adapter" else theirs
    expected, loss = job.train(*settings), reference.mean_loss(theirs, job.examples()).item()

    minitune.train(job.config, *settings, STOP, restart=True, objective=minitune.Objective(with_start))
    minitune.train(job.config, *settings, objective=minitune.Objective(with_start))
    assert job.metrics("start") + job.metrics("eval_start") == pytest.approx([loss] * 5, rel=1e-5)
    assert_all_close(job.saved(), expected, 0)


def test_eval_labels_the_raw_model_and_the_start(job, tiny, first_stage, capsys):
    job.train(f"model.adapter={first_stage}")
    raw = reference.mean_loss(reference.load(tiny), job.examples()).item()
    expected = [raw, *job.metrics("eval_loss")]
    capsys.readouterr()
    assert main(["eval", str(job.output), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[stage]["loss"] for stage in ("base", "start", "tuned")] == pytest.approx(expected, rel=1e-5)
    assert minitune.load(job.output).evaluate(start=True).loss == pytest.approx(expected[1], rel=1e-5)
    assert main(["eval", str(job.output)]) == 0
    assert f"start is the model as this run began, with the adapter {first_stage}" in capsys.readouterr().out

    shutil.copy(job.output / "adapter" / "adapter_model.safetensors", first_stage)
    assert main(["eval", str(job.output), "--json"]) == 0
    out, err = capsys.readouterr()
    assert "start" not in json.loads(out) and "is no longer the adapter" in err
    assert "is not the adapter that the run" in job.refusal(capsys, f"model.adapter={first_stage}", "train.steps=4")


@pytest.mark.unhurried
def test_the_planner_counts_the_forks_own_memory(job):
    def wasteful(model, batch):
        losses = losses_of(model, batch)
        long_answers = losses[torch.bincount(batch.owners)[batch.owners] > 0]
        spare = losses.new_zeros(2**28) + long_answers.sum().item()  # 1 GiB, and as much again
        return losses.sum(), {"spare": spare[0]}

    with pytest.raises(minitune.UserError, match=r"does not fit: a step needs 2\.0\d GiB"):
        minitune.train(job.config, "train.memory=1GiB", objective=minitune.Objective(wasteful))


@pytest.mark.unhurried
def test_the_trace_leaves_an_objectives_state_alone_and_keeps_a_start_only_if_asked(job, monkeypatch):
    seen, copies = [], []
    monkeypatch.setattr(minitune.Trainer, "keep_start", lambda trainer: copies.append(trainer))

    def remembering(model, batch):
        total, metrics = next_token_loss(model, batch)
        seen.append(total.item())
        return total, metrics

    minitune.train(job.config, "data.eval=null", "train.method=full", objective=minitune.Objective(remembering))
    sums = [loss * n for loss, n in zip(job.metrics("loss"), job.metrics("supervised_tokens"), strict=True)]
    assert seen == pytest.approx(sums, rel=1e-5) and not copies
    monkeypatch.undo()
    minitune.train(job.config, "train.method=full", restart=True, objective=minitune.Objective(with_start))
    assert job.metrics("eval_start") == pytest.approx([job.metrics("eval_loss")[0]] * 2, rel=1e-5)


@pytest.mark.unhurried
def test_an_objective_that_cannot_be_traced_is_reported_and_trains(job, capsys):
    def through_numpy(model, batch):
        losses = losses_of(model, batch)
        return losses.sum(), {"again": losses.detach().numpy().sum()}

    minitune.train(job.config, objective=minitune.Objective(through_numpy))
    assert "cannot trace this objective" in capsys.readouterr().err
    assert job.metrics("again") == pytest.approx(job.metrics("loss"), rel=1e-5)


def returning(make):
    return {"objective": minitune.Objective(lambda model, batch: make(losses_of(model, batch), batch))}


MISTAKES = {
    "a bare function": (lambda: {"objective": with_start}, "objective=minitune.Objective(with_start)"),
    "one argument": (lambda: {"objective": minitune.Objective(lambda batch: 0)}, "function of (model, batch)"),
    "a number to divide by": (lambda: {"objective": minitune.Objective(denominator=8)}, "such as len"),
    "zero to divide by": (lambda: {"objective": minitune.Objective(denominator=lambda _: 0)}, "other than 0"),
    "one column": (lambda: {"objective": minitune.Objective(columns="w")}, "a list of names"),
    "no such column": (lambda: {"objective": minitune.Objective(columns=["answers"])}, "train.jsonl:1"),
    "no dict": (lambda: returning(lambda x, _: x.sum()), "`return losses.sum(), {}`"),
    "no sum": (lambda: returning(lambda x, _: (x, {})), "Return a sum over the micro-batch"),
    "no gradient": (lambda: returning(lambda x, _: (x.sum().detach(), {})), "has no gradient"),
    "a metric with no sum": (lambda: returning(lambda x, _: (x.sum(), {"x": x})), "Make it one number"),
    "a second loss": (lambda: returning(lambda x, _: (x.sum(), {"loss": x[0]})), "a name of its own"),
    "an unasked column": (lambda: returning(lambda x, batch: batch.columns["w"]), "pass columns=['w']"),
    "an optimizer's class": (lambda: {"optimizer": torch.optim.Adam}, "optimizer=lambda parameters, config:"),
    "an optimizer's name": (lambda: {"optimizer": "adam"}, "optimizer=lambda parameters, config:"),
    "no optimizer": (lambda: {"optimizer": lambda parameters, config: None}, "optimizer returned None"),
    "a list for on_step": (lambda: {"on_step": []}, "Pass a function"),
    "a file for rows": (lambda: {"data": "train.jsonl"}, "data"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_a_message(job, mistake):
    arguments, words = MISTAKES[mistake]
    with pytest.raises(minitune.UserError, match=re.escape(words)):
        minitune.train(job.config, **arguments())


@pytest.mark.unhurried
def test_a_mistake_in_the_loss_is_found_before_the_download(job, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(minitune.UserError, match=r"returned a tensor of shape \[\]"):
        minitune.train(job.config, f"model.name={model}", **MISTAKES["no dict"][0]())


def test_a_weight_that_a_forks_objective_would_ignore_is_refused(job):
    with pytest.raises(minitune.UserError, match="does not read w"):
        minitune.train(job.config, "data.weight=w", objective=minitune.Objective(with_start))
