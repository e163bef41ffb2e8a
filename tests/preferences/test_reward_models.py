"""Reward models: against TRL's trainer and transformers' classes, as scorers, and in whole runs."""

import json
import math

import pytest
import torch

import minitune
from minitune.cli import main
from tests.preferences.conftest import PAIRS
from tests.preferences.test_runs import SGD, Killed, kill_before
from tests.support import assert_all_close, newer, real, slow_but
from tests.support.checkpoints import edit_config
from tests.support.jobs import write_jsonl
from tests.support.tiny import LLAMA, write_config, write_model, write_tokenizer
from tests.training.test_ranks import METHODS, assert_agrees_with_one_rank

pytestmark = pytest.mark.usefixtures("quick_ranks")
transformers = pytest.importorskip("transformers")
Classifier = transformers.AutoModelForSequenceClassification
CHATS = [
    {side: [{"role": role, "content": row[side]}] for side, role in zip(row, ["user", *2 * ["assistant"]], strict=True)}
    for row in PAIRS
]


def published(folder, config=LLAMA, **changes):
    """As transformers saves one."""
    write_config(folder, config | {"num_labels": 1, "pad_token_id": 329, "initializer_range": 0.2} | changes)
    Classifier.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32).save_pretrained(folder)
    return write_tokenizer(folder)


def load(folder, **options):
    model, report = Classifier.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert options or not any(report.values()), report
    return model.eval()


def rewards_in_transformers(model, folder, rows=CHATS[:4]):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [tokenizer.apply_chat_template(row["prompt"] + row["chosen"], return_tensors="pt") for row in rows]
    with torch.no_grad():
        return [model(chat["input_ids"]).logits.item() for chat in chats]


def our_rewards(name, rows=CHATS[:4]):
    return minitune.scorer(name)(prompts=[row["prompt"] for row in rows], completions=[row["chosen"] for row in rows])


@pytest.fixture
def in_fp32(monkeypatch):
    monkeypatch.setattr("minitune.weights.source.choose_dtype", lambda *_: torch.float32)


