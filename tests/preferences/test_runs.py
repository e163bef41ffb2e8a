"""Preference runs: any layout, stopping, the plan, and what is shown."""

import json
import math

import pytest
import torch

import minitune
from minitune import Trainer
from minitune.cli import main
from minitune.weights.start import StartingWeights
from tests.preferences.conftest import OBJECTIVES, PAIRS
from tests.support import assert_all_close, newer, reference, slow_but
from tests.support.families import ONE_OF_EACH, VARIANTS
from tests.support.steps import before_each_step
from tests.support.tiny import write_model
from tests.training.test_ranks import METHODS, assert_agrees_with_one_rank

pytestmark = pytest.mark.usefixtures("quick_ranks")
SGD = "train.optimizer=sgd", "train.lr=0.02", "train.max_grad_norm=null"
LAYOUTS = {
    "each alone": ["train.micro_tokens=16"],
    "plain": ["train.kernels=plain"],
    "3 ranks": ["train.devices=3", "train.shard=none"],
    "sharded": ["train.devices=3", "train.shard=all", "train.micro_tokens=16"],
}
CASES = [(objective, method, layout) for objective in OBJECTIVES for method in METHODS for layout in LAYOUTS]
QUICK = [("dpo", "qlora", "each alone"), ("kto", "lora", "sharded")]


@pytest.mark.parametrize("case", slow_but(QUICK, CASES), ids="-".join)
def test_the_update_is_the_same_in_any_layout(job, case):
    """The last step has 2 examples, so a rank has none."""
    objective, method, layout = case
    assert_agrees_with_one_rank(job, [job.given(objective), METHODS[method], *SGD], LAYOUTS[layout], limit=1e-4)


FAMILIES = [*ONE_OF_EACH, "v3, balanced", *newer.ONE_OF_EACH]


@pytest.mark.slow
@pytest.mark.unhurried
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_references_update(job, family, tmp_path):
    is_older = family in VARIANTS
    base = (write_model if is_older else newer.write)(
        tmp_path / "base", (VARIANTS if is_older else newer.VARIANTS)[family]
    )
    settings = [f"model.name={base}", job.given("dpo"), METHODS["qlora"], *SGD, "train.kernels=plain"]
    assert_agrees_with_one_rank(job, settings, ["train.kernels=auto", "train.micro_tokens=200"], limit=1e-4)
    assert (sum(job.metrics("computed_tokens")) < 0.8 * sum(job.metrics("tokens"))) == (family != "v3, balanced")


class Killed(BaseException):
    """Nothing is saved on the way out."""


def kill_before(monkeypatch, number):
    def kill(step):
        if step == number:
            raise Killed

    before_each_step(monkeypatch, kill)


RESUMED = [(objective, method) for objective in OBJECTIVES for method in ("qlora", "full")]


@pytest.mark.parametrize("case", slow_but([("dpo", "qlora"), ("kto", "full")], RESUMED), ids="-".join)
def test_a_killed_run_resumes_bit_for_bit(job, case, monkeypatch):
    settings = [job.given(case[0]), METHODS[case[1]], "train.steps=6", "train.save_every=2", "train.eval_every=2"]
    settings += ["model.dtype=bf16", "train.lr=1e-3", *["lora.dropout=0.1"] * (case[1] == "qlora")]
    expected = job.train(*settings)
    history = [job.metrics(key) for key in ("loss", "reward_margin", "eval_loss")]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_before(patch, 6)
        job.exit_code("--restart", *settings)
    assert job.exit_code(*settings) == 0
    assert all(torch.equal(tensor, expected[name]) for name, tensor in job.saved().items())
    assert [job.metrics(key) for key in ("loss", "reward_margin", "eval_loss")] == history


