"""`train.report_to`: the numbers of `metrics.jsonl`, sent to TensorBoard or Weights & Biases as well."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack

from minitune.errors import UserError, first_line
from minitune.run.folder import RunFolder

Tracker = Callable[[int, dict[str, float]], None]  # is given a step's number, and its metrics


def open_tensorboard(folder: RunFolder, done: int, stack: ExitStack) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    # Steps after the checkpoint will be taken again, so TensorBoard is told to forget them.
    first_to_forget = done + 1 if done else 0
    writer = SummaryWriter(str(folder.files.tensorboard), purge_step=first_to_forget)
    stack.enter_context(writer)

    def log(step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    return log


def open_wandb(folder: RunFolder, done: int, stack: ExitStack) -> Tracker:
    """The project, the team, the mode, and any id or name come from wandb's own environment variables."""
    import wandb

    started = folder.started.isoformat()  # a resume keeps this, so wandb sees the same run
    run_id = os.environ.get("WANDB_RUN_ID") or hashlib.sha256(started.encode()).hexdigest()[:16]
    try:
        run = wandb.init(
            dir=folder.path,
            id=run_id,
            name=os.environ.get("WANDB_NAME") or folder.path.name,
            resume="allow",
            config=dataclasses.asdict(folder.config),
            allow_val_change=True,
        )
    except wandb.Error as error:
        raise UserError(
            f"train.report_to: wandb cannot start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    stack.enter_context(run)
    run.define_metric("*", step_metric="step")

    def log(step: int, numbers: dict[str, float]) -> None:
        run.log({"step": step} | numbers)

    return log


# Each is given the run's folder, the number of steps already done, and a stack that will close it.
TRACKERS = {"tensorboard": open_tensorboard, "wandb": open_wandb}
