"""When to save, and when to stop early. A run stops only between steps, where it can be saved whole."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import torch

from minitune.checks.edits import edits_in_model
from minitune.config.settings import seconds
from minitune.distributed.ranks import shard_like
from minitune.errors import Interrupted, RunError, UserError, first_line, notice
from minitune.io.signals import Caught, catching_signals
from minitune.layers.token_rows import TokenRows
from minitune.objectives.scorers import ScorerError
from minitune.runs.best import Evaluation
from minitune.runs.checkpoint import Checkpoints
from minitune.runs.finite import check_weights
from minitune.runs.folder import RunFolder
from minitune.runs.job import Job
from minitune.runs.optimizer_state import OptimizerState
from minitune.runs.result import is_written_alone, save_result
from minitune.runs.state_file import Progress
from minitune.training.optimizer import Optimizer
from minitune.training.schedule import Step


class Saver:
    """Moves a run's state between memory and its checkpoints, and watches the clock and the signals."""

    def __init__(self, folder: RunFolder, job: Job, optimizer: Optimizer, started: float) -> None:
        """`started` is when `train.max_time` began to count, by `time.monotonic`."""
        self.folder = folder
        self.job = job
        self.config = job.config.train
        self.optimizer = optimizer
        self.optimizer_state = OptimizerState(optimizer)
        self.started = started
        self.last_saved = time.monotonic()
        self.saved_step = 0  # that of the newest checkpoint
        self.caught = Caught()
        self.is_first_step = True
        self.evaluations: list[Evaluation] = []

    def restore(self) -> int:
        """Returns the number of steps already taken."""
        progress = self.folder.progress
        if progress is None:
            return 0

        self._read(self.folder.checkpoints, progress.step)
        self.evaluations += map(Evaluation.from_json, progress.evaluations)
        try:
            self.optimizer_state.restore_values(progress.optimizer)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(
                f"{self.folder.files.checkpoints}: the optimizer's state after step {progress.step:,} is malformed, or "
                "is another optimizer's. Move that checkpoint away to use the one before, or pass --restart."
            ) from None
        if self.folder.manifest.has_one_lr:
            self.optimizer.lr_ratios = {}

        loss_scale = self.optimizer.loss_scale
        if loss_scale.active and progress.loss_scale:  # `dtype: auto` may have meant bf16 on another machine
            loss_scale.value = progress.loss_scale
        loss_scale.calm_steps = progress.calm_steps
        notice(f"Resuming after step {progress.step:,}.")
        self.saved_step = progress.step
        return progress.step

    def save_if_due(self, step: Step) -> bool:
        """Returns whether the run must stop here."""
        if self.is_first_step:
            self._check_first_step()
            self.is_first_step = False
        if step.number == self.job.schedule.total:  # `finish` saves it, and nothing is gained by stopping short of that
            return False

        # Clocks and signals differ between ranks, so any one may ask.
        limit = self.config.max_time
        is_late = limit is not None and time.monotonic() - self.started >= seconds(limit)
        answers = self.folder.ranks.all_gather((self.caught.number, is_late, self._is_due(step.number)))
        signals, late, due = zip(*answers, strict=True)
        self.caught.number = self.caught.number or max(signals)

        must_stop = any(signals) or any(late)
        if must_stop or any(due):
            # One example for each rank shows a run that has diverged, at a small part of a step's cost.
            check_weights(self.job, step.number, step.examples[: self.folder.ranks.world_size], self.folder.ranks)
            self._save(step.number)
            self.folder.ranks.barrier()
        return must_stop

    def save_best(self, step: int) -> None:
        self.folder.best.save(self._progress(step, {}), self._model_tensors())
        self.folder.ranks.barrier()

    def save_before_failing(self, step: int) -> None:
        if self.config.save_every is not None and self.saved_step < step:
            self._save(step)
            self.folder.ranks.barrier()

    def saving_if_a_reward_fails(self, prepare: Callable[[Step], Step]) -> Callable[[Step], Step]:
        def prepare_or_save(step: Step) -> Step:
            try:
                return prepare(step)
            except ScorerError:
                self.save_before_failing(step.number - 1)
                raise

        return prepare_or_save

    def finish(self, last: int, chosen: int) -> None:
        """A checkpoint of the `last` step, so that the run can be extended, and then the `chosen` step's result."""
        check_weights(self.job, last, next(self.job.schedule.steps(after=last - 1)).examples, self.folder.ranks)
        if self.config.save_every is not None and self.saved_step < last:
            try:
                self._save(last)
            except (RunError, OSError) as error:
                if not is_written_alone(self.job, self.folder):
                    raise
                cause = first_line(error.__context__ or error)
                notice(f"The last checkpoint cannot be written ({cause}). Only extending the run needs it.")
        if chosen != last:
            self._read(self.folder.best, chosen)
        save_result(self.job, self.folder, has_checkpoint=self.saved_step == last)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        with catching_signals(self._acknowledge_signal) as self.caught:
            yield

    def report_stop(self, step: int) -> None:
        print(
            f"Stopped and saved after step {step:,} of {self.job.schedule.total:,}. Run the same command to carry on."
        )
        if self.caught.number:
            raise Interrupted(self.caught.number)

    def _is_due(self, step: int) -> bool:
        every = self.config.save_every
        if every is None:
            return False
        if isinstance(every, int):
            return step % every == 0
        return time.monotonic() - self.last_saved >= seconds(every)

    @torch.no_grad()
    def _read(self, checkpoints: Checkpoints, step: int) -> None:
        tensors = self._model_tensors()
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        for key, value in checkpoints.read(step, shapes, self.optimizer.parameters.named):
            if key in tensors:
                tensors[key].copy_(shard_like(tensors[key], value))
            else:
                self.optimizer_state.restore_tensor(key, value)

    def _save(self, step: int) -> None:
        optimizer_tensors, optimizer_values = self.optimizer_state.save()
        self.folder.checkpoints.save(self._progress(step, optimizer_values), self._model_tensors() | optimizer_tensors)
        self.folder.checkpoints.keep_newest(step, self.config.keep)
        self.saved_step = step
        self.last_saved = time.monotonic()

    def _progress(self, step: int, optimizer_values: dict[str, Any]) -> Progress:
        loss_scale = self.optimizer.loss_scale
        children = self.job.model.named_children()
        return Progress(
            step=step,
            loss_scale=loss_scale.value if loss_scale.active else None,
            calm_steps=loss_scale.calm_steps,
            metrics_bytes=self.folder.flush_metrics(),
            data=self.job.data.hashes,
            token_ids={name: rows.ids.tolist() for name, rows in children if isinstance(rows, TokenRows)},
            optimizer=optimizer_values,
            evaluations=[asdict(evaluation) for evaluation in self.evaluations],
        )

    def _model_tensors(self) -> dict[str, torch.Tensor]:
        """What is trained, and the rest of each adapter: an edited one may have buffers, or a frozen A."""
        tensors: dict[str, torch.Tensor] = dict(self.optimizer.parameters.named)
        for name, linear in self.job.model.linears().items():
            if linear.lora is not None:
                tensors |= linear.lora.state_dict(prefix=f"{name}.lora.", keep_vars=True)
        return tensors

    def _check_first_step(self) -> None:
        """An optimizer has no state until it has taken a step. What cannot be saved is refused now, not hours later."""
        try:
            self.optimizer_state.save()
        except UserError as error:
            if self.config.save_every is not None or self.config.max_time is not None:
                raise
            notice(f"This run cannot be stopped and resumed: {error}")
        if self.config.debug:  # this check runs the layers, so it has waited for the first real pass
            self.folder.check_edits(edits_in_model(self.job.model.backend))
            self.folder.write_manifest()

    def _acknowledge_signal(self) -> None:
        if not self.folder.ranks.is_main:
            return
        with suppress(OSError):  # the terminal may be gone
            # Not `print`, which fails if the signal came in the middle of another.
            os.write(2, b"\nSaving after this step, then stopping. Ctrl-C again quits at once.\n")
