import math

import pytest
import torch
import torch.nn.functional as F

from minitune.ops import loss
from tests.support import DTYPES, EACH_FUSED_PATH, EACH_PATH, FUSED, PLAIN, distance, rounding, skip_without
from tests.support.memory import Watch


def token_losses(h, head, targets, backend, chunk=256, cap=None):
    if backend.plain:
        return loss.reference_token_losses(loss.soft_cap(h @ head.to(h.dtype).T, cap), targets)
    return loss.fused_token_losses(h, head, targets, backend, chunk, cap=cap)


def errors(h, head, targets, weights, backend, device="cpu", chunk=256, cap=None):
    """Our losses and both gradients, as distances from float64 autograd."""
    ours = [x.detach().to(device).requires_grad_() for x in (h, head)]
    wide = [x.detach().to(h.dtype).double().requires_grad_() for x in (h, head)]
    losses = token_losses(*ours, targets.to(device), backend, chunk, cap=cap)
    logits = wide[0] @ wide[1].T
    expected = F.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="none")
    (losses * weights.to(device)).sum().backward()
    (expected * weights.double()).sum().backward()
    return [distance(losses, expected), *(distance(a.grad, b.grad) for a, b in zip(ours, wide, strict=True))]


@EACH_PATH
@DTYPES
def test_per_token_weights_give_autograds_gradients(backend, device, dtype):
    skip_without(dtype, device)
    h, head, targets = torch.randn(4, 24).to(dtype), torch.randn(101, 24) / 5, torch.tensor([3, 100, 0, 3])
    assert max(errors(h, head, targets, torch.tensor([0, 1, 0.5, 2]), backend, device, chunk=2)) < rounding(dtype)


@EACH_FUSED_PATH
@pytest.mark.parametrize("vocab", [65_537, 102_400, 151_936])
def test_large_vocab(backend, device, vocab):
    """The large-vocab failure: a kernel with one block for each row refused more than 65,536 columns."""
    h, head = torch.randn(5, 8), torch.randn(vocab, 8)
    targets = torch.tensor([0, 65_535, 65_536, vocab - 1, 8_192])
    head[-1] = 2 * h[0]  # the largest logit of a row comes in its last block
    weights = torch.rand(5)
    ours, pytorchs = (errors(h, head, targets, weights, way, device, chunk=5) for way in (backend, PLAIN))
    # An fp32 matmul over so many columns has an error of its own, which plain PyTorch shows.
    assert all(
        error < rounding(torch.float32) + 1.5 * floor < 1e-4 for error, floor in zip(ours, pytorchs, strict=True)
    )


@EACH_PATH
@DTYPES
def test_a_soft_cap(backend, device, dtype):
    skip_without(dtype, device)
    h, head, targets = torch.randn(4, 24).to(dtype), torch.randn(101, 24) / 2, torch.tensor([3, 100, 0, 3])
    assert max(errors(h, head, targets, torch.rand(4), backend, device, chunk=2, cap=3.0)) < rounding(dtype)


@EACH_FUSED_PATH
def test_gemmas_cap_at_its_262144_columns(backend, device):
    h, head = 2 * torch.randn(3, 8), torch.randn(262_144, 8)
    head[-1] = 1000 * h[0]  # so far out that exp(2 logit / cap) overflows
    arguments = (h, head, torch.tensor([0, 262_143, 131_072]), torch.rand(3))
    ours, pytorchs = (errors(*arguments, way, device, cap=30.0) for way in (backend, PLAIN))
    assert all(
        error < rounding(torch.float32) + 1.5 * floor < 1e-3 for error, floor in zip(ours, pytorchs, strict=True)
    )


@EACH_FUSED_PATH
def test_logits_far_from_zero(backend, device):
    h, head = torch.tensor([[1.0], [-1.0]]), 3000 + torch.randn(9000, 1)
    losses = token_losses(h.to(device), head.to(device), torch.tensor([5, 8999], device=device), backend)
    assert distance(losses, F.cross_entropy((h @ head.T).double(), torch.tensor([5, 8999]), reduction="none")) < 2e-6


def test_the_heads_gradient_is_no_worse_in_256_chunks_than_in_one():
    h, head, targets = (1 + torch.randn(512, 16)).bfloat16(), torch.randn(8, 16) / 4, torch.randint(2, (512,))
    one, many = (errors(h, head, targets, torch.ones(512), FUSED, chunk=chunk)[2] for chunk in (512, 2))
    assert many <= 1.1 * one


@EACH_FUSED_PATH
def test_tiny_probabilities_survive_fp16(backend, device):
    """Each wrong token's probability, 2e-8, is below fp16's range. The loss scale must save their sum."""
    head = torch.zeros(50_001, 2)
    head[0, 0], head[1:, 1] = 17.75, 1.0
    h, head = torch.tensor([[1.0, 0.0]], device=device).half().requires_grad_(), head.to(device).requires_grad_()
    (65536 * token_losses(h, head, torch.tensor([0], device=device), backend)).backward()
    p = 1 / (math.exp(17.75) + 50_000)
    assert h.grad[0, 1].item() == pytest.approx(65536 * 50_000 * p, rel=0.005)
    assert head.grad[1, 0].item() == pytest.approx(65536 * p, rel=0.005)


@pytest.mark.parametrize("train_head", [False, True])
def test_a_batchs_logits_never_exist(train_head):
    h, head = torch.randn(4096, 8, requires_grad=True), torch.randn(2000, 8, requires_grad=train_head)
    with Watch() as watch:
        token_losses(h, head, torch.randint(2000, (4096,)), FUSED).sum().backward()
    assert watch.largest == 256 * 2000 * 4 and watch.peak < 2.5 * watch.largest


def test_evaluation_finds_no_gradient():
    h, head = torch.randn(10, 8, requires_grad=True), torch.randn(20, 8)
    with torch.no_grad(), Watch() as watch:
        token_losses(h, head, torch.randint(20, (10,)), FUSED)
    assert watch.ops["aten::mm"] + watch.ops["aten::mm.out"] == 1
