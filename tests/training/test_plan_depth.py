"""A few blocks and a few experts, extended, against a trace of them all with PyTorch's own fake tensors."""

from dataclasses import astuple, replace

import pytest
from torch._subclasses import FakeTensorMode

from minitune import Objective
from minitune.hardware import Hardware
from minitune.planner import few_experts, trace
from minitune.planner.depth import stand_ins
from minitune.training.objective import next_token_loss
from tests.support import H100, RTX4090, T4, newer, slow_but
from tests.support.families import MOE, ONE_OF_EACH, QWEN2, VARIANTS
from tests.support.plans import planner_for
from tests.support.tiny import LLAMA

pytestmark = pytest.mark.unhurried
CPU = Hardware("cpu", "CPU", 2**34, bf16=False)
LAYERS = 7
QLORA = "model.quantize=nf4"
FULL = "train.method=full"
SHARDED = "train.devices=2", "train.shard=all"
SIZES = "data.max_length=65", "train.micro_tokens=128", "train.batch_size=8"
WAYS = {
    "kept": (H100, [QLORA, "train.recompute=none"]),
    "recomputed": (CPU, ["train.recompute=all", "lora.dropout=0.1"]),
    "offloaded": (T4, [QLORA, "train.offload=activations", "train.batch_size=2"]),
    "sharded": (RTX4090, [FULL, *SHARDED, "train.recompute=none", "train.optimizer=adamw8bit"]),
    "shards on the host": (H100, [QLORA, *SHARDED, "train.offload=all", "train.recompute=all"]),
    "full, in one pass": (CPU, [FULL, "train.recompute=none", "train.batch_size=2"]),
}
CASES = {f"{family}: {way}": (VARIANTS[family], *WAYS[way]) for family in ONE_OF_EACH for way in WAYS}
UNSAID = {"layer_types": None, "no_rope_layers": None, "full_attention_interval": 2}
NEWER = {name: newer.VARIANTS[name] | UNSAID for name in ("smollm3", "qwen3.5", "gemma-3", "gpt-oss")}
NEWER["gpt-oss"] |= {"num_local_experts": 4}
CASES |= {f"{name}: {way}": (shape, *WAYS[way]) for name, shape in NEWER.items() for way in ("kept", "offloaded")}
WINDOWS = QWEN2 | {"use_sliding_window": True, "max_window_layers": 3}
CASES |= {
    "windows above": (WINDOWS, T4, ["train.recompute=none"]),
    "experts in every other block": (VARIANTS["deepseek-moe, sparser"], *WAYS["sharded"]),
    "balanced": (VARIANTS["v3, balanced"], *WAYS["recomputed"]),
    "one adapter": (LLAMA, H100, ["lora.targets=[layers.2.mlp.up_proj]", "train.offload=activations"]),
}


def trace_everything(monkeypatch):
    monkeypatch.setattr("minitune.planner.plan.stand_ins", lambda model: list(range(len(model.blocks))))
    monkeypatch.setattr(few_experts, "MOST_TRACED", 1000)
    monkeypatch.setattr(trace, "QuickFakeMode", lambda: FakeTensorMode(allow_non_fake_inputs=True))


def deep(shape, layers=LAYERS):
    return shape | {"num_hidden_layers": layers}


def assert_bounds(found, expected, within):
    assert expected.peak_bytes <= found.peak_bytes <= (1 + within) * expected.peak_bytes
    assert expected.host_bytes <= found.host_bytes <= (1 + within) * expected.host_bytes


