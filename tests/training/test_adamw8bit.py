import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from minitune import Parameters, TrainConfig
from minitune.ops import adamw8bit
from minitune.training.adamw8bit import AdamW8bit
from minitune.training.optimizer import make_optimizer
from tests.support import EACH_KERNEL, ROOT, TRITON, distance
from tests.support.memory import Watch
from tests.support.tiny import load_model


def moved(optimizer_class, gradients, decay=0.0):
    weight = torch.nn.Parameter(torch.ones_like(gradients[0]))
    optimizer = optimizer_class([{"params": [weight], "lr": 1e-3, "weight_decay": decay}])
    for weight.grad in gradients:
        optimizer.step()
    return weight.detach() - 1, optimizer.state[weight]


@pytest.mark.parametrize("shape", [(7, 600), (40, 3), (50,)])
def test_it_follows_adamw_over_gradients_of_many_sizes(shape, monkeypatch):
    monkeypatch.setattr(adamw8bit, "CHUNK", 2000)
    sizes, drift = torch.randn(shape).exp(), torch.randn(shape)
    gradients = [sizes * (drift + 2 * torch.randn(shape)) for _ in range(300)]
    found, expected = (moved(kind, gradients, 0.1)[0] for kind in (AdamW8bit, torch.optim.AdamW))
    assert distance(found, expected) < (1e-5 if len(shape) == 1 else 0.05)


def test_a_second_moment_that_changes_slowly_is_not_frozen():
    """Beside a large gradient that holds the block's scale, the others fall to a tenth."""
    gradients = [torch.tensor([[10.0] + [1.0 if step < 1000 else 0.1] * 255]) for step in range(3000)]
    found, expected = (moved(kind, gradients)[0] for kind in (AdamW8bit, torch.optim.AdamW))
    assert distance(found, expected) < 0.03


def test_zero_and_tiny_gradients_take_no_wild_step_and_the_state_is_2_bytes_a_weight():
    gradients = torch.randn(50, 4, 512) * torch.logspace(0, -12, 512)
    gradients[:, 0] = 0
    change, state = moved(AdamW8bit, list(gradients))
    assert not change[0].any() and change.abs().max() < 50 * 1e-3
    assert sum(x.nbytes for x in state.values()) < 2.04 * change.numel()


@EACH_KERNEL
@pytest.mark.parametrize("shape", [(7, 600), (3, 256), (40, 3), (1100,)])
def test_the_kernel_keeps_the_fallbacks_state_and_follows_adamw(backend, device, shape):
    sizes = torch.randn(shape).exp()
    sizes[0] = 0
    gradients = [(sizes * torch.randn(shape)).to(device) for _ in range(6)]
    found, state = moved(partial(AdamW8bit, backend=backend), gradients, 0.1)
    expected, twins_state = moved(AdamW8bit, gradients, 0.1)
    assert distance(found, expected) < 1e-3 and distance(found, moved(torch.optim.AdamW, gradients, 0.1)[0]) < 0.05
    assert {key: (x.shape, x.dtype) for key, x in state.items()} == {
        key: (x.shape, x.dtype) for key, x in twins_state.items()
    }
    assert all(distance(state[key], twins_state[key]) < 1e-4 for key in ("m_scale", "v_scale", "step"))
    for key in ("m", "v"):  # a moment at a tie may take either code
        difference = (state[key].int() - twins_state[key].int()).abs()
        assert difference.max() <= 1 and difference.sum() <= 3


@EACH_KERNEL
def test_the_kernel_does_not_assume_dense_memory(backend, device):
    gradients = [torch.randn(300, 5, device=device).T for _ in range(2)]
    found, expected = (moved(partial(AdamW8bit, backend=way), gradients)[0] for way in (backend, None))
    assert distance(found, expected) < 1e-3


@pytest.mark.interpreter
def test_a_runs_optimizer_uses_the_models_kernel(tiny):
    parameters = Parameters(load_model(tiny, TRITON, method="lora", targets=["q_proj"]))
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    with Watch() as watch:
        make_optimizer(parameters, TrainConfig(optimizer="adamw8bit")).step()
    assert not [op for op in watch.ops if "lerp" in op] and watch.ops["aten::zeros_like"] == 4 * len(parameters)


COMPILE = """
import json, sys, torch
from minitune.training.adamw8bit import AdamW8bit
from tests import support
from tests.support.cuda_trace import compile_instead_of_launching, resources

compiled = compile_instead_of_launching(getattr(support, sys.argv[1]))
weights = [torch.empty(shape, device="meta") for shape in [(128256, 4096), (4544, 4544), (14336, 16), (4096,)]]
for weight in weights:
    weight.grad = torch.empty_like(weight)
AdamW8bit([{"params": weights}], support.TRITON).step()
print(json.dumps([resources(*entry) for entry in compiled.values()]))
"""


@pytest.mark.parametrize(
    "card", ["H100", *(pytest.param(x, marks=pytest.mark.slow) for x in ("T4", "A100", "RTX4090"))]
)
def test_the_kernel_compiles_with_no_spill(card):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE, card]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout.splitlines()[-1])
    assert len(kernels) == 4 and not [kernel for kernel in kernels if kernel["spilled"] or kernel["shared"] > 2**16]
