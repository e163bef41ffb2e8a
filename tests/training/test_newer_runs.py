"""Whole runs of the newer families: on two ranks, stopped and resumed, and planned."""

import json

import pytest
import torch

from minitune import UserError
from minitune.checks.choose import choose_dtype
from minitune.cli import main
from tests.support import A100, T4, assert_all_close, newer, slow_but
from tests.support.newer import BALANCED, ONE_OF_EACH, VARIANTS
from tests.support.real_configs import config_of
from tests.training.test_ranks import METHODS, SGD, assert_agrees_with_one_rank
from tests.weights.test_newer_checkpoints import write_mxfp4

pytestmark = pytest.mark.usefixtures("quick_ranks")
SHARDED = ["train.devices=2", "train.shard=all", "train.offload=activations", "train.kernels=auto"]
PLAIN_AND_SHARED = "train.kernels=plain", f"data.system={'Be brief. ' * 5}"
GIB = 2**30


@pytest.mark.unhurried
@pytest.mark.parametrize("method", ["qlora", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", slow_but(["gemma-4-e"], [*ONE_OF_EACH, "qwen3.5-moe with a tower"]))
def test_two_sharded_ranks_with_every_shortcut_agree_with_the_reference_code_on_one(job, variant, method, tmp_path):
    # Three full steps of the usual tiny Qwen3.5 turn a change of one bit in its embedding into 3e-5 of the loss.
    write = newer.write_for_16_bits if (variant, method) == ("qwen3.5-moe", "full") else newer.write
    base = write(tmp_path / "base", VARIANTS[variant])
    settings = [f"model.name={base}", METHODS[method], *SGD, *PLAIN_AND_SHARED]
    assert_agrees_with_one_rank(job, settings, SHARDED)
    assert sum(job.metrics("computed_tokens")) < sum(job.metrics("tokens"))


@pytest.mark.parametrize("layout", slow_but(["train.shard=none"], ["train.shard=none", "train.offload=all"]))
def test_two_ranks_with_a_balance_loss(job, layout, tmp_path):
    base = newer.write(tmp_path / "base", newer.QWEN3_5_MOE | BALANCED)
    settings = [f"model.name={base}", "lora.also_train=[gate]", *SGD]
    assert_agrees_with_one_rank(job, settings, ["train.devices=2", layout])
    assert min(job.metrics("balance_loss")) > 0


@pytest.mark.slow
def test_mxfp4_is_sharded(job, tmp_path):
    base = write_mxfp4(tmp_path / "packed", tmp_path / "dense")
    assert_agrees_with_one_rank(job, [f"model.name={base}", METHODS["qlora"], *SGD], SHARDED)


@pytest.mark.parametrize("method", ["qlora", "full"])
@pytest.mark.parametrize("variant", slow_but(["qwen3.5-moe with a tower"], ["qwen3.5-moe with a tower", "gemma-4-e"]))
def test_a_stopped_run_resumes_to_the_same_result(job, variant, method, tmp_path):
    settings = f"model.name={newer.write(tmp_path / 'base', VARIANTS[variant])}", METHODS[method]
    expected = job.train(*settings)
    job.exit_code("--restart", *settings, "train.max_time=0.001s")
    assert len(job.metrics("loss")) == 1
    assert job.exit_code(*settings) == 0
    assert_all_close(job.saved(), expected, 0)


def test_gemma_never_runs_in_fp16(job, tmp_path, capsys):
    assert choose_dtype("auto", T4, "auto", overflows_fp16=True) == torch.float32
    assert "runs in fp32" in capsys.readouterr().err
    assert choose_dtype("auto", A100, "auto", overflows_fp16=True) == torch.bfloat16
    with pytest.raises(UserError, match=r"too large for it\. Set model\.dtype=fp32"):
        choose_dtype("fp16", T4, "auto", overflows_fp16=True)
    for config in (newer.GEMMA3, VARIANTS["gemma-4-e with a tower"]):
        base = newer.write(tmp_path / "base", config)
        (base / "model.safetensors").unlink()  # the refusal comes before any weight is asked for
        assert "too large" in job.refusal(capsys, f"model.name={base}", "model.dtype=fp16")


def test_per_layer_embeddings_are_not_grown(job, tmp_path, capsys):
    tokens = f"model.add_tokens=[{', '.join(f'<{i}>' for i in range(30))}]"
    assert "spare tokens" in job.refusal(capsys, f"model.name={newer.write(tmp_path / 'base', newer.GEMMA4_E)}", tokens)


@pytest.mark.slow
@pytest.mark.unhurried
@pytest.mark.parametrize(
    ("name", "gib"), [("Qwen3.5-27B", 22), ("gemma-4-31B-it", 22), ("Qwen3-30B-A3B", 22), ("gpt-oss-20b", 14)]
)
def test_qlora_is_traced_to_fit_a_4090(name, gib, capsys):
    settings = [METHODS["qlora"], "lora.rank=4", "data.max_length=2048", f"train.memory={gib}GiB"]
    assert main(["plan", f"model.name={config_of(name).parent}", *settings, "--gpu", "4090", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["fits"] and found["peak_bytes"] < gib * GIB and found["offload"] != "all"
