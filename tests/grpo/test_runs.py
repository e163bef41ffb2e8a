"""GRPO as its user sees it."""

import json
import runpy
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch

import minitune
from minitune.cli import main
from minitune.config.reader import read_config
from minitune.distributed.launch import on_every_rank
from minitune.distributed.ranks import is_sharded
from tests.data.templates import answer, user
from tests.grpo.conftest import PROMPTS
from tests.preferences.test_runs import Killed, kill_before
from tests.support import ROOT, assert_all_close, newer, real, slow_but
from tests.support.jobs import write_jsonl
from tests.support.real_configs import config_of
from tests.support.tiny import LLAMA_8B, write_config, write_tokenizer
from tests.training.test_ranks import METHODS, SGD, assert_agrees_with_one_rank

pytestmark = pytest.mark.usefixtures("quick_ranks")
LAYOUTS = {
    "small": ["train.micro_tokens=16", "train.memory=2MiB"],
    "3 ranks": ["train.devices=3", "train.shard=none"],
    "sharded": ["train.devices=3", "train.shard=all"],
}
CASES = [(method, layout) for method in METHODS for layout in LAYOUTS]


@pytest.mark.parametrize("case", slow_but([("qlora", "sharded"), ("lora", "small")], CASES), ids="-".join)
def test_the_samples_and_the_update_are_the_same_in_any_layout(job, case):
    """The second step has 2 prompts, so a rank has none."""
    settings = [METHODS[case[0]], *SGD, "grpo.beta=0.1", "train.steps=2"]
    job.train(*settings)
    expected = job.rollouts()
    assert_agrees_with_one_rank(job, settings, LAYOUTS[case[1]], limit=1e-4)
    assert job.rollouts() == expected


@pytest.mark.slow
def test_sharded_ranks_pass_a_step_with_no_signal(job):
    job.train(f"grpo.rewards={job.rewards}:constant", *LAYOUTS["sharded"])
    assert job.metrics("grad_norm") == [0, 0, 0]


def test_samples_follow_from_the_seed_the_step_and_the_prompt_alone(job):
    def texts(rows, *settings):
        write_jsonl(job.data, rows)
        job.train("train.shuffle=false", f"grpo.rewards={job.rewards}:constant", "train.steps=2", *settings)
        return [[sample["text"] for sample in line["samples"]] for line in job.rollouts()]

    first, second = texts(PROMPTS[:1])
    assert len(set(first + second)) == 8
    assert texts(PROMPTS[:4]) == [first, second] and texts(PROMPTS[:1], "grpo.samples=2")[0] == first[:2]
    assert texts(PROMPTS[:1], "train.seed=1")[0] != first


@pytest.mark.parametrize("method", slow_but(["qlora"], ["qlora", "full"]))
def test_a_killed_run_resumes_bit_for_bit(job, method, monkeypatch):
    settings = [METHODS[method], "train.steps=5", "train.save_every=3", "grpo.beta=0.1", "model.dtype=bf16"]
    settings += ["train.lr=1e-3", f"data.eval={job.data}", *["lora.dropout=0.1"] * (method == "qlora")]
    expected = job.train(*settings)
    history = [job.rollouts(), *(job.metrics(key) for key in ("reward", "kl", "eval_reward"))]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_before(patch, 5)
        job.exit_code("--restart", *settings)
    assert job.exit_code(*settings) == 0
    assert all(torch.equal(tensor, expected[name]) for name, tensor in job.saved().items())
    assert [job.rollouts(), *(job.metrics(key) for key in ("reward", "kl", "eval_reward"))] == history


