"""What a fork hands in is checked where it arrives, so that a mistake gets a message and not a distant traceback."""

import inspect
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Example
from minitune.data.packing import is_token_column
from minitune.errors import UserError, counted

LOOPS_OWN = {"step", "loss", "lr", "grad_norm", "examples", "tokens", "supervised_tokens", "computed_tokens", "seconds"}
LOSS_FORM = "Return a sum over the micro-batch and a dict of more sums to log, as in `return losses.sum(), {}`."


def check_objective(loss: object, denominator: object, columns: object, prepare: object, reference: object) -> None:
    if not takes(loss, 2):
        raise UserError(f"Objective: the loss must be a function of (model, batch), and is {describe(loss)}.")
    if not takes(denominator, 1):
        raise UserError(
            f"Objective: the denominator must be a function of the step's examples, such as len, "
            f"and is {describe(denominator)}."
        )
    if not isinstance(columns, list | tuple) or not all(isinstance(name, str) for name in columns):
        raise UserError(f'Objective: columns must be a list of names, such as ["weight"], and is {columns!r}.')
    if prepare is not None and not takes(prepare, 2):
        raise UserError(f"Objective: prepare must be a function of (policy, examples), and is {describe(prepare)}.")
    if reference is not None and not takes(reference, 1):
        raise UserError(f"Objective: reference must be a function of the examples, and is {describe(reference)}.")


def checked_examples(returned: Any, stage: str) -> list[Example]:
    """What an objective's `prepare` or `reference` returned."""
    if not isinstance(returned, Sequence) or not all(isinstance(example, Example) for example in returned):
        raise UserError(f"the objective's {stage} returned {describe(returned)}. Return a list of minitune.Example.")
    if stage == "prepare" and not returned:
        raise UserError(
            "the objective's prepare returned no example. To leave one out of the training pass, supervise none of it."
        )
    return list(returned)


def check_examples(examples: Any, may_be_empty: bool) -> None:
    """What a program passes to one of the trainer's calls."""
    if not isinstance(examples, Sequence):
        raise UserError(f"the trainer was given {describe(examples)}. Give it a list of examples, from its encode.")
    if not len(examples) and not may_be_empty:
        raise UserError("the trainer was given no examples. Give it at least one.")
    if len(examples) and not isinstance(examples[0], Example):
        raise UserError(f"the trainer was given a list with {describe(examples[0])}. Call trainer.encode(rows) first.")


def check_prompts(prompts: Any, n: object) -> None:
    check_examples(prompts, may_be_empty=True)
    if any(prompt.n_supervised or prompt.cuts for prompt in prompts):
        raise UserError(
            "sample takes prompts, and these examples have answers. "
            "Set train.objective=grpo, or make them with trainer.encode(rows, prompts=True)."
        )
    if n is not None and not (isinstance(n, Integral) and int(n) >= 1):
        raise UserError(f"sample was asked for n={n!r} answers to each prompt. Give a whole number from 1 up.")


def checked_lr(lr: Any) -> float:
    if not isinstance(lr, Real) or not 0 <= float(lr) < math.inf:
        raise UserError(f"optim_step was given lr={lr!r}. Give a finite number from 0 up.")
    return float(lr)


def check_columns(examples: Sequence[Example]) -> None:
    first = examples[0]
    for example in examples:
        if example.columns.keys() != first.columns.keys():
            raise UserError(f"{example.source}: it has other columns than {first.source}. Give all the same.")
        for name, value in example.columns.items():
            where = f"{example.source}: the column {name}"
            _check_column(example, value, where)
            if _kind(value) != _kind(first.columns[name]):
                raise UserError(
                    f"{where} has {_kind(value)}, and in {first.source} {_kind(first.columns[name])}. Make them alike."
                )


def _kind(value: Any) -> str:
    if not isinstance(value, list):
        return "one number"
    return "a tensor for each branch" if any(map(is_token_column, value)) else "a number for each branch"


def _check_column(example: Example, value: Any, where: str) -> None:
    if not isinstance(value, list):
        if not _is_number(value):
            raise UserError(f"{where} is {describe(value)}. Give a list, with a number or a tensor for each branch.")
        return
    if len(value) != example.n_branches:
        raise UserError(
            f"{where} has {len(value)} values, and the example has {example.n_branches} branches. "
            "Give it one number, or a number or a tensor for each branch."
        )
    has_tensors = any(map(is_token_column, value))
    for branch, own in zip(example.branches, value, strict=True):
        has_a_row_each = is_token_column(own) and len(own) == branch.n_supervised
        is_right = has_a_row_each if has_tensors else _is_number(own)
        if branch.n_supervised and not is_right:
            raise UserError(
                f"{where} has {describe(own)} for a branch with {counted(branch.n_supervised, 'supervised token')}. "
                "Give each branch a number, or a tensor with a row for each of those tokens."
            )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 0)


def checked_loss(returned: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """What an objective's loss function returned."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise UserError(f"the objective's loss function returned {describe(returned)}. {LOSS_FORM}")
    total, metrics = returned
    if not isinstance(total, Tensor) or total.numel() != 1 or not isinstance(metrics, dict):
        raise UserError(
            f"the objective's loss function returned {describe(total)} and {describe(metrics)}. {LOSS_FORM}"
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
        if not isinstance(name, str) or name in LOOPS_OWN or name.startswith("eval_"):
            raise UserError(f"the objective logs a number under {name!r}. Give it a name of its own.")
        if isinstance(value, Real):
            value = total.new_full((), float(value), dtype=torch.float32)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UserError(f"the objective's {name!r} is {describe(value)}. Make it one number: a sum.")
        sums[name] = value.reshape(())
    return total.reshape(()), sums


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
        has_targets = any(example.n_supervised for example in examples)
        raise UserError(
            f"the objective's denominator is {value!r} for the examples that begin with {examples[0].source}. "
            + ("Make it a finite number other than 0." if has_targets else "They have no answers to learn from.")
        )
    return float(value)


def takes(function: object, n_arguments: int) -> bool:
    if not callable(function):
        return False
    try:
        inspect.signature(function).bind(*[None] * n_arguments)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        return True
    return True


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if inspect.isfunction(value):
        return f"the function {value.__name__}({', '.join(inspect.signature(value).parameters)})"
    return "None" if value is None else f"a value of type {type(value).__name__}"
