"""The training loop. LoRA, QLoRA and full fine-tuning differ only in which parameters have gradients.

A step is a set of examples. It is split among the ranks (one process for each GPU), and cut into micro-batches to
fit in memory: their gradients add up to the same update however that is done. The host waits for the device once
in a step, to read the loss.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from minitune.data.packing import Packing, pack
from minitune.distributed.ranks import Ranks
from minitune.errors import RunError
from minitune.io.prefetch import prefetch
from minitune.training.objective import Learner
from minitune.training.optimizer import Optimizer
from minitune.training.schedule import Step
from minitune.training.totals import Totals, count_branches, sizes


def train(
    learner: Learner,
    optimizer: Optimizer,
    steps: Iterable[Step],
    packing: Packing,
    ranks: Ranks,
    prepare: Callable[[Step], Step] | None = None,
) -> Iterator[tuple[Step, dict[str, float]]]:
    """Yields each step once it is taken, with its metrics. Logging, evaluating and saving are the caller's.

    A `Step` has a number, its examples, a learning rate and a seed. The `learner` is the model with its loss.
    Supervised fine-tuning has nothing to `prepare`, so its next step is packed while this one runs.
    """
    prepared_steps = map(prepare, steps) if prepare else steps
    packed_steps = ((step, pack(step.examples, packing, ranks.rank, ranks.world_size)) for step in prepared_steps)
    for step, batches in packed_steps if prepare else prefetch(packed_steps):
        learner.train()
        denominator = learner.denominator(step.examples)  # the supervised tokens of the whole step, on all ranks
        n_branches = count_branches(step.examples)

        # This runs once, with a scale of 1. Only in fp16 is it redone, at half the scale, while gradients overflow.
        for loss_scale in optimizer.loss_scale.attempts():
            # Forward and backward, a micro-batch at a time. The gradients add up in each parameter's `.grad`.
            torch.manual_seed(step.seed + ranks.rank)  # for dropout
            optimizer.zero_grad()
            totals = Totals()
            for batch in batches:
                loss, batch_metrics = learner(batch.to(ranks.device), denominator, n_branches)
                (loss * loss_scale).backward()
                totals.add(batch_metrics)
                del loss  # and with it the graph, whose small nodes would fragment a CPU's heap

            # Add them up over the ranks too, and clip them.
            totals["grad_norm"] = optimizer.reduce_and_clip_gradients()
            metrics = totals.read(ranks)
            overflowed = math.isfinite(metrics["loss"]) and not math.isfinite(metrics["grad_norm"])
            if not overflowed:
                break

        # Update the weights. Only a few optimizers, such as L-BFGS, call the closure.
        _stop_unless_finite(step, metrics, optimizer)
        optimizer.step(step.lr, closure=partial(_loss_again, learner, optimizer, step, packing, ranks))
        yield step, metrics | step.logged | {"lr": step.lr} | sizes(step.examples, batches, ranks)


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
