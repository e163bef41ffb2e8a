"""What turns the model that is being trained into the reference model for a while, for DPO or a KL penalty."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from minitune.errors import UserError
from minitune.layers.head import TokenRows
from minitune.layers.lora import LoRA


class CanBeReference(nn.Module):
    """The part of `Decoder` with which it stands in for an earlier model. That model's balance losses are dropped."""

    def __init__(self) -> None:
        super().__init__()
        self.swap_in_start: Callable[[], AbstractContextManager[None]] | None = None  # the trainer sets it

    @contextmanager
    def as_started(self) -> Iterator[None]:
        """For a while, be the model as the run began, with any adapter that it began from. No gradients or dropout."""
        assert self.swap_in_start is not None
        with self.swap_in_start(), without_training(self), self.collect_balance_losses():
            yield

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """For a while, be the raw base model, with no adapter at all, and with no gradients."""
        if not self.trains_only_adapters:
            raise UserError(
                "adapters_off(): weights besides the adapters are trained, so the base model is no longer here. "
                "Use as_started()."
            )
        with without_adapters(self), without_training(self), self.collect_balance_losses():
            yield

    @property
    def trains_only_adapters(self) -> bool:
        in_adapters = {parameter for adapter in adapters_in(self) for parameter in adapter.parameters()}
        return all(parameter in in_adapters for parameter in self.parameters() if parameter.requires_grad)

    def collect_balance_losses(self) -> AbstractContextManager[list[Tensor]]:
        """`Decoder` has it."""
        raise NotImplementedError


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