@pytest.mark.parametrize("case", slow_but(["qwen3: kept", "falcon-7b: offloaded"], CASES))
def test_a_few_blocks_give_what_the_whole_depth_does(case, tmp_path, monkeypatch):
    shape, hardware, settings = CASES[case]
    if "n_routed_experts" in shape:
        shape = shape | {"n_routed_experts": 4, "n_group": 2, "topk_group": 2}
    planner = planner_for(tmp_path, deep(shape), hardware, *SIZES, *settings)
    found = planner.plan()
    assert len(set(planner.stand_ins)) < LAYERS
    trace_everything(monkeypatch)
    expected = planner_for(tmp_path, deep(shape), hardware, *SIZES, *settings).plan()
    assert_bounds(found, expected, within=0.001)
    assert astuple(found.work) == pytest.approx(astuple(expected.work), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_blocks_that_borrow_keys_are_traced_with_those_that_lend_them(way, tmp_path, monkeypatch):
    types = ([newer.SLIDING] * 3 + [newer.FULL]) * 4
    shape = deep(newer.GEMMA4_E, len(types)) | {"layer_types": types, "num_kv_shared_layers": 8}
    hardware, settings = WAYS[way]
    found = planner_for(tmp_path, shape, hardware, *SIZES, *settings).plan()
    trace_everything(monkeypatch)
    assert_bounds(found, planner_for(tmp_path, shape, hardware, *SIZES, *settings).plan(), within=0.05)


MIXED = {"llama": (LLAMA, [QLORA]), "sharded": (LLAMA, [FULL, *SHARDED]), "falcon": (VARIANTS["falcon-7b"], [])}
MIXED |= {"balanced": (VARIANTS["v3, balanced"], [QLORA])}


@pytest.mark.parametrize("case", slow_but(["llama"], MIXED))
def test_two_traces_give_what_recomputing_some_blocks_does(case, tmp_path, monkeypatch):
    shape, settings = MIXED[case]

    def plan(*more):
        return planner_for(tmp_path, deep(shape), H100, *SIZES, "train.offload=none", *settings, *more).plan()

    kept, recomputed = (plan(f"train.recompute={way}").peak_bytes for way in ("none", "all"))
    found = plan(f"train.memory={(kept + recomputed) / 2000}kB")
    assert 0 < found.layout.recomputed < LAYERS and not found.problem

    def pass_with_as_many_recomputed(tracer, learner, workload):
        learner.model.recomputed = found.layout.recomputed
        return one_pass(tracer, learner, workload)

    one_pass = trace.Tracer._pass
    monkeypatch.setattr(trace.Tracer, "_pass", pass_with_as_many_recomputed)
    trace_everything(monkeypatch)
    assert_bounds(found, plan("train.recompute=none"), within=0.005)


@pytest.mark.parametrize("way", slow_but([], WAYS))
def test_three_experts_give_what_a_loop_over_them_all_does(way, tmp_path, monkeypatch):
    hardware, settings = WAYS[way]
    shape = MOE | {"n_routed_experts": 18, "first_k_dense_replace": 0, "moe_intermediate_size": 64}
    hardware = RTX4090 if hardware is H100 else hardware  # which has no grouped matmul
    found = planner_for(tmp_path, shape, hardware, *SIZES, *settings).plan()
    trace_everything(monkeypatch)
    expected = planner_for(tmp_path, shape, hardware, *SIZES, *settings).plan()
    assert_bounds(found, expected, within=0.02)
    assert found.work.flops == pytest.approx(expected.work.flops, rel=0.01)
    if not found.layout.shard:  # FSDP has launches of its own for each weight
        assert found.work.launches == pytest.approx(expected.work.launches, rel=0.02)


@pytest.mark.slow
def test_an_objective_that_calls_the_model_three_times_is_extended_too(tmp_path, monkeypatch):
    def thrice(model, batch):
        with model.adapters_off():
            reference, _ = next_token_loss(model, batch)
        return next_token_loss(model, batch)[0] + next_token_loss(model, batch)[0] - reference, {}

    def plan():
        settings = *SIZES, "train.recompute=none", "train.offload=none"
        return planner_for(tmp_path, deep(LLAMA), H100, *settings, objective=replace(Objective(), loss=thrice)).plan()

    found = plan()
    trace_everything(monkeypatch)
    assert_bounds(found, plan(), within=0.001)


@pytest.mark.parametrize(
    ("shape", "n_traced"), [(LLAMA, 3), (WINDOWS, 6), (MOE, 4), (MOE | {"moe_layer_freq": 2}, 6)], ids=range(4)
)
def test_few_blocks_are_traced_however_deep_the_model(shape, n_traced, tmp_path):
    shape = deep(shape, 40) | {"n_routed_experts": 3}
    assert len(set(stand_ins(planner_for(tmp_path, shape, CPU).model))) <= n_traced
