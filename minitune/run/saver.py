"""When to save, and when to stop early. A run stops only between steps, where it can be saved whole."""

import math
import os
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from minitune.batch import Example
from minitune.config.settings import seconds
from minitune.errors import Interrupted, RunError, UserError, first_line, logger
from minitune.hardware import lack_of_room
from minitune.io.atomic import WriteError, discard
from minitune.io.process import Caught, catching_signals
from minitune.run.best import Evaluation
from minitune.run.folder import RunFolder
from minitune.run.job import Job
from minitune.scorers.scorer import ScorerError
from minitune.store.checkpoint import Checkpoints, write_together
from minitune.store.result import write_result
from minitune.trainer import Trainer
from minitune.training.objective import Objective
from minitune.training.objectives.reward import reward_objective
from minitune.training.schedule import Step

OnStep = Callable[[dict[str, Any]], object]


class Saver:
    """Writes a run's checkpoints and its result, and watches the clock and the signals."""

    def __init__(self, trainer: Trainer, job: Job, folder: RunFolder, started: float) -> None:
        """`started` is when `train.max_time` began to count, by `time.monotonic`."""
        self.trainer = trainer
        self.job = job
        self.folder = folder
        self.ranks = folder.ranks
        self.config = job.config.train
        self.started = started
        self.last_saved = time.monotonic()
        self.saved_step = 0  # that of the newest checkpoint
        self.caught = Caught()
        self.must_stop = False
        self.has_checked = False
        self.evaluations: list[Evaluation] = []
        self._warn_if_there_is_no_room()

    def restore(self) -> None:
        progress = self.folder.progress
        if progress is None:
            return
        self.trainer.restore(self.folder.checkpoints, progress, self.folder.manifest)
        self.evaluations += map(Evaluation.from_json, progress.evaluations)
        logger.info(f"Resuming after step {progress.step:,}.")
        self.saved_step = progress.step

    def save_if_due(self, step: Step) -> None:
        """It also saves if the run must stop here, and sets `must_stop`."""
        self._check_once()
        if step.number == self.job.schedule.total:  # `finish` saves it, and nothing is gained by stopping short of that
            return

        # Clocks and signals differ between ranks, so any one may ask.
        limit = self.config.max_time
        is_late = limit is not None and time.monotonic() - self.started >= seconds(limit)
        answers = self.ranks.all_gather((self.caught.number, is_late, self._is_due(step.number)))
        signals, late, due = zip(*answers, strict=True)
        self.caught.number = self.caught.number or max(signals)

        self.must_stop = any(signals) or any(late)
        if self.must_stop or any(due):
            # One example for each rank shows a run that has diverged, at a small part of a step's cost.
            self._check_weights(step.examples[: self.ranks.world_size])
            self._save_checkpoint()
            self.ranks.barrier()

    def save_best(self) -> None:
        self._save(self.folder.best, with_optimizer=False)
        self.ranks.barrier()

    def finish(self, chosen: int) -> None:
        """A checkpoint of the last step, so that the run can be extended, and then the `chosen` step's result."""
        last = self.trainer.steps_done
        self.folder.record_edits()
        self._check_weights(next(self.job.schedule.steps(after=last - 1)).examples)
        if self.config.save_every is not None and self.saved_step < last:
            try:
                self._save_checkpoint()
            except WriteError as error:
                cause = first_line(error.__context__ or error)
                logger.warning(f"The last checkpoint cannot be written ({cause}). Only extending the run needs it.")
        if chosen != last:
            self.trainer.state.read_tensors(self.folder.best, chosen)
        self._save_result(has_checkpoint=self.saved_step == last)

    # Stopping.

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        with catching_signals(self._acknowledge_signal) as self.caught:
            yield

    @contextmanager
    def saving_if_a_scorer_fails(self) -> Iterator[None]:
        try:
            yield
        except ScorerError:
            if self.config.save_every is not None and self.saved_step < self.trainer.steps_done:
                self._save_checkpoint()
                self.ranks.barrier()
            raise

    def report_stop(self) -> None:
        step, total = self.trainer.steps_done, self.job.schedule.total
        print(f"Stopped and saved after step {step:,} of {total:,}. Run the same command to carry on.")
        if self.caught.number:
            raise Interrupted(self.caught.number)

    def _acknowledge_signal(self) -> None:
        if not self.ranks.is_main:
            return
        with suppress(OSError):  # the terminal may be gone
            # Not `print`, which fails if the signal came in the middle of another.
            os.write(2, b"\nSaving after this step, then stopping. Ctrl-C again quits at once.\n")

    # Checkpoints.

    def _is_due(self, step: int) -> bool:
        every = self.config.save_every
        if every is None:
            return False
        if isinstance(every, int):
            return step % every == 0
        return time.monotonic() - self.last_saved >= seconds(every)

    def _save_checkpoint(self) -> None:
        self._save(self.folder.checkpoints, with_optimizer=True)
        self.saved_step = self.trainer.steps_done
        self.folder.checkpoints.keep_newest(self.saved_step, self.config.keep)
        self.last_saved = time.monotonic()

    def _save(self, checkpoints: Checkpoints, with_optimizer: bool) -> None:
        self.folder.record_edits()
        self.trainer.state.save(
            checkpoints,
            self.trainer.steps_done,
            with_optimizer,
            metrics_bytes=self.folder.flush_metrics(),
            data=self.job.data.hashes,
            evaluations=[asdict(evaluation) for evaluation in self.evaluations],
        )

    def _check_once(self) -> None:
        """An optimizer has no state until it has taken a step. What cannot be saved is refused then, not later."""
        if self.has_checked:
            return
        self.has_checked = True
        try:
            self.trainer.state.optimizer_state.save()
        except UserError as error:
            if self.config.save_every is not None or self.config.max_time is not None:
                raise
            logger.warning(f"This run cannot be stopped and resumed: {error}")

    def _check_weights(self, examples: Sequence[Example]) -> None:
        """Weights that give NaN are never saved. Finite ones can still overflow in use, so they are tried too."""
        name = self.trainer.state.first_not_finite()
        if name is not None:
            raise diverged(self.trainer, f"{name} is not finite")
        # Not by a fork's objective, which may count its calls or draw random numbers.
        objective = reward_objective(None) if self.trainer.model.spec.reward_head else Objective()
        loss = self.trainer.evaluate([_with_targets(example) for example in examples], objective)["loss"]
        if not math.isfinite(loss):
            raise diverged(self.trainer, "the loss after this update is not finite")

    # The result. A full disk must not cost all the training.

    def _warn_if_there_is_no_room(self) -> None:
        if not self.ranks.is_main:
            return
        model = self.trainer.model
        itemsize = 4 if self.config.method == "lora" else model.dtype.itemsize
        needed = itemsize * sum(p.numel() for p in model.parameters() if p.requires_grad)
        lack = lack_of_room(self.folder.path, needed, "the result")
        if lack:
            logger.warning(f"output: {lack} Free some disk space before the run ends.")

    def _save_result(self, has_checkpoint: bool) -> None:
        """Without a checkpoint of the last step, the weights are only in memory, so another disk is tried too."""
        folder = self.folder
        try:
            write_together(self.ranks, folder.result, self._write_result)
        except WriteError as error:
            elsewhere = None if has_checkpoint else self._save_result_elsewhere()
            if elsewhere is None:
                raise
            raise RunError(
                f"{folder.result} cannot be written ({first_line(error.__context__ or error)}), so the result is in "
                f"{elsewhere}. Free some disk space, and move that folder into {folder.path}: the run is then finished."
            ) from None

    def _save_result_elsewhere(self) -> Path | None:
        path = Path(tempfile.gettempdir(), f"minitune-result-{uuid.uuid4().hex}", self.folder.result.name)
        with suppress(OSError):
            if self.ranks.is_main:
                path.parent.mkdir(mode=0o700)
        try:
            write_together(self.ranks, path, self._write_result)
        except WriteError:
            discard(path.parent)
            return None
        return path

    def _write_result(self, result: Path | None) -> None:
        planned = self.job.planned
        write_result(planned.model, planned.source, planned.encoder.template, self.folder.manifest.prompts, result)


