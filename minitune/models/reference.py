"""What turns the model that is being trained into a reference for a while, as `Decoder.adapters_off` does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from minitune.layers.lora import LoRA
from minitune.layers.token_rows import TokenRows


def adapters_in(model: nn.Module) -> list[LoRA | TokenRows]:
    return [module for module in model.modules() if isinstance(module, LoRA | TokenRows)]


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    was_enabled = {adapter: adapter.enabled for adapter in adapters_in(model)}
    try:
        for adapter in was_enabled:
            adapter.enabled = False
        yield
    finally:
        for adapter, enabled in was_enabled.items():
            adapter.enabled = enabled


@contextmanager
def without_training(model: nn.Module) -> Iterator[None]:
    """No gradients, and no dropout."""
    was_training = model.training
    if was_training:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if was_training:
            model.train()
