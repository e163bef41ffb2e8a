"""Whole runs on a real GPU. The tests of single kernels carry the `gpu` mark too."""

import gc
import json

import pytest
import torch

from minitune.checks.fast_paths import choose_backend
from minitune.cli import main
from minitune.data.packing import Packing, pack
from minitune.hardware import detect
from minitune.training.objective import next_token_loss
from tests.support import DTYPES, PLAIN, assert_all_close, rewards, skip_without
from tests.support.jobs import write_jsonl
from tests.support.tiny import load_model, loss_and_gradients, random_examples, write_model

pytestmark = pytest.mark.gpu


def on_the_card(folder, dtype, method, **lora):
    return load_model(folder, choose_backend("triton", detect("cuda"), dtype, 8), "cuda", dtype, method, **lora)


def test_selftest(capsys):
    assert main(["selftest"]) == 0
    assert capsys.readouterr().out.count(" ok\n") >= 10


@DTYPES
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_gradients_equal_the_plain_paths_on_the_cpu(tiny, dtype, method):
    skip_without(dtype, "cuda")
    found = loss_and_gradients(on_the_card(tiny, dtype, method), random_examples(), scale=1024)
    expected = loss_and_gradients(load_model(tiny, PLAIN, method=method), random_examples())
    assert_all_close(found, expected, {torch.float32: 1e-4, torch.float16: 0.015, torch.bfloat16: 0.12}[dtype])


@pytest.mark.parametrize("objective", ["dpo", "simpo", "kto", "grpo"])
def test_post_training_gives_the_cpus_result(job, objective):
    settings = ["data.response=null", "data.chosen={answer}", "data.rejected={question}"]
    if objective == "grpo":
        settings = [f"grpo.rewards={rewards.__file__}:evenness", "grpo.samples=4", "grpo.max_tokens=6", "grpo.beta=0.1"]
    settings += [f"train.objective={objective}", "model.quantize=nf4", "train.optimizer=sgd", "train.steps=2"]
    expected = job.train(*settings)
    assert_all_close(job.train(*settings, "train.device=cuda"), expected, 1e-3)


def test_recomputation_repeats_dropout(tiny):
    model, results = on_the_card(tiny, torch.float32, "qlora", dropout=0.3), []
    for model.recomputed in (0, 99):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, random_examples()))
    assert_all_close(*results, 1e-5)


def test_a_micro_batch_never_waits_for_the_gpu(tiny):
    model, (batch,) = on_the_card(tiny, torch.float16, "qlora"), pack(random_examples(), Packing(512))
    loss_and_gradients(model, random_examples())  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = next_token_loss(model, batch.to(torch.device("cuda")))
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("dtype", ["auto", "fp16"])
@pytest.mark.parametrize("method", ["model.quantize=nf4", "train.method=full"])
def test_a_run_learns_as_it_does_on_the_cpu(job, dtype, method):
    job.train(method, "train.steps=10")
    expected = job.metrics("eval_loss")
    job.train(method, "train.steps=10", "train.device=cuda", "train.kernels=triton", f"model.dtype={dtype}")
    assert job.metrics("eval_loss") == pytest.approx(expected, rel=0.03) and expected[1] < 0.9 * expected[0]


@pytest.mark.parametrize("method", ["model.quantize=nf4", "train.method=full"])
@pytest.mark.parametrize(
    "layout",
    [
        "train.shard=all",
        "train.offload=activations",
        "train.offload=all",
        "train.compile=true",
        "train.devices=2 train.shard=none",
        "train.devices=2 train.shard=all",
        "train.devices=2 train.offload=all",
    ],
)
def test_layouts_agree_over_nccl_and_resume(job, method, layout):
    if "devices=2" in layout and torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    settings = method, "train.optimizer=adamw8bit", "train.lr=0.001", "train.device=cuda", "train.samples=1"
    expected = job.train(*settings)
    assert job.exit_code(*settings, *layout.split(), "train.max_time=0.000001s", "--restart") == 0
    assert job.exit_code(*settings, *layout.split()) == 0
    assert_all_close(job.saved(), expected, 5e-3)


@pytest.mark.parametrize("layout", ["train.shard=none", "train.shard=all", "train.compile=true"])
def test_fp8_learns_as_bf16_does(job, layout):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    settings = "train.method=full", "train.steps=5", "train.lr=0.002", "train.device=cuda", "model.dtype=bf16"
    job.train(*settings)
    expected = job.metrics("eval_loss")
    job.train(*settings, "model.fp8=true", layout)
    assert job.metrics("eval_loss") == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("layout", ["train.recompute=none", "train.recompute=all", "train.offload=activations"])
def test_the_plan_is_the_gpus_peak(job, layout, tmp_path, capsys):
    shape = {"hidden_size": 2048, "intermediate_size": 7168, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = write_model(tmp_path / "model", dtype=torch.float16, num_hidden_layers=8, vocab_size=64000, **shape)
    write_jsonl(job.data, [{"question": f"{i}", "answer": f"{i}" * 6000} for i in range(4)])
    settings = f"model.name={model}", "model.dtype=fp16", "train.device=cuda", "data.max_length=8192", "train.lr=1e-5"
    assert main(["plan", "--json", "--config", str(job.config), *settings, layout]) == 0
    planned = json.loads(capsys.readouterr().out)["peak_bytes"]
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job.train(*settings, layout)
    assert job.metrics("peak_memory_bytes")[-1] - before == pytest.approx(planned, rel=0.05)
