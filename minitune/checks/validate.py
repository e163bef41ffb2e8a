"""What a fork hands in is checked where it arrives, so that a slip gets a message and not a distant traceback."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from minitune.data.example import Example
from minitune.errors import UserError, first_line, notice
from minitune.hardware import is_out_of_memory

LOOPS_OWN = {"lr", "grad_norm", "examples", "tokens", "supervised_tokens", "computed_tokens", "seconds"}
LOSS_FORM = "Return a sum over the micro-batch and a dict of more sums to log, as in `return losses.sum(), {}`."
OPTIMIZER_FORM = (
    "Pass a function that makes one, as in optimizer=lambda parameters, config: torch.optim.RMSprop(parameters)."
)


def check_objective(loss: object, denominator: object, columns: object, prepare: object, reference: object) -> None:
    if not _takes(loss, 2):
        raise UserError(f"Objective: the loss must be a function of (model, batch), and is {_describe(loss)}.")
    if not _takes(denominator, 1):
        raise UserError(
            f"Objective: the denominator must be a function of the step's examples, such as len, "
            f"and is {_describe(denominator)}."
        )
    if not isinstance(columns, list | tuple) or not all(isinstance(name, str) for name in columns):
        raise UserError(f'Objective: columns must be a list of names, such as ["weight"], and is {columns!r}.')
    if prepare is not None and not _takes(prepare, 2):
        raise UserError(f"Objective: prepare must be a function of (policy, examples), and is {_describe(prepare)}.")
    if reference is not None and not _takes(reference, 1):
        raise UserError(f"Objective: reference must be a function of the examples, and is {_describe(reference)}.")


def checked_examples(returned: Any, stage: str) -> list[Example]:
    """What an objective's `prepare` or `reference` returned."""
    if not isinstance(returned, Sequence) or not all(isinstance(example, Example) for example in returned):
        raise UserError(f"the objective's {stage} returned {_describe(returned)}. Return a list of minitune.Example.")
    if stage == "prepare":
        _check_prepared(returned)
    return list(returned)


def _check_prepared(examples: Sequence[Example]) -> None:
    if not examples:
        raise UserError(
            "the objective's prepare returned no example. To leave one out of the training pass, supervise none of it."
        )
    for example in examples:
        if example.columns.keys() != examples[0].columns.keys():
            raise UserError(f"{example.source}: it has other columns than {examples[0].source}. Give all the same.")
        n_branches = example.n_branches
        for name, value in example.columns.items():
            if isinstance(value, list) and len(value) != n_branches:
                raise UserError(
                    f"{example.source}: the column {name} has {len(value)} numbers, and the example has {n_branches} "
                    "branches. Give it one number, or one for each branch."
                )


def checked_loss(returned: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """What an objective's loss function returned."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise UserError(f"the objective's loss function returned {_describe(returned)}. {LOSS_FORM}")
    total, metrics = returned
    if not isinstance(total, Tensor) or total.numel() != 1 or not isinstance(metrics, dict):
        raise UserError(
            f"the objective's loss function returned {_describe(total)} and {_describe(metrics)}. {LOSS_FORM}"
        )
    if torch.is_grad_enabled() and not total.requires_grad:
        raise UserError(
            "the objective's loss has no gradient, so nothing would be learned. Compute it from the model outside "
            "as_started(), adapters_off() and no_grad(), and do not detach it."
        )

    sums = {}
    for name, value in metrics.items():
        if name == "loss" and value is total:
            continue
        if not isinstance(name, str) or name in ("loss", "step"):
            raise UserError(f"the objective logs a number under {name!r}. Give it a name of its own.")
        if name in LOOPS_OWN or name.startswith("eval_"):
            _say_name_is_taken(name)
        if isinstance(value, Real):
            value = total.new_full((), float(value), dtype=torch.float32)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UserError(f"the objective's {name!r} is {_describe(value)}. Make it one number: a sum.")
        sums[name] = value.reshape(())
    return total.reshape(()), sums


@cache
def _say_name_is_taken(name: str) -> None:
    notice(f"The objective logs {name!r}, which metrics.jsonl uses for something else. Give it another name.")


def checked_advantages(returned: Any, n_rewards: int) -> list[float]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    is_one_each = isinstance(values, list | tuple) and len(values) == n_rewards
    if not is_one_each or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise UserError(f"advantages returned {values!r:.80} for {n_rewards} rewards. Return a finite number for each.")
    return [float(value) for value in values]


def checked_denominator(value: Any, examples: Sequence[Example]) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real) or value == 0 or not math.isfinite(value):
        raise UserError(
            f"the objective's denominator is {value!r} for the examples that begin with {examples[0].source}. "
            "Make it a finite number other than 0."
        )
    return float(value)


def check_make_optimizer(make: object) -> None:
    if not _takes(make, 2):
        raise UserError(f"optimizer is {_describe(make)}. {OPTIMIZER_FORM}")
    if inspect.isclass(make) and list(inspect.signature(make).parameters)[1:2] == ["lr"]:
        raise UserError(f"optimizer is the class {make.__name__}, which takes no config. {OPTIMIZER_FORM}")


def checked_optimizer(made: Any) -> torch.optim.Optimizer:
    if not all(hasattr(made, name) for name in ("param_groups", "state", "step", "zero_grad")):
        raise UserError(f"optimizer returned {_describe(made)}, and not a torch.optim.Optimizer. {OPTIMIZER_FORM}")
    optimizer: torch.optim.Optimizer = made
    return optimizer


def checked_lr_ratios(groups: list[dict[str, Any]]) -> dict[int, float]:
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
def explaining_sharded_step(is_sharded: bool) -> Iterator[None]:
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


def _takes(function: object, n_arguments: int) -> bool:
    if not callable(function):
        return False
    try:
        inspect.signature(function).bind(*[None] * n_arguments)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        return True
    return True


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if inspect.isfunction(value):
        return f"the function {value.__name__}({', '.join(inspect.signature(value).parameters)})"
    return "None" if value is None else f"a value of type {type(value).__name__}"
