"""A block's norms run fused with the residual addition only while they are the usual ones."""

import pytest
import torch
from torch import nn

from minitune import RMSNorm
from tests.support import FUSED, PLAIN, assert_all_close
from tests.support.tiny import load_model, loss_and_gradients, random_examples


class Doubled(RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def subclass(block, name):
    getattr(block, name).__class__ = Doubled


def swap(block, name):
    setattr(block, name, nn.LayerNorm(48))


def hook(block, name):
    getattr(block, name).register_forward_hook(lambda _, __, y: 2 * y)


def hook_backward(block, name):
    getattr(block, name).register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))


def assign(block, name):
    getattr(block, name).forward = torch.tanh


@pytest.mark.parametrize("name", ["input_layernorm", "post_attention_layernorm"])
@pytest.mark.parametrize("change", [subclass, swap, hook, hook_backward, assign])
def test_a_changed_norm_runs(tiny, change, name):
    results = []
    for backend in (FUSED, PLAIN):
        model = load_model(tiny, backend, method="lora")
        change(model.blocks[1], name)
        results.append(loss_and_gradients(model, random_examples()))
    assert_all_close(*results, 1e-5)
