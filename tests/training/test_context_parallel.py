"""One example over several ranks, against the reference code on one."""

import json
from dataclasses import replace

import pytest
import torch

import minitune
from minitune.cli import main
from tests.support import assert_all_close, families, newer, rewards, slow_but
from tests.support.tiny import LLAMA, LLAMA_8B, write_config, write_model
from tests.training.test_ranks import SGD, assert_agrees_with_one_rank, outcome

pytestmark = pytest.mark.usefixtures("quick_ranks")
SHARED = f"data.system={'Be brief. ' * 5}"
PAIRS = "data.response=null", "data.chosen={answer}", "data.rejected={question}"


def split(size, devices=None, shard="all"):
    return f"train.devices={devices or size}", f"train.context_parallel={size}", f"train.shard={shard}"


FAMILIES = {name: families.VARIANTS[name] for name in [*families.ONE_OF_EACH, "v3, balanced"]}
FAMILIES |= {name: newer.VARIANTS[name] for name in newer.ONE_OF_EACH if not name.startswith("qwen3.5")}
FAMILIES["gpt-oss, balanced"] = newer.VARIANTS["gpt-oss"] | {"output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize("name", slow_but(["gpt-oss, balanced"], FAMILIES))
def test_every_family_with_qlora_fsdp_recomputation_and_a_shared_prefix(job, name, tmp_path):
    """gpt-oss's sinks are trained too. Falcon-7B has one KV head, Falcon-RW slopes, and Phi-4-mini LongRoPE."""
    write = write_model if name in families.VARIANTS else newer.write
    settings = f"model.name={write(tmp_path / 'base', FAMILIES[name])}", *SGD, SHARED, "train.kernels=plain"
    settings += ("train.method=full" if name == "gpt-oss, balanced" else "model.quantize=nf4",)
    assert_agrees_with_one_rank(job, settings, [*split(2), "train.kernels=auto", "train.recompute=all"])


LAYOUTS = {
    "two groups of two": (*split(2, devices=4), "train.micro_tokens=96"),
    "three ranks for two KV heads": (*split(3, shard="none"), "train.offload=activations", "train.samples=1"),
    "the reference code": (*split(2), "train.kernels=plain"),
}


@pytest.mark.parametrize("layout", slow_but(["two groups of two"], LAYOUTS))
def test_layouts(job, layout, tmp_path):
    """The last step has 2 examples, and the prompts fill some ranks' whole slices."""
    base = write_model(tmp_path / "base", LLAMA | {"num_attention_heads": 6, "num_key_value_heads": 2})
    assert_agrees_with_one_rank(job, [f"model.name={base}", "train.method=full", *SGD, SHARED], LAYOUTS[layout])
    assert sum(job.metrics("computed_tokens")) < 1.5 * sum(job.metrics("tokens"))  # a group's count once


@pytest.mark.parametrize("objective", slow_but(["dpo"], ["dpo", "orpo", "simpo", "kto", "grpo"]))
def test_every_objective(job, objective):
    settings = PAIRS
    if objective == "grpo":
        settings = f"grpo.rewards={rewards.__file__}:evenness", "grpo.samples=4", "grpo.max_tokens=6", "grpo.beta=0.1"
    settings += f"train.objective={objective}", "model.quantize=nf4", *SGD
    expected = job.train(*settings)
    losses = job.metrics("loss")
    assert_all_close(job.train(*settings, *split(2)), expected, 5e-5)
    assert job.metrics("loss") == pytest.approx(losses, abs=1e-5)


def reads_hidden_states(model, batch):
    hidden = model.hidden_states(1.1 * model.embed(batch.tokens), batch)
    per_branch = batch.branches.sum(model.token_losses(hidden, batch.targets))
    return per_branch.sqrt().sum() + hidden.square().mean(dim=1).sum(), {"size": hidden.abs().sum()}


def changes_its_batch(model, batch):
    earlier = replace(batch, logits_indices=batch.logits_indices - 1, last_block_segments=batch.segments)
    return reads_hidden_states(model, earlier)


@pytest.mark.parametrize("loss", [reads_hidden_states, changes_its_batch])
def test_an_objective_of_ones_own_sees_the_whole_batch(job, loss):
    results = []
    for layout in ((), split(2)):
        minitune.train(
            job.config, *SGD, *layout, "train.share_prefix=false", objective=minitune.Objective(loss), restart=True
        )
        results.append(outcome(job) | {"size": torch.tensor(job.metrics("size"))})
    assert_all_close(*results, 2e-5)


@pytest.mark.slow
def test_a_run_resumes_without_it_and_its_result_opens_on_one_device(job):
    expected = job.train(*SGD)
    assert job.exit_code(*SGD, *split(2), "train.max_time=0.000001s", "--restart") == 0
    assert minitune.load(job.output).evaluate().loss > 0
    assert job.exit_code(*SGD) == 0
    assert_all_close(job.saved(), expected, 2e-5)


@pytest.mark.parametrize(
    ("config", "devices", "words"),
    [
        (LLAMA_8B, 1, "the run has 1 device. Set train.devices to a multiple"),
        (LLAMA_8B, 6, "has 32 attention heads"),
        (newer.QWEN3_5, 3, "is a Qwen3.5"),
    ],
)
def test_what_it_does_not_suit_is_refused_with_no_weights(config, devices, words, tmp_path, capsys):
    write_config(tmp_path, config)
    assert main(["plan", f"model.name={tmp_path}", "--gpu", "a100", *split(3, devices)]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.unhurried
def test_a_million_tokens_of_an_8b_model_are_traced_to_fit_eight_24_gb_gpus(tmp_path, capsys):
    write_config(tmp_path, LLAMA_8B)
    settings = f"model.name={tmp_path}", "model.quantize=nf4", "data.max_length=1048576", "train.batch_size=1"
    assert main(["plan", "--json", "--gpu", "4090", *settings, "train.devices=8", "train.context_parallel=8"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] and plan["pass_tokens"] == 2**20
