"""A run as its user sees it."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
import torch

import minitune
from minitune import UserError
from minitune.checks.choose import choose_dtype
from minitune.cli import main
from minitune.config.reader import read_config
from minitune.data.tokenizer.tokenizer import Tokenizer
from minitune.errors import printable
from minitune.hardware import Hardware
from minitune.io.hub import ModelFiles
from tests.support import A100, ROOT, T4, assert_all_close, reference
from tests.support.jobs import write_jsonl
from tests.support.steps import before_each_step

STEP_KEYS = {"step", "loss", "lr", "grad_norm", "examples", "tokens", "supervised_tokens", "computed_tokens"}
STEP_KEYS |= {"seconds", "peak_memory_bytes"}


def test_the_folder_the_metrics_and_the_two_streams(job, tiny, capsys):
    job.train("train.eval_every=2", "lora.dropout=0.2")
    out, err = capsys.readouterr()
    assert f"Saved {job.output / 'adapter'}\n" in out and "3/3 [" in err and "3/3" not in out
    assert {path.name for path in job.output.iterdir()} == {
        "adapter",
        "checkpoints",
        "config.yaml",
        "data-report.txt",
        "summary.json",
        "examples.npy",
        "metrics.jsonl",
        "run.json",
    }
    assert read_config(job.output / "config.yaml") == read_config(
        job.config, ["train.eval_every=2", "lora.dropout=0.2"]
    )

    lines = [json.loads(line) for line in (job.output / "metrics.jsonl").read_text().splitlines()]
    evaluation = {"step", "eval_loss"}
    order = [(0, evaluation), (1, STEP_KEYS), (2, STEP_KEYS), (2, evaluation), (3, STEP_KEYS), (3, evaluation)]
    assert [(line["step"], set(line)) for line in lines] == order
    examples = job.examples()
    assert sum(job.metrics("tokens")) == sum(map(len, examples))
    assert sum(job.metrics("supervised_tokens")) == sum(example.n_supervised for example in examples)
    assert all(
        found < length for found, length in zip(job.metrics("computed_tokens"), job.metrics("tokens"), strict=True)
    )
    job.train("train.kernels=plain", "train.eval_every=2")
    assert job.metrics("computed_tokens") == [-(-n // 16) * 16 for n in job.metrics("tokens")]

    base = reference.load(tiny)
    before = reference.mean_loss(base, examples).item()
    after = reference.mean_loss(reference.with_adapter(base, job.output / "adapter"), examples).item()
    assert job.metrics("eval_loss")[::2] == pytest.approx([before, after], rel=1e-5) and after < before


def test_the_seed_decides_everything(job):
    first = job.train("lora.dropout=0.2")
    assert_all_close(job.train("lora.dropout=0.2", "train.eval_every=1"), first, 0)
    other = job.train("lora.dropout=0.2", "train.seed=1")
    assert not any(torch.equal(first[name], other[name]) for name in first)


@pytest.mark.interpreter
def test_a_run_through_the_kernels(job, capsys):
    settings = "model.quantize=nf4", "train.optimizer=sgd", "data.eval=null", "train.steps=2", "train.batch_size=1"
    expected = job.train(*settings)
    found = job.train(*settings, "train.kernels=triton")
    assert "cross_entropy, lora, nf4, rmsnorm, rope, swiglu" in capsys.readouterr().err
    assert_all_close(found, expected, 2e-5)


def test_a_finished_run_is_never_replaced_without_restart(job, capsys):
    job.train()
    before = {path: path.read_bytes() for path in job.output.rglob("*.*")}
    assert job.exit_code("train.micro_tokens=64") == 0 and "already finished" in capsys.readouterr().out
    assert "finished run with another train.lr. Change output, or pass --restart" in job.refusal(capsys, "train.lr=1")
    assert "lora.targets" in job.refusal(capsys, "--restart", "lora.targets=nothing")
    assert {path: path.read_bytes() for path in job.output.rglob("*.*")} == before
    job.train("train.method=full")
    assert not (job.output / "adapter").exists() and job.metrics("step") == [0, 1, 2, 3, 3]


def test_other_peoples_files_and_the_base_are_safe(job, tiny, capsys):
    assert "holds the model that this run starts from" in job.refusal(capsys, f"output={tiny}", "--restart")
    job.train("train.method=full")
    assert "starts from" in job.refusal(capsys, f"model.name={job.output / 'model'}", "--restart")
    (job.folder / "model").mkdir()
    assert "is not from a minitune run" in job.refusal(capsys, f"output={job.folder}", "--restart")
    assert "cannot write in" in job.refusal(capsys, f"output={job.data}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.targets=[q_proj,v_prj]", "lora.targets: v_prj matches nothing in this model. Did you mean v_proj?"),
        ("lora.targets=proj", "matches nothing"),
        ("lora.targets=lm_head", "move it to lora.also_train"),
        ("lora.also_train=embed_token", "Did you mean embed_tokens?"),
        ("lora.also_train=layers", "no layer is left for an adapter"),
        ("data.max_length=4", "nothing would be learned"),
        ("data.train=gone.jsonl", "data.train: there is no file"),
        ("model.revision=main", "model.revision is for hub models"),
        ("model.name=./gone", "./gone is not a folder"),
        ("train.seed=0", "has no model.safetensors"),
    ],
)
def test_faults_are_found_before_the_weights_are_needed(job, tiny, capsys, override, message):
    weightless = shutil.copytree(tiny, job.folder / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    assert message in job.refusal(capsys, f"model.name={weightless}", override)


def test_a_run_that_diverges_says_so_and_can_be_run_again(job, capsys):
    diverging = "train.method=full", "train.optimizer=sgd", "train.max_grad_norm=null", "train.lr=1e30"
    assert "is not finite" in job.refusal(capsys, *diverging, code=1) and not (job.output / "model").exists()
    assert job.exit_code() == 0 and "did not finish" in capsys.readouterr().err


def test_samples_are_transformers_greedy_answers(job, tiny, capsys):
    examples, tokenizer = job.examples()[:2], Tokenizer(ModelFiles(str(tiny)))
    stops = [tokenizer.eos, tokenizer.id_of("<|end|>")]
    job.train("train.samples=2")
    answers = [line[11:] for line in capsys.readouterr().out.split("\n") if line.startswith("  before")]
    for example, found in zip(examples, answers, strict=True):
        prompt = torch.from_numpy(example.tokens[: example.supervised.argmax()]).long()[None]
        ids = reference.load(tiny).generate(prompt, max_new_tokens=24, do_sample=False, eos_token_id=stops)
        written = [token for token in ids[0, prompt.shape[1] :].tolist() if token not in stops]
        assert found.removesuffix("...") == printable(tokenizer.decode(written)).replace("\n", "\\n")


def test_auto_dtype():
    cpu = Hardware("cpu", "CPU", 2**34, bf16=True)
    chosen = [choose_dtype("auto", hardware, "auto") for hardware in (A100, T4, cpu, replace(cpu, bf16=False))]
    assert chosen == [torch.bfloat16, torch.float16, torch.bfloat16, torch.float32]
    with pytest.raises(UserError, match=r"T4 can only emulate. Set model.dtype=fp16"):
        choose_dtype("bf16", T4, "auto")


@pytest.mark.slow
def test_the_quickstart_learns_to_write_tickets(smol, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert main(["train", "--config", "configs/quickstart.yaml", f"output={tmp_path}"]) == 0
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    before, after, expected = (
        [text for label, text in rows if label == key] for key in ("before", "after", "expected")
    )
    assert len(expected) == 3 and after == expected and not set(before) & set(expected)

    # DPO goes on from it, and learns that a correction wins.
    run = minitune.train("quickstart-dpo", f"model.adapter={tmp_path}", f"output={tmp_path / 'dpo'}")
    summary = json.loads((run / "summary.json").read_text())
    assert summary["result"]["eval_reward_accuracy"] > 0.9
    assert summary["result"]["eval_exact_match"] > summary["before"]["eval_exact_match"] + 0.25


@pytest.mark.slow
def test_the_grpo_quickstart_learns_to_add(smol, tmp_path):
    run = minitune.train("quickstart-grpo", "train.eval_every=null", f"output={tmp_path}")
    summary = json.loads((run / "summary.json").read_text())
    assert summary["result"]["eval_number"] > summary["before"]["eval_number"] + 0.3


@pytest.mark.slow
def test_compiling_gives_the_fallbacks_result_and_new_batches_never_compile_again(job, monkeypatch, capsys):
    write_jsonl(job.data, [{"question": f"{i} " * (5 + 7 * i), "answer": f"{i}. " * (2 + 3 * i)} for i in range(12)])
    settings = "train.steps=6", "train.batch_size=2", "train.optimizer=sgd"
    expected = job.train(*settings)
    with ExitStack() as stack:
        strictly = partial(torch.compiler.set_stance, "fail_on_recompile")
        before_each_step(monkeypatch, lambda step: stack.enter_context(strictly()) if step == 2 else None)
        assert_all_close(job.train(*settings, "train.compile=true"), expected, 1e-5)
    assert "compiled cross_entropy, compiled rmsnorm, compiled rope, compiled swiglu" in capsys.readouterr().err
