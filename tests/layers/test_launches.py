"""Whole models with every fast path on: the plain code's results, in few launches."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from minitune.data.packing import Packing, pack
from minitune.ops.backend import choose_backend
from minitune.training.objective import next_token_loss
from tests.support import H100, PLAIN, TRITON, assert_all_close, slow_but
from tests.support.families import ONE_OF_EACH, VARIANTS
from tests.support.tiny import (
    LLAMA_8B,
    load_model,
    loss_and_gradients,
    meta_model,
    random_examples,
    write_config,
    write_model,
)


class Launches(TorchDispatchMode):
    """Counts every op but views and allocations."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.counts[op.name()] += 1
        return op(*args, **kwargs or {})


def launches_of_second_pass(layers, folder, monkeypatch):
    launches = Launches()

    def count_in_place_of_launching(kernel, grid):
        return lambda *arguments, **options: launches.counts.update([f"{kernel.fn.__module__}.{kernel.fn.__name__}"])

    kernel = pytest.importorskip("minitune.kernels.tiles").tile_rows
    monkeypatch.setattr(type(kernel), "__getitem__", count_in_place_of_launching)
    config = write_config(folder, LLAMA_8B | {"num_hidden_layers": layers})
    backend = choose_backend("auto", H100, torch.bfloat16, 128)
    model = meta_model(config, backend, torch.bfloat16, "qlora", rank=16)
    (batch,) = pack(random_examples((200, 56)), Packing())
    for _ in range(2):
        launches.counts.clear()
        with launches:
            next_token_loss(model, batch.to(torch.device("meta")))[0].backward()
    return launches.counts


def test_the_launches_of_an_8b_qlora_block_on_an_h100(tmp_path, monkeypatch):
    shallow, deeper = (launches_of_second_pass(layers, tmp_path, monkeypatch) for layers in (2, 3))
    block = deeper - shallow
    assert block["minitune.kernels.lora._store"] == 4 and block["aten::add_.Tensor"] == 0
    assert block.total() <= 76, block


@pytest.mark.interpreter
@pytest.mark.parametrize("variant", slow_but(["qwen3"], ONE_OF_EACH))
def test_every_family_over_two_passes_equals_the_plain_code(variant, tmp_path):
    folder, results = write_model(tmp_path, VARIANTS[variant]), []
    for backend in (TRITON, PLAIN):
        model = load_model(folder, backend, method="qlora", rslora=True)
        model.recomputed = 1
        results.append(loss_and_gradients(model, random_examples((9, 12)), Packing(16)))
    assert_all_close(*results, 2e-5)


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_every_family_on_two_ranks_equals_the_plain_code_on_one(job, variant, tmp_path):
    """Each rank makes two passes. A step of SGD with no clipping is its gradient."""
    settings = f"model.name={write_model(tmp_path / 'base', VARIANTS[variant])}", "model.quantize=nf4", "data.eval=null"
    settings += "train.optimizer=sgd", "train.lr=0.1", "train.max_grad_norm=null", "train.steps=2"
    expected = job.train(*settings, "train.kernels=plain")
    losses = job.metrics("loss")
    shard = "none" if variant == "qwen3" else "all"
    layout = "train.devices=2", f"train.shard={shard}", "train.micro_tokens=64", "train.kernels=triton"
    assert_all_close(job.train(*settings, *layout), expected, 2e-5)
    assert job.metrics("loss") == pytest.approx(losses, rel=1e-5)
