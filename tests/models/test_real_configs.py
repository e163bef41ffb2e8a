"""The configs and tensor indexes of real models, on the meta device."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from minitune import Backend, Decoder
from minitune.layers.experts import RouterLinear
from minitune.models.families import read_spec
from minitune.ops.backend import FLASH
from minitune.weights.key_mapping import StoredWeights
from minitune.weights.load import base_weights
from minitune.weights.storage import Storage
from tests.support import FUSED
from tests.support.real_configs import config_of, cut_short
from tests.support.steps import step_on_meta
from tests.support.tiny import meta_model, random_examples

PARAMETERS = {
    "DeepSeek-R1-Distill-Llama-8B": 8_030_261_248,
    "DeepSeek-V2-Lite": 15_706_484_224,
    "DeepSeek-V3": 671_026_404_352,
    "Llama-2-7b-hf": 6_738_415_616,
    "Llama-3.1-70B-Instruct": 70_553_706_496,
    "Llama-3.1-8B": 8_030_261_248,
    "Llama-3.2-1B-Instruct": 1_235_814_400,
    "Mistral-7B-v0.1": 7_241_732_096,
    "Qwen2.5-7B-Instruct": 7_615_616_512,
    "Qwen3-8B": 8_190_735_360,
    "deepseek-coder-6.7b-instruct": 6_740_512_768,
    "deepseek-llm-7b-chat": 6_910_365_696,
    "deepseek-moe-16b": 16_375_728_128,
    "falcon-40b-RW": 41_303_293_952,
    "falcon-7b-instruct": 6_921_720_704,
    "falcon-7b-instruct-RW": 6_921_720_704,
    "pygmalion-7b": 6_738_415_616,
    "unsloth-llama-3-8b-Instruct-bnb-4bit": 8_030_261_248,
}
PARAMETERS |= {  # of the text model
    "Devstral-Small-2-24B-Instruct": 23_572_403_200,
    "Phi-3-mini-128k-instruct": 3_821_079_552,
    "Qwen3-30B-A3B": 30_532_122_624,
    "Qwen3-30B-A3B-FP8": 30_532_122_624,
    "Qwen3.5-27B": 26_895_998_464,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "Qwen3.5-9B": 8_953_803_264,
    "SmolLM3-3B": 3_075_098_624,
    "gemma-3-1b-it": 999_885_952,
    "gemma-3-27b-it": 27_009_346_304,
    "gemma-4-26B-A4B": 25_233_141_760,
    "gemma-4-31B-it": 30_697_345_280,
    "gpt-oss-20b": 20_914_757_184,
    "phi-4": 14_659_507_200,
}
STORAGE = {
    "DeepSeek-V3": "fp8",
    "Devstral-Small-2-24B-Instruct": "fp8",
    "Qwen3-30B-A3B-FP8": "fp8",
    "gpt-oss-20b": "mxfp4",
    "unsloth-llama-3-8b-Instruct-bnb-4bit": "nf4",
}
INDEXES = {
    "SmolLM3-3B": "model.safetensors.index.json",
    "DeepSeek-V2-Lite": "model.safetensors.index.json",
    "deepseek-coder-6.7b-instruct": "model.safetensors.index.json",
    "falcon-40b-RW": "pytorch_model.bin.index.json",
    "falcon-7b-instruct": "pytorch_model.bin.index.json",
    "pygmalion-7b": "model.safetensors.index.json",
}
ONE_OF_EACH = ["Llama-3.1-8B", "Mistral-7B-v0.1", "Qwen3-8B", "falcon-7b-instruct-RW", "DeepSeek-V2-Lite"]
ONE_OF_EACH += ["Qwen3.5-9B", "gemma-4-31B-it", "gpt-oss-20b"]
MANY_EXPERTS = {"DeepSeek-V3", "Qwen3-30B-A3B-FP8", "Qwen3.5-35B-A3B"}


def every_config(quick):
    """Those that are not among the `quick` ones run under `-m slow`."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in PARAMETERS]


def test_the_files_named_here_exist():
    """Or a misspelt name would only skip its tests."""
    needed = [config_of(name) for name in PARAMETERS]
    needed += [config_of(name).with_name(index) for name, index in INDEXES.items()]
    assert not [path for path in needed if not path.exists()]


@pytest.mark.parametrize("name", every_config(quick=PARAMETERS.keys() - MANY_EXPERTS))
def test_parameter_counts_and_tensor_names(name):
    path = config_of(name)
    model = Decoder(read_spec(path), torch.bfloat16, FUSED)
    assert sum(p.numel() for p in model.parameters()) == PARAMETERS[name] and all(p.is_meta for p in model.parameters())
    assert Storage.read(path).kind == STORAGE.get(name, "dense")
    if name in INDEXES:
        index = path.with_name(INDEXES[name])
        names = list(json.loads(index.read_text())["weight_map"])
        checkpoint = SimpleNamespace(names=names, shape=lambda name: [model.spec.hidden])  # an index has no shapes
        stored = StoredWeights(model.spec, base_weights(model), checkpoint)
        assert (stored.missing, stored.extra) == ([], [])


def assert_takes_a_qlora_step(path):
    model = meta_model(path, Backend(frozenset([FLASH])), torch.bfloat16, "qlora")
    model.recomputed = len(model.blocks)
    numbers = step_on_meta(model, random_examples((300, 100)), 512)
    trained = [p for p in model.parameters() if p.requires_grad]
    adapted = [linear for linear in model.linears().values() if not isinstance(linear, RouterLinear)]
    assert all(p.grad.shape == p.shape for p in trained) and len(trained) == 2 * len(adapted)
    assert ("balance_loss" in numbers) == ("aux_loss_alpha" in path.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", every_config(quick=ONE_OF_EACH))
def test_a_qlora_step_on_two_layers(name, tmp_path):
    assert_takes_a_qlora_step(cut_short(name, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PARAMETERS if not re.search("V2|V3|moe|-A[0-9]|oss", name)])
def test_a_qlora_step_on_a_whole_dense_model(name):
    assert_takes_a_qlora_step(config_of(name))


def test_experts_take_about_half_a_byte_a_weight(tmp_path):
    model = meta_model(
        cut_short("DeepSeek-V2-Lite", tmp_path), dtype=torch.bfloat16, method="qlora", targets=["o_proj"]
    )
    stored = sum(tensor.nbytes for tensor in model.get_submodule("model.layers.1.mlp.experts").state_dict().values())
    assert stored / (64 * 3 * 2048 * 1408) == pytest.approx(0.516, abs=0.001)
