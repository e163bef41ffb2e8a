"""An optimizer that a program passes in: its groups may have rates of their own, and it may need a closure."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from minitune.allocator import is_out_of_memory
from minitune.config.settings import TrainConfig
from minitune.distributed.ranks import Ranks, is_sharded
from minitune.errors import UserError, first_line
from minitune.models.decoder import Decoder
from minitune.training.optimizer import MakeOptimizer, Optimizer
from minitune.training.validate import describe, takes

OPTIMIZER_FORM = (
    "Pass a function that makes one, as in optimizer=lambda parameters, config: torch.optim.RMSprop(parameters)."
)


class CustomOptimizer(Optimizer):
    """Any `torch.optim.Optimizer`, in place of the one that `train.optimizer` names."""

    def __init__(self, model: Decoder, config: TrainConfig, ranks: Ranks, make: MakeOptimizer) -> None:
        super().__init__(model, config, ranks, make)
        self.inner = _checked_optimizer(self.inner)
        # Each group's learning rate, as a multiple of the schedule's. LoRA+ gives B a higher one than A.
        self.lr_ratios = _lr_ratios(self.inner.param_groups)
        closure = inspect.signature(self.inner.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty  # as L-BFGS does

    def update(self, lr: float, run_again: Callable[[], float]) -> None:
        def closure() -> float:
            loss = run_again()
            self.finish_gradients(run_again)
            return loss

        for index, group in enumerate(self.inner.param_groups):
            group["lr"] = lr * self.lr_ratios.get(index, 1.0)
        with _explaining_sharded_step(is_sharded(self.parameters[0])):
            if self._needs_closure:
                self.inner.step(closure)
            else:
                self.inner.step()


def check_make_optimizer(make: object) -> None:
    if not takes(make, 2):
        raise UserError(f"optimizer is {describe(make)}. {OPTIMIZER_FORM}")
    if inspect.isclass(make) and list(inspect.signature(make).parameters)[1:2] == ["lr"]:
        raise UserError(f"optimizer is the class {make.__name__}, which takes no config. {OPTIMIZER_FORM}")


def _checked_optimizer(made: Any) -> torch.optim.Optimizer:
    if not all(hasattr(made, name) for name in ("param_groups", "state", "step", "zero_grad")):
        raise UserError(f"optimizer returned {describe(made)}, and not a torch.optim.Optimizer. {OPTIMIZER_FORM}")
    optimizer: torch.optim.Optimizer = made
    return optimizer


def _lr_ratios(groups: list[dict[str, Any]]) -> dict[int, float]:
    """Each group's starting rate over the first group's. Groups that all start at zero, or with none, have no ratio."""
    rates = [float(group.get("lr") or 0) for group in groups]
    if not any(rates):
        return {}
    if rates[0] == 0:
        raise UserError(
            f"the optimizer's groups start at the rates {rates}. The first gets train.lr and the others keep their "
            "ratio to it, so give the first a rate above 0."
        )
    return {index: rate / rates[0] for index, rate in enumerate(rates)}


@contextmanager
def _explaining_sharded_step(is_sharded: bool) -> Iterator[None]:
    """An update that mixes a matrix's rows, as Adafactor's does, may use an op that DTensor lacks."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if not is_sharded or is_out_of_memory(error):
            raise
        raise UserError(
            f"the optimizer's step fails on sharded parameters ({first_line(error)[:200]}). "
            "Set train.shard=none, which gives every rank whole ones."
        ) from error
