"""The CUDA path without a GPU: an 8B step on the meta device, with every launch compiled."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.newer import QWEN3_5
from tests.support.real_configs import cut_short
from tests.support.tiny import LLAMA_8B, write_config

SHARED_MEMORY_KIB = {"T4": 64, "A100": 163, "RTX4090": 99, "H100": 227}  # the most that one block may have
LAUNCHES = {
    "rmsnorm._forward",
    "rmsnorm._backward",
    "rope._rotate",
    "swiglu._forward",
    "swiglu._backward",
    "nf4._dequantize",
    "adamw8bit._update",
    "lora._join",
    "lora._split",
    "cross_entropy._cross_entropy",
    "divergence._divergence",
    "cached_attention._attend",
    "cached_attention._join",
}


def trace(card, folder):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.cuda_trace", card, str(folder)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def qlora_weight_bytes(layers):
    """Of the 8B model with so many of its 32 layers."""
    embedding_and_head = 2 * 128256 * 4096 * 2
    blocks = 6_979_321_856 * 0.516
    adapters = 41_943_040 * 4
    return embedding_and_head + (blocks + adapters) * layers / 32


# Between them, a T4 and an H100 take both sides of each choice: fp16 or bf16, flash attention or not, FP8 or not.
@pytest.mark.parametrize(
    "card",
    ["T4", pytest.param("A100", marks=pytest.mark.slow), pytest.param("RTX4090", marks=pytest.mark.slow), "H100"],
)
def test_a_step_compiles_within_the_gpu_needs_no_host_sync_and_stays_4_bit(card, tmp_path):
    write_config(tmp_path, LLAMA_8B | {"num_hidden_layers": 2})
    report = trace(card, tmp_path)
    expected = LAUNCHES | ({"grouped_experts._matmul", "grouped_experts._outer"} if card != "T4" else set())
    expected |= {"fp8._cast"} if card in ("RTX4090", "H100") else set()
    assert {kernel["name"] for kernel in report["kernels"]} == expected
    assert not [kernel for kernel in report["kernels"] if kernel["shared"] > SHARED_MEMORY_KIB[card] * 1024]
    assert not [kernel for kernel in report["kernels"] if kernel["spilled"]]
    assert any("flash_attention" in op for op in report["qlora"]["ops"]) == (card != "T4")
    assert report["qlora"]["weights"] == pytest.approx(qlora_weight_bytes(layers=2), rel=0.001)
    if card != "T4":
        assert report["qlora"]["ops"]["aten::_flash_attention_backward"] == 2 * 2
        # Two blocks' dense weights would be 0.8 GiB more.
        assert report["qlora"]["peak"] - report["qlora"]["weights"] < 0.75 * 2**30


OTHER_FAMILIES = [
    "falcon-7b-instruct",
    "falcon-40b-RW",
    "Qwen3-8B",
    "Mistral-7B-v0.1",
    "DeepSeek-V2-Lite",
    "DeepSeek-V3",
    "Qwen3.5-35B-A3B",
    "gemma-3-27b-it",
    "gemma-4-26B-A4B",
    "gpt-oss-20b",
    "Phi-3-mini-128k-instruct",
]


@pytest.mark.slow
@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_the_other_families_compile_at_their_real_widths(name, card, tmp_path):
    cut_short(name, tmp_path, n_routed_experts=16)
    kernels = trace(card, tmp_path)["kernels"]
    assert {"rope._rotate", "nf4._dequantize", "cross_entropy._cross_entropy"} <= {kernel["name"] for kernel in kernels}
    assert not [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY_KIB[card] * 1024]


@pytest.mark.slow
@pytest.mark.parametrize("card", ["A100", "RTX4090", "H100"])
def test_the_delta_rules_kernels_fit_the_gpu_at_their_real_widths(card, tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
    write_config(tmp_path, QWEN3_5 | sizes | {"linear_num_value_heads": 48})
    kernels = [kernel for kernel in trace(card, tmp_path)["kernels"] if kernel["name"].startswith("delta_rule.")]
    assert {kernel["name"] for kernel in kernels} == {
        f"delta_rule._{name}" for name in ("solve", "forward", "backward", "gradients")
    }
    assert not [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY_KIB[card] * 1024]
    assert max(kernel["spilled"] for kernel in kernels) <= 96  # bytes a thread, beside the 1,020 of its registers


@pytest.mark.slow
def test_an_8b_qlora_step_needs_no_host_sync_and_stays_4_bit(tmp_path):
    write_config(tmp_path, LLAMA_8B)
    report = trace("A100", tmp_path)["qlora"]
    assert report["ops"]["aten::_flash_attention_backward"] == 2 * 32
    assert report["weights"] == pytest.approx(qlora_weight_bytes(layers=32), rel=0.001)
    assert report["peak"] < 7.5 * 2**30  # dense, the weights alone are 15 GiB
