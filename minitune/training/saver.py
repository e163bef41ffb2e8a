"""When to save, and when to stop early. A run stops only between steps, where it can be saved whole."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch import nn

from minitune.config import seconds
from minitune.errors import notice
from minitune.training.checkpoint import Progress
from minitune.training.disk import flush
from minitune.training.folder import RunFolder
from minitune.training.optimizer import LossScale


class Saver:
    def __init__(self, folder: RunFolder, data_hashes: dict[str, str], started: float) -> None:
        """`started` is when `train.max_time` began to count, by `time.monotonic`."""
        self.folder, self.config, self.data_hashes = folder, folder.config.train, data_hashes
        self.started, self.saved, self.signal = started, time.monotonic(), 0

    def must_stop(self) -> bool:
        limit = self.config.max_time
        return bool(self.signal) or (limit is not None and time.monotonic() - self.started >= seconds(limit))

    def is_due(self, step: int, is_last: bool) -> bool:
        """The last step is saved too, so that the run can be extended."""
        if (every := self.config.save_every) is None:
            return False
        return is_last or (
            step % every == 0 if isinstance(every, int) else time.monotonic() - self.saved >= seconds(every)
        )

    def save(self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer, scale: LossScale) -> None:
        flush(self.folder.metrics)
        progress = Progress(step, scale.value, scale.calm, self.folder.metrics.stat().st_size, self.data_hashes)
        self.folder.checkpoints.save(progress, model, optimizer)
        self.saved = time.monotonic()

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer, scale: LossScale) -> int:
        """Returns the number of steps already taken."""
        if (progress := self.folder.progress) is None:
            return 0
        self.folder.checkpoints.restore(progress.step, model, optimizer)
        if scale.active and progress.loss_scale > 1:  # `dtype: auto` may have meant bf16 on another machine
            scale.value = progress.loss_scale
        scale.calm = progress.calm_steps
        notice(f"Resuming after step {progress.step:,}.")
        return progress.step

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM ask for a stop after this step. A second Ctrl-C does not wait."""

        def ask_to_stop(number: int, frame: FrameType | None) -> None:
            if self.signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number
            # Not `print`, which fails if the signal came in the middle of another.
            os.write(2, b"\nSaving after this step, then stopping. Ctrl-C again quits at once.\n")

        is_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
        before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