@pytest.mark.slow
@pytest.mark.unhurried
@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_full_fine_tuning_keeps_the_references_scores_and_no_second_model(job, objective, monkeypatch, capsys):
    monkeypatch.delattr(StartingWeights, "keep")
    settings = [job.given(objective), "train.method=full", "train.schedule=constant", "train.warmup_steps=0"]
    settings.append("train.micro_tokens=512")
    expected = job.train(*settings, "train.steps=5")
    assert job.metrics("loss")[0] == pytest.approx({"dpo": math.log(2), "kto": 0.5}[objective], abs=1e-5)

    # An extension scores what is new. A damaged file is made again.
    job.train(*settings, "train.steps=2")
    assert job.exit_code(*settings, "train.steps=3") == 0
    (job.output / "reference.npz").write_bytes(b"PK\x03\x04")
    assert job.exit_code(*settings, "train.steps=5") == 0
    assert "reference.npz cannot be read" in capsys.readouterr().err
    assert_all_close(job.saved(), expected, 0)

    # And what is there is not scored again.
    assert job.exit_code("--restart", *settings, "train.steps=5", "train.max_time=0.001s") == 0
    scored = []
    score = Trainer.score
    monkeypatch.setattr(Trainer, "score", lambda self, rows, how: scored.extend(rows) or score(self, rows, how))
    monkeypatch.setattr("minitune.run.loop.fit", lambda *_: None)
    assert job.exit_code(*settings, "train.steps=5") == 0 and not scored


def test_settings_that_are_auto_suit_the_objective_and_those_that_do_not_apply_are_named(job, capsys):
    job.train(job.given("simpo"), "train.lr=auto", "preference.loss=ipo", "train.steps=1")
    auto = json.loads((job.output / "summary.json").read_text())["auto"]
    assert (auto["train.lr"], auto["preference.beta"]) == (1e-5, 2.0)
    assert "preference.loss does not apply" in capsys.readouterr().err
    assert "preference.beta" in job.refusal(capsys, "train.objective=simpo", "preference.beta=1")
    assert "another row's answer" in job.refusal(capsys, job.given("kto"), "train.batch_size=1")


@pytest.mark.slow
@pytest.mark.unhurried
def test_a_run_shows_its_margins_and_can_choose_by_them(job, capsys):
    job.train(job.given("dpo"), "train.steps=6", "train.lr=2e-3", "eval.best=reward_margin", "eval.metrics=exact_match")
    out, err = capsys.readouterr()
    assert job.metrics("eval_reward_accuracy")[0] == 0 and job.metrics("eval_reward_accuracy")[-1] == 1
    assert "Held-out reward accuracy is 100.0%" in out and "Warning" not in out and "cannot be drawn" not in err
    assert (job.output / "loss.png").exists()
    answers = (job.output / "answers" / "step-000000000.jsonl").read_text().splitlines()
    assert [json.loads(line)["expected"] for line in answers] == [row["chosen"] for row in PAIRS]


@pytest.mark.parametrize("held_out", [[], ["data.eval=null"]], ids=["held-out", "in training"])
def test_the_summary_warns_of_a_collapse(job, held_out, capsys):
    nearly_equal = [row | {"rejected": row["chosen"] + "No."} for row in PAIRS]
    job.train(job.given("dpo", nearly_equal), "train.steps=10", "train.lr=0.3", *held_out)
    assert "the chosen answers' likelihood collapsed" in capsys.readouterr().out


@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto"])
def test_eval_gives_the_figures_of_the_last_evaluation(job, objective, capsys):
    job.train(job.given(objective), "train.lr=2e-3", "train.samples=2")
    capsys.readouterr()
    assert main(["eval", str(job.output), "--json"]) == 0
    tuned = json.loads(capsys.readouterr().out)["tuned"]
    assert tuned["reward_margin"] == pytest.approx(job.metrics("eval_reward_margin")[-1], abs=1e-4)
    if objective != "kto":
        assert tuned["reward_accuracy"] == pytest.approx(job.metrics("eval_reward_accuracy")[-1])
    model = minitune.load(job.output)
    assert model.evaluate().preference["reward_margin"] == tuned["reward_margin"]
    assert main(["eval", str(job.output)]) == 0 and "reward accuracy" in capsys.readouterr().out
    assert isinstance(minitune.load(model.export(job.folder / "merged")).generate("Hi", max_tokens=2), str)