def diverged(trainer: Trainer, problem: str) -> RunError:
    return RunError(
        f"step {trainer.steps_done}: {problem}, so training stopped, and these weights are not saved. "
        f"{trainer.optimizer.loss_scale.remedy}."
    )


def _with_targets(example: Example) -> Example:
    """GRPO's prompts have none, so a last token is added to predict."""
    if example.n_supervised:
        return replace(example, columns={})
    tokens = example.branches[0].tokens
    return Example(np.append(tokens, tokens[-1]), np.arange(len(tokens) + 1) == len(tokens), example.source)


@contextmanager
def saving_if_it_raises(on_step: OnStep | None) -> Iterator[OnStep | None]:
    """If `on_step` raises, the run saves and stops as it does for a signal, and the exception is raised after that."""
    if on_step is None or threading.current_thread() is not threading.main_thread():  # no other catches signals
        yield on_step
        return
    raised: list[BaseException] = []

    def guarded(line: dict[str, Any]) -> None:
        if raised:  # other ranks may be a step ahead
            return
        try:
            on_step(line)
        except BaseException as error:
            raised.append(error)
            signal.raise_signal(signal.SIGTERM)

    try:
        yield guarded
    except Interrupted:
        if not raised:
            raise
    if raised:
        raise raised[0]