@pytest.mark.parametrize("form", ["chats", "texts", "texts that end in the padding"])
def test_the_loss_and_the_gradient_are_trls(job, form, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folder = published(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = "</s>" if "padding" in form else "</think>"
    published(folder, pad_token_id=tokenizer.pad_token_id)
    rows = CHATS if form == "chats" else PAIRS
    arguments = trl.RewardConfig(str(tmp_path), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    model = load(folder)
    theirs = trl.RewardTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    loss = theirs.compute_loss(model, theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()

    template = "auto" if form == "chats" else "none"
    settings = f"model.name={folder}", "train.objective=reward", "train.method=full", f"data.chat_template={template}"
    trainer = minitune.Trainer(job.config, *settings)
    metrics = trainer.forward_backward(trainer.encode(rows))
    found = {name: p.grad for name, p in trainer.model.named_parameters()} | {"loss": torch.tensor(metrics["loss"])}
    assert_all_close(found, {name: p.grad for name, p in model.named_parameters()} | {"loss": loss}, 3e-5)
    assert metrics["computed_tokens"] < 0.75 * metrics["tokens"]


FAMILIES = {"llama": LLAMA, "llama, tied": LLAMA | {"tie_word_embeddings": True}}
FAMILIES |= {name: newer.VARIANTS[name] for name in ("qwen3.5", "gemma-3", "gpt-oss", "qwen3-moe", "phi-4-mini")}
FAMILIES |= {name: newer.VARIANTS[name] for name in ("qwen3.5 with a tower", "gemma-3 with a tower")}
RESULTS = [(family, method) for family in FAMILIES for method in ("lora", "full")]


@pytest.mark.usefixtures("in_fp32")
@pytest.mark.parametrize("case", slow_but([("llama", "lora"), ("llama", "full")], RESULTS), ids="-".join)
def test_its_result_and_its_export_score_the_same_in_transformers(job, case, tmp_path):
    family, method = case
    base = (write_model if "llama" in family else newer.write)(tmp_path / "base", FAMILIES[family])
    edit_config(base, architectures=[type(newer.load(base)).__name__])  # as a real one has
    job.train(job.given("reward"), f"model.name={base}", f"train.method={method}", "train.lr=3e-3", "train.steps=12")
    assert job.metrics("loss")[0] == pytest.approx(math.log(2)) and job.metrics("eval_loss")[-1] < 0.6
    result = job.output / ("adapter" if method == "lora" else "model")
    if method == "lora":
        model = pytest.importorskip("peft").PeftModel.from_pretrained(load(base, num_labels=1), result).eval()
    else:
        model = load(result)
    expected = pytest.approx(rewards_in_transformers(model, result), abs=1e-4)

    merged = minitune.load(job.output).export(tmp_path / "merged")
    assert rewards_in_transformers(load(merged), merged) == expected
    assert json.loads((merged / "config.json").read_text())["architectures"] == [type(load(merged)).__name__]
    for name in (job.output, result, merged):
        assert our_rewards(name) == expected


@pytest.mark.usefixtures("in_fp32")
@pytest.mark.parametrize("name", ["qwen3.5-think", "gemma-4-31b", "gpt-oss"])
def test_it_reads_the_templates_whole_rendering(name, tmp_path):
    folder = published(tmp_path)
    write_tokenizer(folder, chat_template=real(f"newer/templates/{name}.jinja").read_text())
    rows = [row | {"prompt": [*row["prompt"], *row["rejected"], *row["prompt"]]} for row in CHATS[:2]]
    assert our_rewards(folder, rows) == pytest.approx(rewards_in_transformers(load(folder), folder, rows), abs=1e-4)


def test_it_starts_from_an_sft_run_that_has_trained_rows_of_the_head(job, tmp_path):
    write_jsonl(job.data, [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS])
    job.train("model.add_tokens=[follows]")
    job.output = job.output.rename(tmp_path / "sft").with_name("run")
    saved = job.train(job.given("reward"), f"model.adapter={tmp_path / 'sft'}", "train.lr=1e-9")
    before = minitune.load(tmp_path / "sft").origin.source.trained
    rows = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
    assert torch.allclose(saved[rows], before.read("embedding_rows.rows")) and "lm_head" not in str(list(saved))


LAYOUTS = {
    "each alone": ["train.micro_tokens=16", "train.kernels=plain"],
    "sharded": ["train.devices=3", "train.shard=all"],
    "context parallel": ["train.devices=2", "train.context_parallel=2"],
}
CASES = [(method, layout) for method in METHODS for layout in LAYOUTS]


@pytest.mark.parametrize("case", slow_but([("qlora", "sharded")], CASES), ids="-".join)
def test_the_update_is_the_same_in_any_layout(job, case):
    assert_agrees_with_one_rank(job, [job.given("reward"), METHODS[case[0]], *SGD], LAYOUTS[case[1]], limit=1e-4)


@pytest.mark.unhurried
def test_a_killed_run_resumes_bit_for_bit_and_eval_gives_its_figures(job, monkeypatch, capsys):
    settings = [job.given("reward"), "train.steps=6", "train.save_every=2", "eval.best=reward_margin"]
    expected = job.train(*settings)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_before(patch, 6)
        job.exit_code("--restart", *settings)
    assert len(our_rewards(job.output)) == 4  # by its checkpoint
    assert job.exit_code(*settings) == 0
    assert all(torch.equal(tensor, expected[name]) for name, tensor in job.saved().items())

    capsys.readouterr()
    assert main(["eval", str(job.output), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["model"]
    assert shown["reward_margin"] == pytest.approx(max(job.metrics("eval_reward_margin")), rel=1e-4)
    assert (shown["reward_accuracy"], shown["perplexity"]) == (1, None)
    assert main(["eval", str(job.output)]) == 0 and "100.0%" in capsys.readouterr().out


@pytest.mark.unhurried
def test_it_is_a_scorer_for_grpo_and_for_evaluation_and_the_plan_counts_it(job, tmp_path, capsys, monkeypatch):
    folder = published(tmp_path / "judge-1.5")
    monkeypatch.chdir(tmp_path)
    write_jsonl(job.data, [{"prompt": row["prompt"]} for row in PAIRS[:4]])
    settings = [
        "train.objective=grpo",
        "grpo.rewards=judge-1.5",
        "grpo.samples=3",
        "grpo.max_tokens=4",
        "train.steps=1",
    ]
    job.train(*settings)
    group = json.loads((job.output / "rollouts.jsonl").read_text().split("\n")[0])
    prompt = [{"role": "user", "content": group["prompt"]}]
    rows = [{"prompt": prompt, "chosen": [{"role": "assistant", "content": one["text"]}]} for one in group["samples"]]
    expected = rewards_in_transformers(load(folder), folder, rows)
    assert [one["scores"]["judge-1_5"] for one in group["samples"]] == pytest.approx(expected, abs=1e-4)

    capsys.readouterr()
    assert main(["plan", "--json", "--config", str(job.config), *settings]) == 0
    assert (
        json.loads(capsys.readouterr().out)["at_peak"]["reward models"] > (folder / "model.safetensors").stat().st_size
    )
    monkeypatch.chdir(job.output)
    assert minitune.load(job.output).evaluate().metrics["judge-1_5"] == pytest.approx(job.metrics("eval_reward")[-1])
    monkeypatch.chdir(tmp_path)
    assert_all_close(job.train(*settings, *SGD, "train.devices=2"), job.train(*settings, *SGD), 1e-4)


@pytest.mark.unhurried
def test_what_is_no_reward_model_and_what_a_reward_model_cannot_do_are_refused(job, tiny, tmp_path, capsys):
    folder = published(tmp_path / "judge")
    two = published(tmp_path / "two", num_labels=2)
    write_jsonl(job.data, [{"prompt": "Why?", "completion": "So."}])
    assert "is no reward model" in job.refusal(capsys, f"eval.metrics={tiny}")
    assert "a classifier with 2 outputs" in job.refusal(capsys, f"eval.metrics={two}")
    assert "writes none" in job.refusal(capsys, f"model.name={folder}")
    assert "predicts no tokens" in job.refusal(capsys, "train.objective=distill", f"distill.teacher={folder}")
    assert "writes no answers" in job.refusal(capsys, job.given("reward"), "train.samples=1")
    assert not job.output.exists()
    for command, message in {
        ("generate", folder, "--prompt=Hi"): "writes none",
        ("export", folder, f"--to={tmp_path}/a.gguf"): "cannot be written as a GGUF",
        ("eval", tiny, "train.objective=reward", f"--data={job.data}"): "is no reward model",
    }.items():
        assert main(list(map(str, command))) == 2 and message in capsys.readouterr().err
