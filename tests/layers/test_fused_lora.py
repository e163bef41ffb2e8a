"""Joined adapters, and gradients that are added in place, against the reference code and autograd."""

import pytest
import torch
from torch import nn

from minitune import Linear, LoRA, project
from minitune.ops.nf4 import NF4Weight
from tests.support import EACH_FUSED_PATH, FUSED, PLAIN, assert_all_close
from tests.support.memory import Watch

WIDTHS = (24, 8, 16)


def layers(backend, device="cpu", ranks=(4, 4, 4), dropouts=(0, 0, 0), nf4=True):
    """A rank of 0 is no adapter. Each adapter has a scale of its own."""
    torch.manual_seed(0)
    linears = nn.ModuleList(Linear(32, width, i == 1, backend) for i, width in enumerate(WIDTHS))
    for i, linear in enumerate(linears):
        if ranks[i]:
            linear.lora = LoRA(32, linear.outputs, ranks[i], 3 + i, dropouts[i])
            linear.lora.initialize(torch.Generator(), torch.device("cpu"))
        for parameter in linear.parameters():
            parameter.data.normal_(std=0.2)
        if nf4:
            weight = NF4Weight.quantize(linear.weight.data)
            del linear.weight
            linear.weight = weight
    return linears.to(device)


def loss_of(linears, seed, rows=7):
    torch.manual_seed(seed)
    x = torch.randn(rows, 32).to(linears[1].bias.device).requires_grad_()
    return x, sum(y.sin().sum() for y in project(x, list(linears)))


def two_passes(linears, rows=7):
    results = {}
    for seed in (1, 2):
        x, loss = loss_of(linears, seed, rows)
        loss.backward()
        results |= {f"loss {seed}": loss, f"dx {seed}": x.grad}
    return results | gradients(linears)


def gradients(linears):
    return {name: p.grad.clone() for name, p in linears.named_parameters() if p.grad is not None}


CASES = {
    "alike": {},
    "dense, and trained too": {"nf4": False},
    "different ranks": {"ranks": (1, 7, 3)},
    "too high a rank for one matmul": {"ranks": (100, 30, 9)},
    "a gap": {"ranks": (4, 0, 2)},
    "the last two": {"ranks": (0, 5, 2)},
    "dropout": {"dropouts": (0.3, 0.3, 0.3)},
    "dropout in one": {"dropouts": (0, 0.5, 0)},
}


@EACH_FUSED_PATH
@pytest.mark.parametrize("case", CASES)
def test_two_passes_equal_the_reference_code(backend, device, case):
    assert_all_close(*(two_passes(layers(way, device, **CASES[case])) for way in (backend, PLAIN)), 1e-5)


@EACH_FUSED_PATH
@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_and_one_row(backend, device, rows):
    assert_all_close(*(two_passes(layers(way, device), rows) for way in (backend, PLAIN)), 1e-5)


def freeze_a(linears):
    linears[1].lora.A.requires_grad_(False)


def share_a(linears):
    linears[1].lora.A = linears[0].lora.A


def double_a_gradient(linears):
    linears[1].lora.B.register_hook(lambda gradient: 2 * gradient)


def halve_after_each_pass(linears):
    def halve(parameter):
        parameter.grad /= 2

    linears[1].lora.B.register_post_accumulate_grad_hook(halve)


def switch_one_off(linears):
    linears[1].lora.enabled = False


@EACH_FUSED_PATH
@pytest.mark.parametrize("change", [freeze_a, share_a, double_a_gradient, halve_after_each_pass, switch_one_off])
def test_what_a_fork_does_to_the_adapters_has_its_usual_effect(backend, device, change):
    results = []
    for way in (backend, PLAIN):
        linears = layers(way, device)
        change(linears)
        results.append(two_passes(linears))
    assert_all_close(*results, 1e-5)


@EACH_FUSED_PATH
def test_asking_for_some_gradients_leaves_the_others_alone(backend, device):
    results = []
    for way in (backend, PLAIN):
        linears = layers(way, device)
        two_passes(linears)
        x, loss = loss_of(linears, 3)
        (dx,) = torch.autograd.grad(loss, [x], retain_graph=True)
        (d_a,) = torch.autograd.grad(loss, [linears[0].lora.A], retain_graph=True)
        loss.backward(inputs=[linears[2].lora.B])
        results.append(gradients(linears) | {"dx": dx, "d_a": d_a})
    assert_all_close(*results, 1e-5)


@EACH_FUSED_PATH
def test_weights_that_change_between_passes_are_seen(backend, device):
    results = []
    for way in (backend, PLAIN):
        linears = layers(way, device)
        two_passes(linears)
        linears[0].lora.A.data.mul_(3)
        linears[1].lora.B = nn.Parameter(linears[1].lora.B.detach() + 1)
        linears[2].lora.scale = 0.1
        results.append(two_passes(linears))
    assert_all_close(*results, 1e-5)


@EACH_FUSED_PATH
def test_backward_uses_the_scale_and_the_matrices_that_forward_did(backend, device):
    results = []
    for way in (backend, PLAIN):
        linears = layers(way, device)
        x, loss = loss_of(linears, 1)
        linears[0].lora.scale = 0.0
        linears[1].lora.B = nn.Parameter(linears[1].lora.B.detach() + 1)
        loss.backward()
        results.append(gradients(linears) | {"dx": x.grad})
    assert_all_close(*results, 1e-5)


def test_an_output_may_be_left_unused():
    results = []
    for way in (FUSED, PLAIN):
        linears, x = layers(way), torch.randn(7, 32, requires_grad=True)
        project(x, list(linears))[1].sin().sum().backward()
        results.append({"dx": x.grad, "d_b": linears[1].lora.B.grad})
    assert_all_close(*results, 1e-5)


def test_the_fallbacks_multiply_by_no_zeros_and_copy_no_activations():
    linears = layers(FUSED, nf4=False)
    x, loss = loss_of(linears, 1, rows=1000)
    with Watch() as watch:
        loss.backward()
    assert watch.largest == x.nbytes  # the dys side by side would be larger
    assert (
        watch.ops["aten::mm"] + watch.ops["aten::mm.out"] + watch.ops["aten::addmm_"] == 3 * 4 + 2
    )  # dx, dW, d_low and dB; dA and dx for all
