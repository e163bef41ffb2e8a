"""Whole models with every fast path on: the reference code's results, in few launches."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minitune import Backend, RoutedExperts
from minitune.checks.fast_paths import choose_backend
from minitune.config.reader import read_config
from minitune.data.packing import Packing, pack
from minitune.distributed.launch import on_every_rank
from minitune.layers.experts import stack_adapters
from minitune.ops.backend import KERNELS
from minitune.run.fork import Fork
from minitune.run.loop import run_rank
from minitune.training.objective import next_token_loss
from tests.support import H100, PLAIN, assert_all_close, slow_but
from tests.support.families import ONE_OF_EACH, VARIANTS
from tests.support.tiny import (
    LLAMA,
    LLAMA_8B,
    load_model,
    loss_and_gradients,
    meta_model,
    random_examples,
    write_config,
    write_model,
)

# All that can run on a CPU.
EVERY_PATH = Backend(frozenset(KERNELS))
FAMILIES = {"llama": LLAMA} | {name: VARIANTS[name] for name in ONE_OF_EACH}
DEEPSEEK_V2_LITE = {
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "aux_loss_alpha": 0.001,
}


class HostWork(TorchDispatchMode):
    """Counts launches, which are all ops but views and allocations."""

    def __init__(self):
        super().__init__()
        self.launches = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and op.name() != "aten::_unsafe_view" and "empty" not in op.name():
            self.launches[op.name()] += 1
        return op(*args, **kwargs or {})


def stack_as_loading_does(model):
    for experts in [module for module in model.modules() if isinstance(module, RoutedExperts)]:
        for _, weights, _, _ in experts.grouped_projections():
            for weight, row in zip(weights, torch.stack([weight.words for weight in weights]), strict=True):
                weight.words = row
    stack_adapters(model)


def work_of_second_pass(config, folder, monkeypatch):
    work = HostWork()

    def count_in_place_of_launching(kernel, grid):
        return lambda *arguments, **options: work.launches.update([f"{kernel.fn.__module__}.{kernel.fn.__name__}"])

    kernel = pytest.importorskip("minitune.kernels.tiles").tile_rows
    monkeypatch.setattr(type(kernel), "__getitem__", count_in_place_of_launching)
    backend = choose_backend("auto", H100, torch.bfloat16, 128)
    model = meta_model(write_config(folder, config), backend, torch.bfloat16, "qlora", rank=16)
    stack_as_loading_does(model)
    (batch,) = pack(random_examples((200, 56)), Packing())
    batch = batch.to(torch.device("meta"))
    next_token_loss(model, batch)[0].backward()
    work.launches.clear()
    with work, model.collect_balance_losses() as balance_losses:
        sum([next_token_loss(model, batch)[0], *balance_losses]).backward()
    return work


def work_of_a_block(config, folder, monkeypatch):
    """Forward and backward, in a micro-batch that is not its step's first."""
    two, three = (work_of_second_pass(config | {"num_hidden_layers": n}, folder, monkeypatch) for n in (2, 3))
    launches = three.launches - two.launches
    print(f"a block: {launches.total()} launches")  # `pytest -rP` shows it
    return launches


def test_the_launches_of_an_8b_qlora_block_on_an_h100(tmp_path, monkeypatch):
    launches = work_of_a_block(LLAMA_8B, tmp_path, monkeypatch)
    assert launches["minitune.kernels.lora._split"] == 4 and launches["aten::add_.Tensor"] == 0
    assert launches.total() <= 65, launches


def test_the_launches_of_a_deepseek_v2_lite_qlora_block_on_an_h100(tmp_path, monkeypatch):
    launches = work_of_a_block(DEEPSEEK_V2_LITE, tmp_path, monkeypatch)
    assert (
        launches["minitune.kernels.grouped_experts._matmul"] == 3 * 6 and launches["aten::_foreach_add_.List"] == 3 * 2
    )
    assert launches.total() <= 170, launches


@pytest.mark.parametrize(
    ("config", "most"),
    [
        (
            LLAMA_8B
            | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
            105,
        ),
        (LLAMA_8B | {"model_type": "qwen3_5_text", "rope_theta": 1e7}, 129),
    ],
    ids=["qwen3-moe", "qwen3.5"],
)
def test_the_launches_of_qwens_blocks(config, most, tmp_path, monkeypatch):
    launches = work_of_a_block(config, tmp_path, monkeypatch)
    assert launches.total() <= most, launches


def test_the_launches_do_not_grow_with_the_experts(tmp_path, monkeypatch):
    config = DEEPSEEK_V2_LITE | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    few, many = (work_of_second_pass(config | {"n_routed_experts": n}, tmp_path, monkeypatch) for n in (8, 16))
    assert few.launches == many.launches


@pytest.mark.interpreter
@pytest.mark.parametrize("variant", slow_but(["qwen3"], FAMILIES))
def test_every_family_over_two_passes_equals_the_reference_code(variant, tmp_path):
    folder, results = write_model(tmp_path, FAMILIES[variant]), []
    for backend in (EVERY_PATH, PLAIN):
        model = load_model(folder, backend, method="qlora", stacked=True, rslora=True)
        model.recomputed = 1
        results.append(loss_and_gradients(model, random_examples((9, 12)), Packing(16)))
    assert_all_close(*results, 2e-5)


def run_with_every_path(config, ranks):
    """No start-up check may switch one off."""
    with patch("minitune.weights.source.checked_backend", return_value=EVERY_PATH) as choice:
        run_rank(config, True, Fork(), ranks)
    assert choice.called


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("variant", FAMILIES)
def test_every_family_on_two_ranks_equals_the_reference_code_on_one(job, variant, tmp_path):
    """Each rank makes several passes. A step of SGD with no clipping is its gradient."""
    settings = f"model.name={write_model(tmp_path / 'base', FAMILIES[variant])}", "model.quantize=nf4", "data.eval=null"
    settings += "train.optimizer=sgd", "train.lr=0.1", "train.max_grad_norm=null", "train.steps=2"
    expected = job.train(*settings, "train.kernels=plain")
    losses = job.metrics("loss")
    shard = "none" if variant in ("qwen3", "deepseek-moe") else "all"
    config = read_config(job.config, [*settings, "train.devices=2", f"train.shard={shard}", "train.micro_tokens=64"])
    on_every_rank(config.train, partial(run_with_every_path, config))
    assert_all_close(job.saved(), expected, 2e-5)
    assert job.metrics("loss") == pytest.approx(losses, rel=1e-5)
