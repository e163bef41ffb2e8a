"""The training loop. LoRA, QLoRA and full fine-tuning differ only in which parameters have gradients.

A step is a set of examples. It is split among the ranks (one process for each GPU), and cut into micro-batches to
fit in memory: their gradients add up to the same update however that is done. The host waits for the device once
in a step, to read the loss.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.distributed.ranks import Ranks
from minitune.errors import RunError
from minitune.hardware import to_host
from minitune.io.prefetch import prefetch
from minitune.training.objective import Learner, supervised_tokens
from minitune.training.optimizer import Optimizer
from minitune.training.schedule import Step

EVAL_GROUP = 256  # examples packed at once, since packing is quadratic in their number


def train(
    learner: Learner, optimizer: Optimizer, steps: Iterable[Step], packing: Packing, ranks: Ranks
) -> Iterator[tuple[Step, dict[str, float]]]:
    """Yields each step once it is taken, with its metrics. Logging, evaluating and saving are the caller's.

    A `Step` has a number, its examples, a learning rate and a seed. The `learner` is the model with its loss.
    """
    packed_steps = ((step, pack(step.examples, packing, ranks.rank, ranks.world_size)) for step in steps)
    for step, batches in prefetch(packed_steps):
        learner.train()
        denominator = learner.denominator(step.examples)  # the supervised tokens of the whole step, on all ranks

        # This runs once, with a scale of 1. Only in fp16 is it redone, at half the scale, while gradients overflow.
        for loss_scale in optimizer.loss_scale.attempts():
            # Forward and backward, a micro-batch at a time. The gradients add up in each parameter's `.grad`.
            torch.manual_seed(step.seed + ranks.rank)  # for dropout
            optimizer.zero_grad()
            totals: dict[str, Tensor] = {}
            for batch in batches:
                loss, batch_metrics = learner(batch.to(ranks.device), denominator, len(step.examples))
                (loss * loss_scale).backward()
                _add(totals, batch_metrics)
                del loss  # and with it the graph, whose small nodes would fragment a CPU's heap

            # Add them up over the ranks too, and clip them.
            totals["grad_norm"] = optimizer.reduce_and_clip_gradients()
            metrics = _read(totals, ranks)
            overflowed = math.isfinite(metrics["loss"]) and not math.isfinite(metrics["grad_norm"])
            if not overflowed:
                break

        # Update the weights. Only a few optimizers, such as L-BFGS, call the closure.
        _stop_unless_finite(step, metrics, optimizer)
        optimizer.step(step.lr, closure=partial(_loss_again, learner, optimizer, step, packing, ranks))

        metrics["lr"] = step.lr
        metrics["examples"] = len(step.examples)
        metrics["tokens"] = sum(len(example) for example in step.examples)
        metrics["supervised_tokens"] = supervised_tokens(step.examples)
        metrics["computed_tokens"] = sum(ranks.all_gather(sum(len(batch.tokens) for batch in batches)))
        yield step, metrics


@torch.no_grad()
def evaluate(learner: Learner, examples: Sequence[Example], packing: Packing, ranks: Ranks) -> dict[str, float]:
    """The same micro-batches and the same chunked loss, so whatever trains in memory evaluates in it."""
    learner.eval()
    denominator = learner.denominator(examples)
    totals: dict[str, Tensor] = {}
    for start in range(0, len(examples), EVAL_GROUP):
        for batch in pack(examples[start : start + EVAL_GROUP], packing, ranks.rank, ranks.world_size):
            _, batch_metrics = learner(batch.to(ranks.device), denominator, len(examples))
            _add(totals, batch_metrics)
    return {f"eval_{name}": value for name, value in _read(totals, ranks).items()}


def _add(totals: dict[str, Tensor], batch_metrics: dict[str, Tensor]) -> None:
    for name, value in batch_metrics.items():
        totals[name] = totals.get(name, 0.0) + value


def _read(totals: dict[str, Tensor], ranks: Ranks) -> dict[str, float]:
    """Every rank's totals, added up. All get the same numbers, so all decide alike what to do about them."""
    by_rank = ranks.all_gather(to_host(totals))
    metrics = dict(by_rank[0])
    for other in by_rank[1:]:
        for name in other.keys() - {"grad_norm"}:  # which is of the whole gradient already
            metrics[name] = metrics.get(name, 0.0) + other[name]
    return metrics


def _stop_unless_finite(step: Step, metrics: dict[str, float], optimizer: Optimizer) -> None:
    if math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]):
        return
    what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
    fix = "Lower train.lr, or set model.dtype to bf16 or fp32" if optimizer.loss_scale.active else "Lower train.lr"
    raise RunError(
        f"step {step.number}: the {what} is not finite, so training stopped before it reached the weights. "
        f"{fix}. The step's examples: {', '.join(example.source for example in step.examples)}."
    )


def _loss_again(learner: Learner, optimizer: Optimizer, step: Step, packing: Packing, ranks: Ranks) -> float:
    """The step's loss and gradients at the weights as they are now, with no update."""
    with optimizer.paused():
        ((_, metrics),) = train(learner, optimizer, [step], packing, ranks)
    return metrics["loss"]
