"""Every variant of every family, packed, against transformers or float64."""

import json

import pytest
import torch

from minitune import Backend, Objective, UserError
from minitune.checks.fast_paths import choose_backend
from minitune.data.packing import Packing, collate, pack
from minitune.hardware import detect
from minitune.io.hub import ModelFiles
from minitune.models.families import read_spec
from minitune.models.families.experts import Experts
from minitune.ops.backend import FLASH
from minitune.weights.save import save_adapter
from tests.support import FUSED, PLAIN, TRITON, assert_all_close, distance, families, float64, reference, slow_but
from tests.support.families import IN_FLOAT64, ONE_OF_EACH, VARIANTS, without_choices
from tests.support.flash import flash_on_cpu
from tests.support.memory import Watch
from tests.support.tiny import (
    all_logits,
    assert_grouped_if_it_can_be,
    load_model,
    loss_and_gradients,
    random_examples,
    write_config,
    write_model,
)


def assert_matches(variant, folder, backend, method):
    ours, examples = load_model(write_model(folder, VARIANTS[variant]), backend, method=method), random_examples()
    if variant in IN_FLOAT64:
        logits, expected = float64.run(ours, folder, examples)
    else:
        logits, expected = reference.run(ours, folder, examples)
    assert distance(all_logits(ours, examples), logits) < 1e-5
    assert_all_close(loss_and_gradients(ours, examples), expected, 3e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_loss_and_every_gradient(variant, tmp_path):
    assert_matches(variant, tmp_path, FUSED, "full")


@pytest.mark.interpreter
@pytest.mark.parametrize("variant", slow_but(["falcon-7b"], ONE_OF_EACH))
def test_qlora_through_the_kernels(variant, tmp_path):
    assert_matches(variant, tmp_path, TRITON, "qlora")


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [PLAIN, pytest.param(TRITON, marks=pytest.mark.interpreter)], ids=["plain", "triton"]
)
@pytest.mark.parametrize("method", ["full", "qlora"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_on_every_path(variant, method, backend, tmp_path):
    assert_matches(variant, tmp_path, backend, method)


# Rounding can tip a router's choice, so in 16 bits every token gets every expert.
@pytest.mark.parametrize("variant", ["mistral", "falcon-7b", "v3"])
def test_flash_attention_gives_what_its_fallback_does(variant, tmp_path):
    write_model(tmp_path, without_choices(VARIANTS[variant]))
    with flash_on_cpu(), Watch() as watch:
        model = load_model(tmp_path, Backend(frozenset([FLASH])), dtype=torch.float16)
        found = loss_and_gradients(model, random_examples(), scale=1024)
    assert watch.ops["aten::_flash_attention_forward"] == 2
    assert_all_close(found, loss_and_gradients(load_model(tmp_path), random_examples()), 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("variant", [*ONE_OF_EACH, "v2, balanced"])
def test_each_family_on_a_gpu(variant, dtype, tmp_path):
    write_model(tmp_path, VARIANTS[variant] if dtype == torch.float32 else without_choices(VARIANTS[variant]))
    backend = choose_backend("triton", detect("cuda"), dtype, read_spec(tmp_path / "config.json").head_dim)
    model = load_model(tmp_path, backend, "cuda", dtype, "qlora", stacked=True)
    assert_grouped_if_it_can_be(model)
    found = loss_and_gradients(model, random_examples(), scale=1024)
    expected = loss_and_gradients(load_model(tmp_path, PLAIN, method="qlora"), random_examples())
    assert_all_close(found, expected, 1e-4 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize(
    ("variant", "lora", "must_merge"),
    [
        *((variant, {}, variant == "deepseek-moe") for variant in ONE_OF_EACH if variant != "falcon-rw"),
        ("falcon-rw with rope", {}, False),
        ("v3", {"targets": ["kv_b_proj"], "also_train": ["gate"]}, False),
        ("v3", {"targets": ["gate_proj", "up_proj", "kv_b_proj"]}, True),
        ("v3", {"targets": ["shared_experts.up_proj", "layers.0.mlp.up_proj"]}, False),
        ("v3", {"targets": ["up_proj"]}, True),
        ("v3", {"targets": ["experts.3.down_proj"]}, True),
        ("v3", {"targets": ["o_proj"], "also_train": ["experts.3"]}, True),
    ],
    ids=str,
)
def test_peft_loads_the_adapter_or_saving_says_that_it_must_be_merged(variant, lora, must_merge, tmp_path, capsys):
    base = write_model(tmp_path / "base", VARIANTS[variant])
    model, examples = load_model(base, method="lora", **lora), random_examples()
    save_adapter(model, ModelFiles(str(base)), tmp_path)
    assert ("must be merged" in capsys.readouterr().err) == must_merge
    if not must_merge:
        theirs = pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained(tmp_path)
        assert distance(all_logits(model, examples), reference.all_logits(theirs, examples)) < 1e-5


@pytest.mark.parametrize(
    ("old", "present"),
    [
        ({"model_type": "RefinedWebModel", "multi_query": True, "parallel_attn": True}, families.FALCON),
        ({"model_type": "RefinedWeb", "n_head_kv": 2, "multi_query": True, "parallel_attn": True}, families.FALCON_40B),
        ({"model_type": "RefinedWebModel", "alibi": True, "bias": True}, families.FALCON_RW),
    ],
)
def test_falcons_old_names_mean_the_same_model(old, present, tmp_path):
    old = old | {"architectures": ["RWForCausalLM"], "vocab_size": 330, "hidden_size": 48, "n_layer": 2, "n_head": 6}
    assert read_spec(write_config(tmp_path / "old", old)) == read_spec(write_config(tmp_path / "new", present))


@pytest.fixture
def balanced(tmp_path):
    return write_model(tmp_path / "balanced", VARIANTS["v2, balanced"])


def test_the_balance_loss_ignores_padding_packing_and_recomputation(balanced):
    model, examples = load_model(balanced), random_examples()
    expected = loss_and_gradients(model, examples)
    model.recomputed = len(model.blocks)
    assert_all_close(loss_and_gradients(model, examples, how=Packing(1)), expected, 1e-5)


def test_the_balance_loss_moves_the_router_and_is_logged_apart(balanced, job, tmp_path, capsys):
    settings = "train.method=full", "train.optimizer=sgd", "train.steps=1"
    router = job.train(f"model.name={balanced}", *settings)["model.layers.1.mlp.gate.weight"]
    loss, (balance,), eval_balance = job.metrics("loss"), job.metrics("balance_loss"), job.metrics("eval_balance_loss")
    assert "balance loss is on" in capsys.readouterr().err
    assert balance > 2 * 0.5 and len(eval_balance) == 2  # even routing would give alpha in each layer

    without = write_model(tmp_path / "without", {k: v for k, v in VARIANTS["v2, balanced"].items() if "aux" not in k})
    assert distance(job.train(f"model.name={without}", *settings)["model.layers.1.mlp.gate.weight"], router) > 1e-5
    assert job.metrics("loss") == pytest.approx(loss, rel=1e-6) and not job.metrics("balance_loss")


@pytest.mark.parametrize("recompute", [False, True])
def test_an_expert_layer_waits_for_the_device_once(balanced, recompute, monkeypatch):
    model, waits, to_list = load_model(balanced, method="qlora"), [], torch.Tensor.tolist
    model.recomputed, (batch,) = 2 * recompute, pack(random_examples(), Packing(512))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: waits.append(1) or to_list(tensor))
    with Watch() as watch:
        Objective().batch_loss(model, batch, 1, 4)[0].backward()
    assert len(waits) == 2 and not {"aten::_local_scalar_dense", "aten::nonzero", "aten::bincount"} & set(watch.ops)


def test_an_expert_layer_that_a_fork_runs_twice_is_recomputed_with_each_calls_own_groups(balanced, monkeypatch):
    once = Experts.forward
    monkeypatch.setattr(Experts, "forward", lambda mlp, x, context: once(mlp, 50 * once(mlp, x, context)[0], context))
    model, examples = load_model(balanced, method="qlora"), random_examples()
    expected = loss_and_gradients(model, examples)
    model.recomputed = len(model.blocks)
    assert_all_close(loss_and_gradients(model, examples), expected, 1e-5)


def test_experts_that_get_no_tokens_get_zero_gradients(balanced):
    model = load_model(balanced, method="qlora")
    loss, metrics = Objective().batch_loss(model, collate({}, Packing()), 1, 1)
    loss.backward()
    assert metrics["balance_loss"] == 0
    assert not any(p.grad is None or p.grad.any() for p in model.parameters() if p.requires_grad)


def test_v3s_selection_bias_stays_frozen_and_fp32(job, tmp_path):
    base, name = write_model(tmp_path / "base", VARIANTS["v3"]), "model.layers.1.mlp.gate.e_score_correction_bias"
    saved = job.train(f"model.name={base}", "train.method=full", "model.dtype=bf16", "train.weight_decay=0.1")
    assert torch.equal(saved[name], load_model(base).get_buffer(name)) and saved[name].abs().min() > 0
    assert reference.load(job.output / "model").config.model_type == "deepseek_v3"


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (families.FALCON, {"activation": "relu"}),
        (families.FALCON, {"apply_residual_connection_post_layernorm": True}),
        (families.FALCON_40B, {"num_kv_heads": 4}),
        (families.V2, {"scoring_func": "sigmoid"}),
        (families.V2, {"topk_method": "noaux_tc"}),
        (families.V2, {"num_experts_per_tok": 13}),
        (families.V3, {"n_group": 5}),
        (families.QWEN2 | {"use_sliding_window": True}, {"layer_types": ["linear_attention"] * 2}),
    ],
    ids=lambda value: json.dumps(value) if len(value) == 1 else "",
)
def test_what_is_not_implemented_is_refused_by_name(base, change, tmp_path):
    with pytest.raises(UserError, match=f"config.json: {next(iter(change))} is "):
        read_spec(write_config(tmp_path, base | change))
