"""Scorers, the best weights and patience in whole runs, and the commands that report on them."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import minitune
from minitune.config.reader import read_config
from minitune.run import plot
from minitune.run.saver import Saver
from tests.support import assert_all_close
from tests.support.jobs import ROWS, Job, write_jsonl

STEADY = "train.schedule=constant", "train.warmup_steps=0"  # so that a shorter run is the start of a longer one
SHORT = "eval.max_tokens=3"
SCRIPT = """
from pathlib import Path
Path(__file__).with_name("ran").touch()

def scripted(completions, trainer_state):
    if Path(__file__).with_name(f"fail-{{trainer_state.global_step}}").exists():
        raise KeyError("planted")
    return [{scores}[trainer_state.global_step]] * len(completions)
"""


def scripted(job, scores):
    """Settings for a run whose scorer gives these, one for each step from 0."""
    (job.folder / "mine.py").write_text(SCRIPT.format(scores=scores))
    steps = f"train.steps={len(scores) - 1}"
    return f"eval.metrics={job.folder / 'mine.py'}:scripted", "train.eval_every=1", steps, SHORT, *STEADY


def summary_of(job):
    return json.loads((job.output / "summary.json").read_text())


def checkpoints_of(job):
    kept = [f"best-{int(path.name[5:])}" for path in job.output.glob("best/*")]
    return sorted(kept + [f"step-{int(path.name[5:])}" for path in job.output.glob("checkpoints/*")])


@pytest.fixture(scope="module")
def tickets(tiny, tmp_path_factory):
    """A run on a CSV, which learns all its answers. Two of the held-out rows expect another."""
    job = Job(tiny, tmp_path_factory.mktemp("tickets"))
    for name, wrong in (("train", ()), ("test", (1, 4))):
        lines = [f'Ticket {i},"{{""n"": {i + 10 * (i in wrong)}, ""ok"": true}}",{i}' for i in range(6)]
        (job.folder / f"{name}.csv").write_text("\n".join(["question,answer,Ticket id", *lines]))
    data = f"data.train={job.folder / 'train.csv'}", f"data.eval={job.folder / 'test.csv'}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINITUNE_CACHE", str(job.folder / "cache"))
        judged = "eval.metrics=json_match,valid_json", "eval.max_tokens=30", "eval.best=json_match", "train.samples=1"
        job.train(*data, *judged, "train.method=full", "train.batch_size=6", "train.steps=150")
    return job


def test_one_command_says_whether_the_task_is_solved_and_keeps_what_it_saw(tickets):
    assert tickets.metrics("eval_json_match")[::10] == pytest.approx([0, 4 / 6])
    assert len(tickets.metrics("eval_loss")) == 11 and tickets.metrics("eval_json_match.ok")[-1] == 1
    summary = summary_of(tickets)
    assert summary["finished"] and summary["result"] == summary["best"] and summary["before"]["eval_valid_json"] == 0
    assert summary["result"]["scores"]["json_match"]["count"] == 6
    assert summary["auto"]["model.quantize"] == "none" and "train.lr" not in summary["auto"]
    assert "auto" not in summary["auto"].values() and summary["auto"]["train.micro_tokens"] > 0

    assert (tickets.output / "data-report.txt").read_text().startswith("train: 6 examples")
    assert json.loads((tickets.output / "samples.jsonl").read_text())["after"] == '{"n": 0, "ok": true}'
    answers = (tickets.output / "answers" / "step-000000150.jsonl").read_text().splitlines()
    assert json.loads(answers[1])["got"] == '{"n": 1, "ok": true}'


def test_eval_gives_rates_intervals_and_the_wrong_answers(tickets, command):
    found = json.loads(command("eval", tickets.output, "--json").out)
    assert (found["base"]["json_match"], found["tuned"]["json_match"]) == pytest.approx((0, 4 / 6))
    assert found["intervals"]["tuned"]["json_match"] == pytest.approx([0.3, 0.9032], abs=1e-4)
    assert [(one["prompt"], one["expected"], one["got"]) for one in found["wrong"]] == [
        (f"Ticket {i}", f'{{"n": {i + 10}, "ok": true}}', f'{{"n": {i}, "ok": true}}') for i in (1, 4)
    ]
    text = command("eval", tickets.output, "--worst", 1).out
    for words in ("token accuracy", "4 of 6, 67% (30% to 90%)", "2 wrong answers", "test.csv:3", 'got      {"n": 1,'):
        assert words in text
    assert (
        "exact_match" in json.loads(command("eval", tickets.output, "--json", "eval.metrics=exact_match").out)["base"]
    )


def test_a_scorer_gets_what_trl_gives_a_reward(tickets):
    calls = []

    def noted(**arguments):
        calls.append(arguments)
        return [int(number) for number in arguments["Ticket id"]]

    model = minitune.load(tickets.output)
    assert model.evaluate(metrics=[noted]).metrics == {"noted": 2.5}
    (given,) = calls
    assert given["prompts"][1] == [{"role": "user", "content": "Ticket 1"}] and given["question"][1] == "Ticket 1"
    assert given["completions"][1] == [{"role": "assistant", "content": '{"n": 1, "ok": true}'}]
    assert model.tokenizer.decode(given["completion_ids"][1]) == '{"n": 1, "ok": true}<|end|>'
    assert given["expected"] == given["answer"]


def test_trls_own_reward_works_unchanged(job):
    rewards = pytest.importorskip("trl.rewards")
    config = json.loads(job.config.read_text()) | {"eval": {"metrics": [rewards.think_format_reward], "max_tokens": 2}}
    minitune.train(config)
    assert job.metrics("eval_think_format_reward") == [0, 0]


@pytest.mark.parametrize("where", ["argument", "dict"])
def test_a_function_in_python_is_called_once_for_each_evaluation_and_changes_no_update(job, where):
    expected = job.train("lora.dropout=0.3")
    steps = []

    def length(completion_ids, trainer_state):
        steps.append(trainer_state.global_step)
        return [len(ids) for ids in completion_ids]

    config, options = json.loads(job.config.read_text()), {"metrics": ["exact_match", length]}
    config, options = (config, options) if where == "argument" else (config | {"eval": options}, {})
    minitune.train(config, "lora.dropout=0.3", "train.eval_every=2", SHORT, restart=True, **options)
    assert steps == [0, 2, 3] and job.metrics("eval_exact_match") == [0] * 3 and 1 <= job.metrics("eval_length")[0] <= 3
    assert_all_close(job.saved(), expected, 0)


def test_opening_a_run_runs_none_of_its_code(job, command):
    metrics, *others = scripted(job, [0, 1])
    job.train(f"{metrics},exact_match", *others)
    (job.folder / "ran").unlink()
    printed = command("eval", job.output, "--json")
    command("generate", job.output, "--prompt", "Hi", "--max-tokens", 1)
    command("compare", job.output, "--plot", job.folder / "curves.png")
    command("export", job.output, "--to", job.folder / "merged")
    assert not (job.folder / "ran").exists() and "mine.py:scripted" in printed.err
    assert json.loads(printed.out)["tuned"].keys() & {"scripted", "exact_match"} == {"exact_match"}
    assert json.loads(command("eval", job.output, "--json", metrics).out)["tuned"]["scripted"] == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["eval.best=exact_match"], "eval.best is exact_match, which the evaluation does not give"),
        (["eval.metrics=exact_match", "eval.best=exactmatch"], "Did you mean exact_match"),
        (["eval.metrics=exact_match", "data.eval=null"], "eval.metrics needs held-out data"),
        (["eval.patience=2", "data.eval=null"], "eval.patience needs held-out data"),
        (["eval.metrics=mine.py:f"], "f takes `anwser`, which is no column of the data. Did you mean answer"),
        (["train.keep=0"], "train.keep cannot be"),
    ],
)
def test_a_mistake_is_refused_before_any_weight_is_read(job, capsys, monkeypatch, settings, words):
    monkeypatch.chdir(job.folder)
    (job.folder / "mine.py").write_text("def f(completions, anwser, **others): ...")
    assert words in job.refusal(capsys, *settings) and not job.output.exists()


def test_a_recipes_scorers_go_with_its_held_out_data():
    without = ["data.eval=null", "train.eval_every=null", "train.samples=0"]
    assert read_config(Path("quickstart")).eval.metrics and not read_config(Path("quickstart"), without).eval.metrics


@pytest.mark.parametrize(("method", "best"), [("lora", "scripted"), ("full", "scripted"), ("lora", "-scripted")])
def test_the_result_is_the_best_evaluations_weights(job, method, best, capsys):
    expected = job.train(f"train.method={method}", "train.steps=2", *STEADY)
    sign = -1 if best[0] == "-" else 1
    settings = scripted(job, [sign * score for score in (1, 2, 5, 4, 3)])
    assert_all_close(job.train(f"train.method={method}", *settings, f"eval.best={best}"), expected, 0)
    assert "The result has the weights of step 2." in capsys.readouterr().out
    assert checkpoints_of(job) == ["best-2", "step-4"] and summary_of(job)["result_step"] == 2


def test_step_0_may_win_and_that_is_reported(job, capsys):
    saved = job.train(*scripted(job, [3, 1, 2]), "eval.best=scripted")
    assert "this run did not improve its scripted" in capsys.readouterr().out
    assert not any(tensor.any() for name, tensor in saved.items() if "lora_B" in name)


def test_the_lower_eval_loss_breaks_a_tie(job):
    job.train(*overfitting(job), "eval.metrics=exact_match", "eval.best=exact_match", SHORT)
    losses = job.metrics("eval_loss")
    assert not any(job.metrics("eval_exact_match")) and 0 < summary_of(job)["result_step"] == losses.index(min(losses))


def test_the_limit_on_answers_suits_the_data(job):
    long = "one two three " * 40
    model = minitune.load(json.loads(job.config.read_text())["model"]["name"], "model.dtype=fp32")
    model.stops = [-1]
    (answer,) = model.evaluate([{"prompt": "Count.", "completion": long}], metrics=[answer_length]).answers
    assert 256 < len(model.tokenizer.encode(long)) < answer.scores["answer_length"]


def answer_length(completion_ids):
    return list(map(len, completion_ids))


@pytest.mark.parametrize("fate", ["damaged", "missing"])
def test_a_run_does_not_go_on_without_its_best(job, fate, capsys):
    expected = job.train("train.steps=1", *STEADY)
    settings = *scripted(job, [0, 5, 1, 2]), "eval.best=scripted"
    shutil.rmtree(job.output)
    for _ in range(2):
        assert job.exit_code(*settings, "train.max_time=0.001s") == 0
    best = job.output / "best" / "step-000000001"
    copy = shutil.copytree(best, job.folder / "copy")
    shutil.rmtree(best) if fate == "missing" else (best / "model.safetensors").write_bytes(b"")
    assert f"{best} had the best scripted so far, and is {fate}" in job.refusal(capsys, *settings)
    shutil.copytree(copy, best, dirs_exist_ok=True)
    assert job.exit_code(*settings) == 0
    assert_all_close(job.saved(), expected, 0)


@pytest.mark.parametrize("scores", [[0, 1, 2, 3], [0, 1, 3, 2]])
@pytest.mark.parametrize("save_every", ["1", "null"])
def test_a_kill_just_after_the_result_is_mended_by_the_same_command(job, scores, save_every, monkeypatch):
    def outcome():
        timeless = {key: value for key, value in summary_of(job).items() if key not in ("seconds", "peak_memory_bytes")}
        for key in ("before", "result", "last", "best") if save_every == "null" else ():
            del timeless[key]["scores"]
        return timeless, checkpoints_of(job)

    def killed(saver, chosen):
        finish(saver, chosen)
        raise SystemExit

    settings = *scripted(job, scores), "eval.best=scripted", f"train.save_every={save_every}"
    job.train(*settings)
    expected, finish = outcome(), Saver.finish
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Saver, "finish", killed)
        job.train(*settings)
    assert not summary_of(job)["finished"]
    assert job.exit_code(*settings) == 0 and outcome() == expected


def test_a_figure_of_the_whole_set_is_shown_as_the_number(job, command):
    (job.folder / "mine.py").write_text("def f(completions, log_metric):\n log_metric('f1', 1)\n return [0] * 10")
    settings = f"eval.metrics={job.folder / 'mine.py'}:f", SHORT
    assert "f.f1: 1 before, and 1 after." in command("train", "--config", job.config, *settings).out
    assert job.metrics("eval_f.f1") == [1, 1] and list(summary_of(job)["result"]["scores"]) == ["f"]
    found = json.loads(command("eval", job.output, *settings, "--json").out)
    assert found["tuned"]["f.f1"] == 1 and list(found["intervals"]["tuned"]) == ["f"]
    assert found["wrong"][0]["scores"] == {"f": 0} and "1 of 1," not in command("eval", job.output, *settings).out


SCORES = [1, 0, 4, 2, 3, 9, 8]


@pytest.mark.parametrize("stops_at", [None, 1, 2, 3])
def test_patience_stops_early_and_with_the_best_survives_a_resume(job, stops_at, capsys):
    expected = job.train("train.steps=2", *STEADY)
    settings = *scripted(job, SCORES), "eval.best=scripted", "eval.patience=2"
    shutil.rmtree(job.output)
    for _ in range(stops_at or 0):
        assert job.exit_code(*settings, "train.max_time=0.001s") == 0 and not summary_of(job)["finished"]
    assert job.exit_code(*settings) == 0
    assert "Stopped early, at step 4 of 6" in capsys.readouterr().out and job.metrics("eval_scripted") == SCORES[:5]
    assert_all_close(job.saved(), expected, 0)
    assert job.exit_code(*settings) == 0 and "already finished" in capsys.readouterr().out

    assert job.exit_code(*settings, "eval.patience=3") == 0  # which opens it again
    assert job.metrics("eval_scripted") == SCORES and summary_of(job)["result_step"] == 5


def test_a_best_from_after_the_last_checkpoint_does_not_push_out_the_one_before_it(job):
    """The run is killed after step 3, whose best is never seen again."""
    expected = job.train("train.steps=1", *STEADY)

    def kill(line):
        if line["step"] == 4:
            raise SystemExit

    settings = "eval.best=scripted", "train.save_every=2"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("minitune.run.metrics.MetricsLog.step", lambda _, number, __: kill({"step": number}))
        minitune.train(job.config, *scripted(job, [0, 2, 1, 3, 0]), *settings, restart=True)
    assert checkpoints_of(job) == ["best-1", "best-3", "step-2"]
    minitune.train(job.config, *scripted(job, [0, 2, 1, 0, 0]), *settings)
    assert_all_close(job.saved(), expected, 0)
    assert checkpoints_of(job) == ["best-1", "step-2", "step-4"]


@pytest.mark.parametrize("step", [2, 3])
def test_a_scorer_that_fails_costs_no_training(job, step, capsys):
    settings = *scripted(job, [0, 1, 2, 3]), "eval.best=scripted"
    expected = job.train(*settings)
    (job.folder / f"fail-{step}").touch()
    assert "scripted raised KeyError at " in job.refusal(capsys, "--restart", *settings, code=1)
    (job.folder / f"fail-{step}").unlink()
    assert job.exit_code(*settings) == 0 and f"Resuming after step {step}" in capsys.readouterr().err
    assert job.metrics("eval_scripted") == [0, 1, 2, 3]
    assert_all_close(job.saved(), expected, 0)


def overfitting(job):
    held_out = write_jsonl(job.folder / "other.jsonl", [{"question": "Why?", "answer": "number one. and no more."}])
    return f"data.eval={held_out}", "train.lr=0.05", "train.steps=9", "train.eval_every=1", "train.save_every=1"


def test_an_adapters_best_is_kept_unasked_and_any_checkpoint_can_be_named(job, command):
    printed = command("train", "--config", job.config, *overfitting(job), "train.keep=3")
    losses = job.metrics("eval_loss")
    step = losses.index(min(losses))
    best = job.output / "best" / f"step-{step:09}"
    assert 0 < step < 7 and checkpoints_of(job) == [f"best-{step}", "step-7", "step-8", "step-9"]
    assert f"at step {step}, against {losses[-1]:.4f} at the end. Its weights are in {best}." in printed.out

    for path, loss in (
        (job.output, losses[9]),
        (best.parent, losses[step]),
        (job.output / "checkpoints/step-000000007", losses[7]),
    ):
        assert json.loads(command("eval", path, "--json").out)["tuned"]["loss"] == pytest.approx(loss, rel=1e-5)
    command("export", best, "--to", job.folder / "merged")
    merged = minitune.load(job.folder / "merged", "model.dtype=fp32")
    assert merged.evaluate(job.folder / "other.jsonl").loss == pytest.approx(losses[step], rel=1e-4)
    assert minitune.load(best).generate("Why?", max_tokens=9) == merged.generate("Why?", max_tokens=9)
    assert "no such checkpoint. Name best/step-" in command("eval", best.with_name("step-000000001"), code=2).err
    assert "needs its run" in command("eval", shutil.copytree(best, job.folder / "a" / "b"), code=2).err

    later = job.folder / "later"
    minitune.train(job.config, overfitting(job)[0], f"model.adapter={best}", f"output={later}", "train.steps=1")
    assert json.loads((later / "summary.json").read_text())["before"]["eval_loss"] == pytest.approx(losses[step])

    # Asking for the best afterwards takes no training, and keeps the earlier result.
    last = job.saved()
    command("train", "--config", job.config, *overfitting(job), "eval.best=eval_loss")
    assert minitune.load(job.output).evaluate().loss == pytest.approx(losses[step], rel=1e-5)
    assert_all_close(load_file(job.output / "adapter-1" / "adapter_model.safetensors"), last, 0)


def test_best_names_the_last_step_if_that_was_the_best(job, command):
    job.train(f"data.eval={job.folder / 'train.jsonl'}", "train.steps=3", "train.eval_every=1", "train.save_every=1")
    losses = job.metrics("eval_loss")
    assert min(losses) == losses[3] and not (job.output / "best").exists()
    printed = command("eval", job.output / "best", "--json")
    assert json.loads(printed.out)["tuned"]["loss"] == pytest.approx(losses[3], rel=1e-5)


def test_the_best_by_one_figure_is_not_deleted_for_lacking_another(job):
    job.train(*overfitting(job))
    kept = checkpoints_of(job)
    assert job.exit_code(*overfitting(job), "eval.metrics=exact_match", "eval.best=exact_match", SHORT) == 0
    assert checkpoints_of(job) == kept and kept[0].startswith("best") and summary_of(job)["result_step"] == 9


def test_a_full_fine_tune_keeps_no_best_unasked_and_says_so_if_asked_too_late(job, command):
    settings = *overfitting(job), "train.method=full"
    job.train(*settings)
    assert checkpoints_of(job) == ["step-8", "step-9"] and summary_of(job)["best"]["step"] < 9
    assert "its weights are no longer kept" in command("train", "--config", job.config, *settings, "eval.best=loss").err


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize(
    ("layout", "method"),
    [
        (["train.devices=2", "train.shard=all"], "model.quantize=nf4"),
        pytest.param(["train.devices=2", "train.shard=none"], "train.method=lora", marks=pytest.mark.slow),
        pytest.param(["train.devices=4", "train.shard=all"], "train.method=full", marks=pytest.mark.slow),
    ],
    ids=["sharded", "replicated", "more ranks than questions"],
)
def test_ranks_share_the_answers_and_end_as_one_does(job, layout, method):
    def outcome():
        answers = (job.output / "answers" / "step-000000002.jsonl").read_text()
        return answers, (job.output / "samples.jsonl").read_text(), summary_of(job)["steps"]

    held_out = write_jsonl(job.folder / "few.jsonl", [*ROWS[:2], {"question": "Long " * 40, "answer": "a"}])
    settings = *scripted(job, [0, 2, 1, 1]), "eval.best=scripted", "eval.patience=1", f"data.eval={held_out}", method
    settings += "train.optimizer=sgd", "train.samples=1", "train.micro_tokens=64"
    weights, expected = job.train(*settings), outcome()
    assert_all_close(job.train(*settings, *layout), weights, 2e-5)
    assert outcome() == expected and expected[2] == 2


def test_compare_shows_the_settings_that_differ_beside_the_scores(job, tickets, command):
    job.train("train.lr=auto", "data.eval=0.3")
    other = job.output.rename(job.folder / "_$odd^{$")
    job.train("lora.rank=2", "data.eval=0.3", "eval.metrics=exact_match", SHORT, "train.max_time=null")
    picture = job.folder / "curves.png"
    printed = command("compare", other, job.output, "--plot", picture)
    rows = {line.split("   ")[0]: line.split()[-2:] for line in printed.out.splitlines()}
    assert rows["train.lr"] == ["0.0002", "0.01"] and rows["lora.rank"] == ["4", "2"] and "lora.alpha" not in rows
    assert rows["eval loss"][1] == f"{job.metrics('eval_loss')[-1]:.4f}" and "0 of 3, 0%" in printed.out
    assert picture.read_bytes().startswith(b"\x89PNG") and "do not compare" not in printed.err

    (other / "summary.json").write_text("{")
    printed = command("compare", other, tickets.output, "--plot", picture, "--json")
    assert "do not compare" in printed.err and "summary.json cannot be read" in printed.err
    assert [run["result"]["step"] for run in json.loads(printed.out)] == [3, summary_of(tickets)["result_step"]]
    assert "is not the folder of a run" in command("compare", other, job.folder, code=2).err


@pytest.mark.unhurried
@pytest.mark.parametrize(("losses", "scale"), [([3, 2, 1], "linear"), ([3, 0.1, 0.01], "log"), ([3, 0.1, 0], "linear")])
def test_a_loss_that_spans_decades_gets_a_log_axis(losses, scale, monkeypatch):
    figures = []
    monkeypatch.setattr(plot, "_save", lambda figure, _: figures.append(figure))
    lines = [{"step": i, "loss": x, "lr": 1, "grad_norm": 1, "tokens": 1, "seconds": 1} for i, x in enumerate(losses)]
    plot.draw(lines, None)
    plot.draw_together({"a": lines}, None)
    assert [figure.axes[0].get_yscale() for figure in figures] == [scale, scale]