def test_an_edited_column_is_refused_on_resuming(job, capsys):
    assert job.exit_code("train.max_time=0.001s") == 0
    write_jsonl(job.data, [PROMPTS[0] | {"answer": 9}, *PROMPTS[1:]])
    assert "their other columns" in job.refusal(capsys)


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "expected"),
    [
        ({"prompt": "Why?", "solution": "So."}, [], "Why?", "So."),
        ({"prompt": "Why?", "expected": [7]}, [], "Why?", [7]),
        ({"prompt": "Why?", "completion": "So."}, [], "Why?", "So."),
        ({"prompt": [user("Hi"), answer("Yes?"), user("Why?")]}, [], [user("Hi"), answer("Yes?"), user("Why?")], None),
        ({"messages": [user("Why?"), answer("So.")]}, [], [user("Why?")], "So."),
        ({"q": "Why", "a": 7}, ["data.prompt={q}?", "data.response={a}"], [user("Why?")], "7"),
        ({"q": "Why"}, ["data.prompt={q}?"], [user("Why?")], None),
        ({"q": "Why"}, ["data.prompt={q}?", "data.chat_template=none"], "Why?", None),
    ],
)
def test_a_reward_is_called_as_trl_calls_it(job, row, settings, prompt, expected, capsys):
    calls = []

    async def reward(prompts, completions, **others):
        calls.append(others | {"prompts": prompts, "completions": completions})
        return list(range(len(completions)))

    write_jsonl(job.data, [row | {"extra": [1, 2]}])
    minitune.train(job.config, "train.steps=1", *settings, rewards=[reward])
    (call,) = calls
    assert (call["prompts"], call["expected"], call["extra"]) == ([prompt] * 4, [expected] * 4, [[1, 2]] * 4)
    assert (call["trainer_state"].global_step, call["trainer_state"].max_steps) == (0, 1) and job.metrics("reward") == [
        1.5
    ]
    for completion in call["completions"]:
        assert isinstance(completion, str) if isinstance(prompt, str) else completion[0]["role"] == "assistant"

    capsys.readouterr()
    assert main(["preview", "--config", str(job.config), "--json", *settings]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["expected"] in (expected, str(expected)) and shown["text"].endswith(
        ("Why?", "Why?<|end|>\n<|turn|>assistant\n")
    )
    assert main(["preview", "--config", str(job.config), *settings]) == 0 and "Why?" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1 / (n - 4) for n in level]", "raised ZeroDivisionError"),
        ("[float('nan') if n == 4 else n for n in level]", "returned nan"),
        ("[n for n in level if n != 4]", "returned 4 values for 8 answers"),
    ],
)
def test_a_faulty_reward_stops_the_run_after_a_checkpoint_and_names_its_row(job, body, message, capsys):
    job.rewards.write_text(f"def evenness(level, **_):\n    return {body}")
    said = job.refusal(capsys, "train.shuffle=false", code=1)
    assert f"train.jsonl:5: the scorer evenness {message}" in said
    job.rewards.write_text("def evenness(level, **_):\n    return level")
    assert job.exit_code("train.shuffle=false") == 0 and "Resuming after step 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        (["grpo.rewards=[]"], PROMPTS, "grpo.rewards is empty"),
        (["grpo.samples=1"], PROMPTS, "from 2 up"),
        (["grpo.temperature=0"], PROMPTS, "above 0"),
        (["grpo.reward_weights=[1,2]"], PROMPTS, "one for each"),
        (["grpo.reward_weights=[a]"], PROMPTS, "a list of numbers"),
        (["grpo.rewards=number"], [{"prompt": "Why?"}], "no row has one"),
        ([], [{"question": "Why?"}], "cannot find a prompt"),
        (["data.max_length=8"], PROMPTS, "more than data.max_length (8)"),
    ],
)
def test_what_cannot_work_is_refused(job, settings, rows, message, capsys):
    write_jsonl(job.data, rows)
    assert message in job.refusal(capsys, *settings)


@pytest.mark.parametrize(
    ("reward", "settings", "why"),
    [
        (0.0, ["grpo.max_tokens=1", "grpo.temperature=0.01"], "cut off at grpo.max_tokens"),
        (1.0, ["grpo.max_tokens=40"], "too hard or too easy"),
    ],
)
def test_a_run_with_no_signal_says_so_early_and_why(job, reward, settings, why, capsys):
    said = []
    minitune.train(
        job.config,
        *settings,
        rewards=[lambda completions: [reward] * len(completions)],
        on_step=lambda line: said.append(capsys.readouterr().err),
    )
    assert "no group has had any signal" in said[1] and why in said[1] and why in capsys.readouterr().out


