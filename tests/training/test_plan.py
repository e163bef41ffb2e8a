import json
import shutil
from functools import partial

import pytest
import torch

from minitune.cli import main
from minitune.config.reader import read_config
from minitune.distributed.launch import on_every_rank
from tests.support import assert_all_close, real, slow_but
from tests.support.allocator import run_peaks
from tests.support.families import VARIANTS
from tests.support.hurry import SWITCH
from tests.support.jobs import ROWS, write_jsonl
from tests.support.steps import before_each_step
from tests.support.tiny import LLAMA, LLAMA_8B, write_config, write_model

pytestmark = pytest.mark.unhurried
GIB = 2**30
QLORA = "model.quantize=nf4"


@pytest.fixture
def plan(capsys):
    def ask(*arguments):
        capsys.readouterr()
        assert main(["plan", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.fixture
def eight_b(tmp_path):
    """config.json alone."""
    return f"model.name={write_config(tmp_path, LLAMA_8B).parent}"


@pytest.mark.slow
def test_8b_qlora_takes_both_examples_in_one_pass_in_6_gib(plan, eight_b):
    found = plan(eight_b, QLORA, "train.batch_size=2", "train.memory=6GiB", "--gpu", "4090")
    assert found["fits"] and (found["micro_tokens"], found["offload"]) == (4096, "activations")
    assert 4.9 * GIB < found["peak_bytes"] <= 6 * GIB  # the weights and AdamW are 4.96
    assert found["host_bytes"] == 128256 * 4096 * 2 + 32 * 4096 * 4096 * 2
    forward = 2 * 6.98e9  # then as much for dx, and most of it again to recompute; the head twice; attention
    assert found["flops_per_token"] == pytest.approx(2.73 * forward + 4 * 0.525e9 + 2.1e9, rel=0.02)


@pytest.mark.slow
def test_only_as_many_blocks_are_recomputed_as_memory_requires(plan, job, tmp_path, monkeypatch):
    settings = "--config", job.config, f"model.name={write_model(tmp_path / 'deep', num_hidden_layers=12)}"
    settings += ("train.micro_tokens=256",)
    kept, recomputed = (plan(*settings, f"train.recompute={way}")["peak_bytes"] for way in ("none", "all"))
    memory = f"train.memory={(kept + recomputed) / 2000}kB"
    found = plan(*settings, memory)
    assert found["recompute"] == "some" and 5 <= found["recomputed"] <= 7
    config = read_config(job.config, [*settings[2:], memory])
    assert found["peak_bytes"] == pytest.approx(real_peak(config), rel=0.02)


@pytest.mark.slow
def test_131072_tokens_fit_in_22_gib(plan, eight_b):
    found = plan(eight_b, QLORA, "lora.rank=32", "data.max_length=131072", "train.memory=22GiB", "--gpu", "4090")
    assert found["fits"] and found["at_peak"]["attention's scratch"] == 4 * GIB and found["host_bytes"] > 32 * GIB


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "offload"), [("train.memory=23GiB", "activations"), ("train.offload=all", "all")])
def test_70b_fits_on_two_24_gb_gpus(plan, setting, offload):
    model = f"model.name={real('configs/Llama-3.1-70B-Instruct')}"
    found = plan(model, QLORA, "train.devices=2", setting, "--gpu", "3090")
    assert found["fits"] and (found["shard"], found["offload"]) == ("all", offload)
    assert (found["host_bytes"] > 16 * GIB) == (offload == "all")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DeepSeek-V2-Lite", "falcon-7b-instruct-RW", "Mistral-7B-v0.1", "Qwen3-8B"])
@pytest.mark.parametrize("gpu", ["t4", "h100"])
def test_real_configs(plan, name, gpu):
    found = plan(
        f"model.name={real(f'configs/{name}')}", QLORA, "data.max_length=512", "train.batch_size=2", "--gpu", gpu
    )
    assert found["fits"] and found["peak_bytes"] > 4 * GIB and found["dtype"] == ("fp16" if gpu == "t4" else "bf16")


