"""Weights that give NaN are never saved. The loop sees an update's harm only in the next step, if there is one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from minitune.data.example import Example
from minitune.distributed.ranks import Ranks, local_shard
from minitune.errors import RunError
from minitune.runs.job import Job
from minitune.training.evaluation import evaluate
from minitune.training.objective import Objective


def check_eval_loss(job: Job, step: int, loss: float) -> None:
    if math.isfinite(loss):
        return
    if step > 0:
        raise _diverged(job, step, "the eval loss is not finite")
    fix = "Set model.dtype to bf16 or fp32" if job.model.dtype == torch.float16 else "Check the model and data.eval"
    raise RunError(f"step 0: the eval loss is not finite, so training stopped before it began. {fix}.")


def check_weights(job: Job, step: int, examples: Sequence[Example], ranks: Ranks) -> None:
    """Finite weights can still overflow in use, so they are also tried on `examples`. Every rank must call this."""
    for name in ranks.all_gather(_first_not_finite(job)):
        if name is not None:
            raise _diverged(job, step, f"{name} is not finite")
    if not math.isfinite(_plain_loss(job, examples, ranks)):
        raise _diverged(job, step, "the loss after this update is not finite")


@torch.no_grad()
def _first_not_finite(job: Job) -> str | None:
    for name, parameter in job.model.named_parameters():
        values = local_shard(parameter)
        if not parameter.requires_grad or values.numel() == 0:
            continue
        extremes = torch.stack(values.aminmax())  # a NaN anywhere shows in them, and they need no copy of the weight
        if not extremes.to(job.model.dtype).isfinite().all():  # trained in fp32, but used in the model's type
            return name
    return None


def _plain_loss(job: Job, examples: Sequence[Example], ranks: Ranks) -> float:
    """Not a fork's objective, which may count its calls or draw random numbers."""
    learner = job.learner
    objective = learner.objective
    learner.objective = Objective()
    examples = [_with_targets(example) for example in examples]
    try:
        return evaluate(learner, examples, job.plan.packing, ranks)["eval_loss"]
    finally:
        learner.objective = objective


def _with_targets(example: Example) -> Example:
    """GRPO's prompts have none, so a last token is added to predict."""
    if example.n_supervised:
        return replace(example, columns={})
    tokens = example.branches[0].tokens
    return Example(np.append(tokens, tokens[-1]), np.arange(len(tokens) + 1) == len(tokens), example.source)


def _diverged(job: Job, step: int, problem: str) -> RunError:
    fix = "Lower train.lr, or set model.dtype to bf16 or fp32" if job.model.dtype == torch.float16 else "Lower train.lr"
    return RunError(f"step {step}: {problem}, so training stopped, and these weights are not saved. {fix}.")
