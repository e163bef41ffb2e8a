"""Distillation's losses, against float64 autograd on whole logits."""

import pytest
import torch
import torch.nn.functional as F

from minitune.ops.divergence import Predictions, fused_divergences, reference_divergences
from minitune.ops.loss import fused_token_losses, soft_cap
from tests.support import DTYPES, EACH_FUSED_PATH, EACH_PATH, FUSED, PLAIN, distance, rounding, skip_without
from tests.support.memory import Watch

KINDS = pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])


def by_definition(logits, teachers, kind):
    q, p = (torch.distributions.Categorical(logits=x) for x in (logits, teachers))
    kl = torch.distributions.kl_divergence
    m = torch.distributions.Categorical((p.probs + q.probs) / 2)
    return {"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": (kl(p, m) + kl(q, m)) / 2}[kind]


def ours(h, head, teacher, kind, backend, cap=None):
    if backend.plain:
        logits = soft_cap(h @ head.to(h.dtype).T, cap)[:, : len(teacher.head)]
        return reference_divergences(logits, soft_cap(teacher.hidden @ teacher.head.T, teacher.cap), kind)
    return fused_divergences(h, head, teacher, kind, backend, cap=cap)


def errors(h, head, teacher, kind, backend, device, cap=None):
    def capped(logits, cap):
        return cap * (logits / cap).tanh() if cap else logits

    weights = torch.linspace(0, 2, len(h))
    own = [x.detach().to(device).requires_grad_() for x in (h, head)]
    wide = [x.detach().to(h.dtype).double().requires_grad_() for x in (h, head)]
    moved = Predictions(teacher.hidden.to(device), teacher.head.to(device), teacher.cap)
    losses = ours(*own, moved, kind, backend, cap)
    teachers = capped(teacher.hidden.double() @ teacher.head.double().T, teacher.cap)
    expected = by_definition(capped(wide[0] @ wide[1].T, cap)[:, : len(teacher.head)], teachers, kind)
    (losses * weights.to(device)).sum().backward()
    (expected * weights).sum().backward()
    return [distance(losses, expected), *(distance(a.grad, b.grad) for a, b in zip(own, wide, strict=True))]


@EACH_PATH
@DTYPES
@KINDS
@pytest.mark.parametrize("caps", [(None, None), (3.0, 2.0)], ids=["usual", "capped"])
def test_values_and_gradients_with_another_width_and_padding(backend, device, dtype, kind, caps):
    skip_without(dtype, device)
    h, head = torch.randn(5, 24).to(dtype), torch.randn(107, 24) / 5
    teacher = Predictions(torch.randn(5, 40).to(dtype), (torch.randn(101, 40) / 6).to(dtype), caps[1])
    assert max(errors(h, head, teacher, kind, backend, device, caps[0])) < rounding(dtype)


@EACH_FUSED_PATH
@KINDS
def test_a_large_vocabulary_with_logits_far_from_zero(backend, device, kind):
    h, head = torch.randn(3, 8), torch.randn(70_001, 8) / 2
    h[:, 0], head[:, 0] = 1, 300
    head[-1, 1:] = h[0, 1:]  # the largest logit of a row comes in its last block
    teacher = Predictions(torch.randn(3, 4), torch.randn(70_001, 4), None)
    found, pytorchs = (errors(h, head, teacher, kind, way, device) for way in (backend, PLAIN))
    assert all(error < rounding(torch.float32) + 3 * floor for error, floor in zip(found, pytorchs, strict=True))
    assert found[0] < 1e-4


@EACH_FUSED_PATH
@KINDS
def test_an_identical_teacher_gives_no_loss(backend, device, kind):
    h, head = torch.randn(4, 8, device=device, requires_grad=True), torch.randn(50, 8, device=device)
    losses = ours(h, head, Predictions(h.detach(), head, None), kind, backend)
    losses.sum().backward()
    assert losses.abs().max() < 1e-6 and h.grad.abs().max() < 1e-6


def test_a_teacher_that_is_certain_gives_sft():
    h, head, targets = torch.randn(4, 8), torch.randn(50, 8), torch.tensor([3, 49, 0, 3])
    teacher = Predictions(200 * F.one_hot(targets, 50).float(), torch.eye(50), None)
    assert distance(ours(h, head, teacher, "forward_kl", FUSED), fused_token_losses(h, head, targets, FUSED)) < 1e-6


@pytest.mark.parametrize("train_head", [False, True])
def test_a_batchs_logits_never_exist(train_head):
    h, head = torch.randn(4096, 8, requires_grad=True), torch.randn(2000, 8, requires_grad=train_head)
    teacher = Predictions(torch.randn(4096, 16), torch.randn(2000, 16), None)
    with Watch() as watch:
        ours(h, head, teacher, "jsd", FUSED).sum().backward()
    assert watch.largest == 256 * 2000 * 4 and watch.peak < 4 * watch.largest
