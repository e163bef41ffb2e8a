"""The newer families against transformers, which sees one example at a time."""

import json

import pytest
import torch

from minitune import Backend, UserError
from minitune.checks.fast_paths import choose_backend
from minitune.data.packing import Packing, pack
from minitune.hardware import detect
from minitune.models.families import read_spec
from minitune.ops.backend import FLASH, SINKS
from tests.support import FUSED, GROUPING, PLAIN, assert_all_close, distance, newer, slow_but
from tests.support.flash import flash_on_cpu
from tests.support.newer import BALANCED, ONE_OF_EACH, TEXT, VARIANTS
from tests.support.tiny import (
    all_logits,
    assert_grouped_if_it_can_be,
    load_model,
    loss_and_gradients,
    sharing_examples,
    write_config,
)

WITH_EXPERTS = ["qwen3-moe", "qwen3.5-moe", "gemma-4-moe", "gpt-oss"]


def shortcuts(model):
    return Packing(share=True, skip=True, long_after=model.spec.long_after)


def assert_matches(folder, backend, method):
    """Packed; behind shared prefixes; and so again, with every block recomputed and its input offloaded."""
    ours, examples = load_model(folder, backend, method=method), sharing_examples()
    logits, expected = newer.run(ours, folder, examples)
    assert_all_close(loss_and_gradients(ours, examples), expected, 3e-5)
    assert distance(all_logits(ours, examples), logits) < 1e-5
    if ours.spec.balance_alpha == 0:
        (batch,) = pack(examples, shortcuts(ours))
        assert batch.segments.key_index is not None
        assert_all_close(loss_and_gradients(ours, examples, shortcuts(ours)), expected, 3e-5)
    ours.recomputed, ours.offloaded = len(ours.blocks), True
    how = Packing() if ours.spec.balance_alpha else shortcuts(ours)
    assert_all_close(loss_and_gradients(ours, examples, how), expected, 3e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_loss_and_every_gradient(variant, tmp_path):
    assert_matches(newer.write(tmp_path, VARIANTS[variant]), FUSED, "full")


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_qlora(variant, tmp_path):
    assert_matches(newer.write(tmp_path, VARIANTS[variant]), FUSED, "qlora")


@pytest.mark.parametrize("variant", slow_but(["qwen3.5", "gemma-4", "gpt-oss"], TEXT))
def test_the_reference_code(variant, tmp_path):
    assert_matches(newer.write(tmp_path, VARIANTS[variant]), PLAIN, "full")


@pytest.mark.parametrize("method", ["full", "qlora"])
@pytest.mark.parametrize("variant", WITH_EXPERTS)
def test_grouped_experts(variant, method, tmp_path):
    ours = load_model(newer.write(tmp_path, VARIANTS[variant]), GROUPING, method=method)
    layers = [module for name, module in ours.named_modules() if name.endswith(".experts")]
    assert layers and all(experts.is_grouped for experts in layers)
    examples = sharing_examples()
    assert_all_close(loss_and_gradients(ours, examples), newer.run(ours, tmp_path, examples)[1], 3e-5)


@pytest.mark.parametrize("variant", ["qwen3-moe", "qwen3-moe, sparser", "qwen3.5-moe", "gpt-oss"])
def test_the_balance_loss_is_pooled_over_the_layers(variant, tmp_path):
    assert_matches(newer.write(tmp_path, VARIANTS[variant] | BALANCED), FUSED, "full")


@pytest.mark.parametrize(
    "variant", slow_but(["gemma-4-e with a tower", "gemma-3", "qwen3-moe", "phi-4-mini"], VARIANTS)
)
def test_a_config_that_transformers_has_saved_again_means_the_same(variant, tmp_path):
    resaved = newer.write(tmp_path / "resaved", VARIANTS[variant], resaved=True)
    assert read_spec(resaved / "config.json") == read_spec(write_config(tmp_path, VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma-4-e", "gpt-oss", "phi-4-mini"])
def test_flash_attention_gives_what_its_fallback_does(variant, tmp_path):
    newer.write_for_16_bits(tmp_path, VARIANTS[variant])
    examples = sharing_examples()
    with flash_on_cpu():
        model = load_model(tmp_path, Backend(frozenset([FLASH, SINKS])), dtype=torch.float16)
        found = loss_and_gradients(model, examples, shortcuts(model), scale=128)
    assert_all_close(found, loss_and_gradients(load_model(tmp_path), examples), 0.02)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=[pytest.mark.slow, pytest.mark.interpreter]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_each_family_through_the_kernels_gives_what_the_reference_code_does(variant, dtype, device, tmp_path):
    newer.write_for_16_bits(tmp_path, VARIANTS[variant])
    backend = choose_backend("triton", detect(device), dtype, read_spec(tmp_path / "config.json").head_dim)
    model, examples = load_model(tmp_path, backend, device, dtype, "qlora", stacked=True), sharing_examples()[:3]
    assert_grouped_if_it_can_be(model)
    found = loss_and_gradients(model, examples, shortcuts(model), scale=128)
    expected = loss_and_gradients(load_model(tmp_path, PLAIN, method="qlora"), examples)
    assert_all_close(found, expected, 1e-4 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize(
    ("base", "change"),
    [
        (newer.SMOLLM3, {"no_rope_layers": [1, 0]}),
        (newer.QWEN3_MOE, {"num_experts_per_tok": 7}),
        (newer.QWEN3_5, {"layer_types": ["sliding_attention"] * 3}),
        (newer.QWEN3_5, {"attn_output_gate": False}),
        (newer.QWEN3_5, {"linear_num_key_heads": 3}),
        (newer.QWEN3_5_MOE, {"mlp_only_layers": [0]}),
        (newer.GEMMA3, {"attn_logit_softcapping": 50.0}),
        (newer.GEMMA3, {"use_bidirectional_attention": True}),
        (newer.GEMMA3, {"hidden_activation": "relu"}),
        (newer.GEMMA4, {"use_bidirectional_attention": "all"}),
        (newer.GEMMA4, {"num_global_key_value_heads": 4}),
        (newer.GEMMA4, {"per_layer_config": {"0": {"intermediate_size": 8}}}),
        (newer.GEMMA4_E, {"num_kv_shared_layers": 4}),
        (newer.GEMMA4_E, {"vocab_size_per_layer_input": 300}),
        (newer.GPT_OSS, {"layer_types": ["linear_attention"] * 2}),
        (newer.PHI3, {"partial_rotary_factor": 0.4}),
        (newer.PHI3, {"attention_bias": True}),
        (newer.MINISTRAL3, {"partial_rotary_factor": 0.5}),
        (VARIANTS["devstral"], {"architectures": ["Mistral3ForTokenClassification"]}),
    ],
    ids=lambda value: json.dumps(value) if len(value) == 1 else "",
)
def test_what_is_not_implemented_is_refused_by_name(base, change, tmp_path):
    with pytest.raises(UserError, match=f"config.json: {next(iter(change))} is "):
        read_spec(write_config(tmp_path, base | change))


def test_a_misspelt_kind_of_rope_is_blamed_before_the_settings_that_it_would_allow(tmp_path):
    full = {"rope_type": "proportionl", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    config = newer.GEMMA4 | {"rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": 1e4}}}
    with pytest.raises(UserError, match='rope_type is "proportionl"'):
        read_spec(write_config(tmp_path, config))


def test_a_fault_in_a_wrappers_text_config_is_placed_there(tmp_path):
    config = newer.wrapped("mistral3", newer.QWEN3_5)
    with pytest.raises(UserError, match=r"config\.json: text_config: model_type is .* \"mistral\" or \"ministral3\""):
        read_spec(write_config(tmp_path, config))
