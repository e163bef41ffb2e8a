"""Every way of doing less work gives the plain path's loss and gradients."""

import numpy as np
import pytest
import torch

from minitune import Backend, Example
from minitune.checks.fast_paths import choose_backend
from minitune.data.packing import Packing, pack
from minitune.hardware import detect
from minitune.ops import offload
from minitune.ops.backend import FLASH
from minitune.training.objective import next_token_loss
from tests.support import PLAIN, assert_all_close, slow_but
from tests.support.families import ONE_OF_EACH, VARIANTS, without_choices
from tests.support.flash import flash_on_cpu
from tests.support.memory import Watch
from tests.support.tiny import load_model, loss_and_gradients, random_examples, sharing_examples, write_model

ALL_ON = Packing(160, share=True, skip=True)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(offload, "MLP_TOKENS", 40)
    monkeypatch.setattr("minitune.ops.attention.TILE", 10)


def lean(model):
    model.recomputed, model.offloaded = len(model.blocks), True
    return model


@pytest.mark.parametrize("method", ["qlora", "full"])
@pytest.mark.parametrize(
    "variant",
    slow_but(["qwen3", "mistral", "falcon-rw", "v3"], [*ONE_OF_EACH, "falcon-11b", "qwen2 with a window above"]),
)
def test_every_family(variant, method, tmp_path):
    write_model(tmp_path, VARIANTS[variant])
    expected = loss_and_gradients(load_model(tmp_path, PLAIN, method=method), sharing_examples(), Packing(1))
    found = loss_and_gradients(lean(load_model(tmp_path, method=method)), sharing_examples(), ALL_ON)
    assert_all_close(found, expected, 3e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", ["mistral", "falcon-7b", "v3"])
def test_through_flash_attention(variant, device, tmp_path):
    write_model(tmp_path, without_choices(VARIANTS[variant]))
    expected = loss_and_gradients(load_model(tmp_path, PLAIN, method="lora"), sharing_examples(), Packing(1))
    backend = (
        Backend(frozenset([FLASH])) if device == "cpu" else choose_backend("auto", detect("cuda"), torch.float16, 8)
    )
    model = lean(load_model(tmp_path, backend, device, torch.float16, "lora"))
    with flash_on_cpu() if device == "cpu" else torch.enable_grad():
        assert_all_close(loss_and_gradients(model, sharing_examples(), ALL_ON, scale=1024), expected, 0.03)


def test_chunks_and_offloading_repeat_dropout(tiny):
    model, results = lean(load_model(tiny, method="lora", dropout=0.3)), []
    for model.recomputed in (0, 1, 2):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, sharing_examples(), ALL_ON))
    assert_all_close(results[1], results[0], 1e-6)
    assert_all_close(results[2], results[0], 1e-6)


def test_the_last_layer_runs_from_each_examples_first_supervised_row(tiny):
    model, rows = load_model(tiny, method="lora"), []
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    (batch,) = pack([Example(np.arange(40, dtype=np.int32), np.isin(np.arange(40), [30, 33]))], ALL_ON)
    next_token_loss(model, batch)
    assert rows == [48, 4 + 1]  # of the 33 tokens before the last target, rows 29 to 32; and one of padding


def matmuls_in_backward(model):
    loss, _ = next_token_loss(model, pack(random_examples(), Packing())[0])
    with Watch() as watch:
        loss.backward()
    return watch.ops["aten::mm"] + watch.ops["aten::mm.out"] + watch.ops["aten::addmm_"]


def test_backward_stops_at_the_first_trained_layer_and_recomputing_skips_a_blocks_last_matmul(tiny):
    model = lean(load_model(tiny, method="lora", targets=["layers.1.mlp.down_proj"]))
    # The six projections before down_proj and its adapter's two, again; then d_low, dA and dB.
    model.offloaded = False
    assert matmuls_in_backward(model) == 6 + 2 + 3
    model.recomputed = 0
    assert matmuls_in_backward(model) == 3
