"""When to save, and when to stop early. A run stops only between steps, where it can be saved whole."""

import os
import time

import torch
from torch import nn

from minitune.config.settings import seconds
from minitune.errors import notice
from minitune.io.signals import Caught
from minitune.layers.token_rows import TokenRows
from minitune.runs.checkpoint import Progress
from minitune.runs.folder import RunFolder
from minitune.training.optimizer import LossScale


class Saver:
    def __init__(self, folder: RunFolder, data_hashes: dict[str, str], started: float) -> None:
        """`started` is when `train.max_time` began to count, by `time.monotonic`."""
        self.folder, self.config, self.data_hashes = folder, folder.config.train, data_hashes
        self.started, self.saved = started, time.monotonic()
        self.caught = Caught()

    def acknowledge_signal(self) -> None:
        if self.folder.ranks.is_main:  # not `print`, which fails if the signal came in the middle of another
            os.write(2, b"\nSaving after this step, then stopping. Ctrl-C again quits at once.\n")

    def decide(self, step: int, is_last: bool) -> tuple[bool, bool]:
        """Whether to save now, and whether to stop. Clocks and signals differ between ranks, so any one may ask."""
        now, limit, every = time.monotonic(), self.config.max_time, self.config.save_every
        late = limit is not None and now - self.started >= seconds(limit)
        # The last step is saved too, so that the run can be extended.
        due = every is not None and (
            is_last or (step % every == 0 if isinstance(every, int) else now - self.saved >= seconds(every))
        )
        number, late, due = map(max, zip(*self.folder.ranks.all_gather((self.caught.number, late, due)), strict=True))
        self.caught.number = self.caught.number or number
        return bool(number or late or due), bool(number or late)

    def save(self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer, scale: LossScale) -> None:
        loss_scale = scale.value if scale.active else None
        token_ids = {name: rows.ids.tolist() for name, rows in model.named_children() if isinstance(rows, TokenRows)}
        progress = Progress(step, loss_scale, scale.calm, self.folder.flush_metrics(), self.data_hashes, token_ids)
        self.folder.checkpoints.save(progress, model, optimizer)
        self.saved = time.monotonic()

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer, scale: LossScale) -> int:
        """Returns the number of steps already taken."""
        if (progress := self.folder.progress) is None:
            return 0
        self.folder.checkpoints.restore(progress.step, model, optimizer)
        if scale.active and progress.loss_scale:  # `dtype: auto` may have meant bf16 on another machine
            scale.value = progress.loss_scale
        scale.calm = progress.calm_steps
        notice(f"Resuming after step {progress.step:,}.")
        return progress.step