def test_when_nothing_fits_it_says_what_to_lower_and_exits_with_0(eight_b, capsys):
    assert main(["plan", eight_b, "train.offload=none", "train.batch_size=1", "--gpu", "T4"]) == 0
    said = capsys.readouterr().out
    assert "does not fit" in said and "leave train.offload at auto" in said and "model.quantize=nf4" in said
    assert main(["plan", eight_b, "--gpu", "4070"]) == 2
    said = capsys.readouterr().err
    assert "Did you mean" not in said and "set train.memory" in said and "3090, a10, l4, 4090" in said


def test_a_hopeless_job_is_refused_before_the_download(job, tiny, tmp_path, capsys):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "this job does not fit" in job.refusal(capsys, f"model.name={model}", "train.memory=100kB")
    assert "a size, such as 22GiB" in job.refusal(capsys, "train.memory=22") and not job.output.exists()


def real_peak(config):
    return on_every_rank(config.train, partial(run_peaks, config))[1]


SHAPES = {
    "llama": (LLAMA, [QLORA]),
    "falcon": (VARIANTS["falcon-7b"], ["train.method=full", "train.recompute=all", "train.optimizer=adamw8bit"]),
    "deepseek": (VARIANTS["v2-lite"] | {"n_routed_experts": 4}, []),
    "many experts": (VARIANTS["v2-lite"] | {"n_routed_experts": 18, "num_experts_per_tok": 18}, []),
    "fsdp": (LLAMA, [QLORA, "train.devices=2", "train.shard=all"]),
    "bf16": (LLAMA, [QLORA, "model.dtype=bf16"]),
}


@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("name", slow_but(["llama"], SHAPES))
def test_the_plan_is_what_the_allocator_holds(plan, job, name, tmp_path):
    """Deep enough that most blocks are not traced."""
    shape, settings = SHAPES[name]
    settings = [f"model.name={write_model(tmp_path / 'deep', shape, num_hidden_layers=9)}", *settings, "train.steps=2"]
    write_jsonl(job.data, [row | {"answer": row["answer"] * 4} for row in ROWS[:4]])
    measured = real_peak(read_config(job.config, settings))
    assert plan("--config", job.config, *settings)["peak_bytes"] == pytest.approx(measured, rel=0.02)


def test_on_a_cpu_the_micro_batch_is_small_unless_sharers_need_room(plan, job, monkeypatch):
    monkeypatch.setenv(SWITCH, "1")  # the size is chosen without a trace
    write_jsonl(job.data, [{"question": f"{i}" * 100, "answer": f"{i}" * 100} for i in range(10, 42)])
    settings = "--config", job.config, "train.batch_size=16", "data.max_length=2048"
    assert plan(*settings)["micro_tokens"] <= 2048 < 4000 < plan(*settings, f"data.system={'7' * 1000}")["micro_tokens"]


@pytest.mark.slow
def test_running_out_of_memory_leaves_the_checkpoint_and_names_the_setting(job, monkeypatch, capsys, tmp_path):
    model = f"model.name={write_model(tmp_path / 'deep', num_hidden_layers=3)}"
    expected = job.train(model)
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda step: torch.empty(2**50 if step == 3 else 0))
        said = job.refusal(capsys, model, "train.save_every=2", "--restart", code=1)
    setting = said[said.index("train.memory=") :].split()[0]
    assert job.exit_code(model, setting) == 0 and "recompute none" not in capsys.readouterr().err
    assert_all_close(job.saved(), expected, 1e-5)


@pytest.mark.slow
def test_it_says_what_would_keep_the_weights_on_the_gpus(capsys):
    command = ["plan", f"model.name={real('configs/Llama-3.1-70B-Instruct')}", "model.quantize=nf4", "train.devices=2"]
    assert main([*command, "--gpu", "4090"]) == 0
    said = capsys.readouterr().out
    assert "offload all" in said and "RAM for each device" in said and "The 2 devices together offload" in said
    for advice in ("train.optimizer=adamw8bit", "lora.rank=8"):
        assert advice in said and main([*command, advice, "--gpu", "4090"]) == 0
        assert "offload activations" in capsys.readouterr().out