def test_an_export_remembers_a_mapping_of_pairs(job):
    rows = [{"q": row["prompt"], "a": row["chosen"], "b": row["rejected"]} for row in PAIRS]
    job.train(job.given("orpo", rows), "data.prompt=Say: {q}", "data.chosen={a}", "data.rejected={b}")
    model = minitune.load(job.output)
    merged = minitune.load(model.export(job.folder / "merged"), "model.dtype=fp32")
    assert "Say: Hi" in merged.full_prompt("Hi") == model.full_prompt("Hi")
    assert merged.evaluate(job.data).loss == pytest.approx(model.evaluate().loss, rel=1e-4)
    assert main(["generate", str(job.output), "--file", str(job.data), "--max-tokens", "1"]) == 0


@pytest.mark.unhurried
def test_the_plan_traces_the_references_passes(job, capsys):
    def plan(objective, *settings):
        capsys.readouterr()
        assert main(["plan", "--config", str(job.config), "--json", job.given(objective), *settings]) == 0
        return json.loads(capsys.readouterr().out)

    with_reference, without = plan("dpo"), plan("simpo")
    assert with_reference["pass_flops"] > 1.2 * without["pass_flops"]
    assert with_reference["launches_per_block"] > without["launches_per_block"] > 10
    assert "starting weights" in with_reference["at_peak"].keys() - without["at_peak"].keys()
    assert "starting weights" not in plan("kto", "train.method=full", "--gpu", "a100")["at_peak"]


@pytest.mark.unhurried
@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_plan_with_no_data_is_for_the_longest_answers(tiny, objective, capsys):
    settings = [f"model.name={tiny}", f"train.objective={objective}", "data.max_length=300", "train.micro_tokens=16"]
    assert main(["plan", "--json", "--gpu", "4090", *settings]) == 0
    assert json.loads(capsys.readouterr().out)["pass_tokens"] == {"dpo": 608, "kto": 304}[objective]


def best_of_two(policy, examples):
    """A fork's: it learns whichever answer the model finds likelier."""
    scores = policy.log_probabilities(examples)
    policy.log("first_wins", sum(first > second for first, second in scores) / len(scores))
    return [one.with_columns(wins=[float(a > b), float(a <= b)]) for one, (a, b) in zip(examples, scores, strict=True)]


def winners_loss(model, batch):
    losses = model.token_losses(model.hidden_states(model.embed(batch.tokens), batch), batch.targets)
    return (batch.branches.columns["wins"] * batch.branches.sum(losses)).sum(), {}


@pytest.mark.unhurried
def test_a_fork_gets_branches_and_a_prepare_stage(job, tiny, capsys):
    objective = minitune.Objective(winners_loss, len, prepare=best_of_two)
    settings = job.given("dpo"), "train.batch_size=10", "train.steps=1", "train.micro_tokens=100", "train.devices=2"
    minitune.train(job.config, *settings, objective=objective)
    assert "cannot trace" not in capsys.readouterr().err

    model = reference.load(tiny)
    pairs = minitune.load(job.output).held_out(None)
    sums = [[reference.mean_loss(model, [one]).item() * one.n_supervised for one in pair.branches] for pair in pairs]
    assert job.metrics("loss") == pytest.approx([sum(map(min, sums)) / 10], rel=1e-5)
    assert job.metrics("first_wins") == [sum(a < b for a, b in sums) / 10]


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda policy, examples: None, "prepare returned None"),
        (lambda policy, examples: [one.with_columns(wins=[1.0]) for one in examples], "has 2 branches"),
    ],
)
def test_a_mistake_in_prepare_is_named(job, prepare, message):
    with pytest.raises(minitune.UserError, match=message):
        minitune.train(job.config, job.given("dpo"), objective=minitune.Objective(winners_loss, len, prepare=prepare))