@pytest.mark.unhurried
def test_it_learns_from_a_reward_and_shows_it(job, capsys):
    settings = ["train.steps=12", "train.lr=0.03", "grpo.samples=8", "grpo.max_tokens=4", f"data.eval={job.data}"]
    job.train(*settings, "eval.metrics=number", "train.samples=1", "eval.best=reward", "train.eval_every=6")
    out, err = capsys.readouterr()
    assert job.metrics("reward")[-1] > job.metrics("reward")[0] + 0.2
    assert job.metrics("reward.evenness") == job.metrics("reward") and job.metrics("eval_number")
    assert job.metrics("eval_loss") == [-value for value in job.metrics("eval_reward")]
    for key in ("reward_std", "answer_length", "cut_off_share", "no_signal_share", "entropy", "sampling_seconds"):
        assert len(job.metrics(key)) == 12
    assert "The samples' reward went from" in out and "Warning" not in out + err and "cannot" not in err
    assert (job.output / "loss.png").exists() and [line["step"] for line in job.rollouts()] == list(range(1, 13))

    # Opening the run runs none of its code.
    assert main(["eval", str(job.output), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["tuned"].keys() >= {"number", "loss"} and "evenness" in err and "evenness" not in out
    assert main(["eval", str(job.output), f"eval.metrics={job.rewards}:evenness"]) == 0
    scores = minitune.load(job.output).evaluate(metrics=[f"{job.rewards}:evenness"])
    assert scores.metrics["evenness"] == max(job.metrics("eval_reward"))


def test_a_built_in_reward_does_not_score_a_row_with_no_answer(job):
    write_jsonl(job.data, [{"prompt": "Why?", "expected": 7}, {"prompt": "How?"}])
    job.train("grpo.rewards=[exact_match,number]", "train.batch_size=1", "train.steps=2", "train.shuffle=false")
    assert job.metrics("reward")[1] is None and job.metrics("reward.exact_match") == [0]


def test_a_weight_of_two_is_the_prompt_twice(job):
    write_jsonl(job.data, [PROMPTS[0], *PROMPTS[:2]])
    twice = job.train(*SGD, "train.steps=1")
    write_jsonl(job.data, [PROMPTS[0] | {"w": 2}, PROMPTS[1] | {"w": 1}])
    assert_all_close(job.train(*SGD, "train.steps=1", "data.weight=w"), twice, 1e-5)


def test_the_example_learns_from_the_best_alone(job, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(job.config), f"output={job.output}"])
    runpy.run_path(str(ROOT / "examples" / "best_of_group.py"), run_name="__main__")
    assert max(job.metrics("loss")) < 0 and json.loads((job.output / "run.json").read_text())["replaced"]


def planned(capsys, *settings):
    capsys.readouterr()
    assert main(["plan", "--json", "train.objective=grpo", *settings]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.unhurried
def test_the_plan_counts_the_kv_cache(tmp_path, capsys):
    write_config(tmp_path, LLAMA_8B)
    settings = [f"model.name={tmp_path}", "--gpu", "h100", "data.max_length=100", "train.micro_tokens=1024"]
    plan = planned(capsys, *settings, "train.batch_size=32", "grpo.max_tokens=300")
    row_bytes = 32 * 2 * 8 * 128 * 2  # layers, keys and values, heads, width, bf16
    assert plan["kv_cache_bytes"] == 32 * (100 + 8 * 300) * row_bytes
    assert plan["fits"] and plan["peak_bytes"] > 16e9 + plan["kv_cache_bytes"]


@pytest.mark.slow
@pytest.mark.unhurried
@pytest.mark.parametrize("family", newer.ONE_OF_EACH)
def test_the_planned_cache_is_the_samplers(job, family, tmp_path, capsys, monkeypatch):
    from minitune.sampling.sampler import Sampler

    base = newer.write(tmp_path / "base", newer.VARIANTS[family])
    sizes = []
    cache_for = Sampler._cache_for
    monkeypatch.setattr(
        Sampler, "_cache_for", lambda self, *given: sizes.append(self._sizes) or cache_for(self, *given)
    )
    write_jsonl(job.data, PROMPTS[:1])
    job.train(f"model.name={base}", "train.steps=1")
    row_bytes, state_bytes = sizes[0]
    prompt_tokens = len(minitune.load(job.output).prompts.encode(PROMPTS[0]["prompt"]))
    plan = planned(capsys, "--config", str(job.config), f"model.name={base}")
    assert plan["kv_cache_bytes"] == (prompt_tokens + 4 * 8) * row_bytes + 5 * state_bytes


@pytest.mark.slow
@pytest.mark.unhurried
def test_the_gsm8k_recipe_fits_a_24_gb_gpu(tmp_path, capsys):
    """At the shapes of Qwen2.5-1.5B."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    config = json.loads(config_of("Qwen2.5-7B-Instruct").read_text()) | sizes | {"tie_word_embeddings": True}
    write_tokenizer(write_config(tmp_path, config).parent)
    data = [f"data.{part}={real('data/gsm8k-test.jsonl')}" for part in ("train", "eval")]
    assert planned(capsys, "--config", "gsm8k-grpo", "--gpu", "4090", f"model.name={tmp_path}", *data)["fits"]


def test_a_reward_that_exits_costs_no_training(job, capsys):
    job.rewards.write_text(
        "def f(completion_ids, trainer_state):\n"
        "    return exit() if trainer_state.epoch == 1 else [ids[0] for ids in completion_ids]"
    )
    assert "f raised SystemExit" in job.refusal(capsys, f"grpo.rewards={job.rewards}:f", code=1)
    assert (job.output / "checkpoints" / "step-000000002").exists()


@pytest.mark.parametrize(("steps", "scored_steps", "last"), [(1, 0, None), (30, 0, 2), (30, 1, 22)])
def test_a_run_whose_rewards_are_all_none_stops(job, steps, scored_steps, last):
    def reward(completions, trainer_state):
        return [1 if trainer_state.global_step < scored_steps else None] * len(completions)

    with pytest.raises(minitune.RunError, match="every reward returned None"):
        minitune.train(job.config, f"train.steps={steps}", "grpo.max_tokens=1", rewards=[reward])
    assert max(job.metrics("step"), default=None) == last and not (job.output / "adapter").exists()


def test_a_weight_that_makes_the_reward_huge_gets_a_message(job, capsys):
    assert "Lower grpo.reward_weights" in job.refusal(capsys, "grpo.reward_weights=[1e308]", code=1)


def gathers_while_sampling(config, ranks):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups

    with patch("minitune.planner.planned_model.join_ranks", return_value=ranks):
        trainer = minitune.Trainer(config, "train.shard=all", "model.quantize=nf4")
    prompts = trainer.encode(PROMPTS[:3], prompts=True)
    counts, answers = [], []
    for share in (0.75, 0):
        vars(trainer).pop("_writer", None)
        counting = patch.object(groups, "foreach_all_gather", wraps=groups.foreach_all_gather)
        with counting as gather, patch("minitune.training.generation.GATHERED_SHARE", share):
            answers.append([group.tokens.tolist() for group in trainer.sample(prompts, seed=1)])
        counts.append(gather.call_count)
        assert all(is_sharded(parameter) for parameter in trainer.model.blocks[0].parameters())
    n_units = len(trainer.model.blocks) + 1
    assert answers[0] == answers[1] and counts[0] == n_units and counts[1] >= 8 * n_units


@pytest.mark.usefixtures("quick_ranks")
def test_a_sharded_model_is_gathered_once_for_sampling_where_it_fits(job):
    on_every_rank(read_config(job.config, ["train.devices=2"]).train, partial(gathers_while_sampling, job.config))


@pytest.mark.slow
@pytest.mark.unhurried
def test_64_answers_of_an_8b_model_run_together_on_24_gb(tmp_path, capsys):
    write_config(tmp_path, LLAMA_8B | {"model_type": "qwen3", "num_hidden_layers": 36, "intermediate_size": 12288})
    settings = f"model.name={tmp_path}", "model.quantize=nf4", "--gpu", "4090", "data.max_length=256"
    plan = planned(capsys, *settings, "grpo.max_tokens=1024", "grpo.samples=8", "train.batch_size=8")
    assert plan["fits"] and plan["kv_cache_bytes"] == (8 * 256 + 64 * 1024) * 36 * 2 * 8 * 128 * 2
