"""What a run shows as it goes: `metrics.jsonl`, a progress bar, `loss.png`, any trackers, and GRPO's samples."""

import importlib.util
import json
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from minitune.allocator import peak_memory
from minitune.errors import first_line, logger
from minitune.io.atomic import write_text
from minitune.io.progress import ProgressBar
from minitune.run import plot
from minitune.run.folder import RunFolder
from minitune.run.job import Job
from minitune.run.summary import EARLY, loss_text, no_signal_warning
from minitune.run.trackers import TRACKERS
from minitune.scorers.judge import Answer
from minitune.store.checkpoint import Progress
from minitune.store.metrics_file import MetricsFile

PLOT_SECONDS = 30


class MetricsLog(ExitStack):
    """Takes each step's and each evaluation's numbers on every rank, and on rank 0 sends them wherever they go."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self.ranks = folder.ranks
        self.clock = time.perf_counter()
        steps_done = folder.progress.step if folder.progress else 0
        self.file = MetricsFile(folder.files.metrics, folder.progress) if self.ranks.is_main else None
        if job.planned.rewards and self.ranks.is_main:
            job.planned.rewards.on_group = RolloutsFile(folder.files.rollouts, folder.progress).append

        tracker_names = dict.fromkeys(folder.config.train.report_to) if self.ranks.is_main else {}
        self.trackers = [TRACKERS[name](folder, steps_done, self) for name in tracker_names]

        self.plots = self.ranks.is_main and importlib.util.find_spec("matplotlib") is not None
        self.next_plot = time.monotonic() + PLOT_SECONDS
        self.callback(self._plot)

        self.bar = self.enter_context(ProgressBar("training", job.schedule.total, "step", steps_done, leave=True))

    @property
    def lines(self) -> list[dict[str, Any]]:
        """The whole run's steps and evaluations. Only rank 0 has them."""
        return self.file.lines if self.file else []

    def start_clock(self) -> None:
        self.clock = time.perf_counter()

    def step(self, number: int, metrics: dict[str, float]) -> None:
        peak = max(self.ranks.all_gather(peak_memory(self.ranks.device)))
        metrics = metrics | {"seconds": time.perf_counter() - self.clock, "peak_memory_bytes": peak}
        line = self._write(number, metrics)
        speed = metrics["tokens"] / metrics["seconds"]
        shown = "reward" if "reward" in metrics else "loss"
        self.bar.update(note=f"{shown} {loss_text(metrics[shown])}, {speed:,.0f} tokens/s")
        if number == EARLY:
            warning = no_signal_warning([line for line in self.lines if "loss" in line], self.folder.config.grpo)
            if warning:
                logger.warning(warning)
        if time.monotonic() >= self.next_plot:
            self._plot()
        if self.ranks.to_caller is not None:
            self.ranks.to_caller(dict(line))

    def evaluation(self, number: int, metrics: dict[str, float], shown: Mapping[str, object]) -> None:
        """`shown` are reported beside the loss."""
        self._write(number, metrics)
        figures = [f"{name} {value}" for name, value in shown.items()]
        if self.folder.config.train.objective != "grpo":  # whose eval loss is only its reward, negated
            figures.insert(0, f"eval loss {loss_text(metrics['eval_loss'])}")
        logger.info(f"step {number}: {'; '.join(figures)}")

    def _write(self, number: int, metrics: dict[str, float]) -> dict[str, Any]:
        """Returns the line of `metrics.jsonl`."""
        line: dict[str, Any] = {"step": number}
        for name, value in metrics.items():
            line[name] = value if math.isfinite(value) else None  # JSON has no NaN
        if self.file:
            self.file.append(line)
        for tracker in self.trackers:
            tracker(number, metrics)
        return line

    def _plot(self) -> None:
        started = time.monotonic()
        try:
            if self.plots and any("loss" in line for line in self.lines):
                plot.draw(self.lines, self.folder.files.plot)
        except Exception as error:  # a picture is not worth a run
            logger.warning(f"loss.png cannot be drawn ({first_line(error)}), and is left as it is.")
            self.plots = False
        took = time.monotonic() - started
        self.next_plot = time.monotonic() + max(PLOT_SECONDS, 100 * took)  # at most 1% of the time


class RolloutsFile:
    """`rollouts.jsonl`: a group of GRPO's samples from each step."""

    def __init__(self, path: Path, progress: Progress | None) -> None:
        self.path = path
        self.can_write = True
        if progress:
            self._forget_steps_after(progress.step)

    def append(self, group: list[Answer], step: int) -> None:
        if not self.can_write:
            return
        first = group[0]
        line = {"step": step, "source": first.source, "prompt": first.prompt, "expected": first.expected}
        samples = [{"text": one.got, "stopped": one.stopped, "scores": one.scores} | one.episode for one in group]
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line | {"samples": samples}) + "\n")
        except OSError as error:
            logger.warning(f"{self.path} cannot be written ({first_line(error)}). Training goes on without it.")
            self.can_write = False

    def _forget_steps_after(self, step: int) -> None:
        """They will be taken again. A kill may also have left half a line."""
        if not self.path.exists():
            return
        kept = []
        for line in self.path.read_text(encoding="utf-8", errors="replace").splitlines():
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + "\n")
        write_text(self.path, "".join(kept))
