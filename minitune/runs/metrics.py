"""What a run shows as it goes: `metrics.jsonl`, a progress bar, `loss.png`, and a summary at the end."""

import importlib.util
import json
import math
import shlex
import shutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minitune.errors import first_line, notice
from minitune.hardware import peak_memory
from minitune.runs import plot
from minitune.runs.folder import RunFolder
from minitune.runs.trackers import TRACKERS

PLOT_SECONDS = 30


class MetricsLog(ExitStack):
    """Takes each step's and each evaluation's numbers on every rank, and on rank 0 sends them wherever they go."""

    def __init__(self, folder: RunFolder, total_steps: int) -> None:
        super().__init__()
        self.folder = folder
        self.ranks = folder.ranks
        self.clock = time.perf_counter()
        steps_done = folder.progress.step if folder.progress else 0

        tracker_names = dict.fromkeys(folder.config.train.report_to) if self.ranks.is_main else {}
        self.trackers = [TRACKERS[name](folder, steps_done, self) for name in tracker_names]

        self.plots = self.ranks.is_main and importlib.util.find_spec("matplotlib") is not None
        self.next_plot = time.monotonic() + PLOT_SECONDS
        self.callback(self._plot)

        interval = 0.1 if sys.stderr.isatty() else 10  # in a log file, every redraw would be one more line
        bar = tqdm(
            desc="training",
            total=total_steps,
            initial=steps_done,
            unit="step",
            mininterval=interval,
            dynamic_ncols=True,
        )
        self.bar = self.enter_context(bar)

    def start_clock(self) -> None:
        self.clock = time.perf_counter()

    def step(self, number: int, metrics: dict[str, float]) -> None:
        peak = max(self.ranks.all_gather(peak_memory(self.ranks.device)))
        metrics = metrics | {"seconds": time.perf_counter() - self.clock, "peak_memory_bytes": peak}
        line = self._write(number, metrics)
        speed = metrics["tokens"] / metrics["seconds"]
        self.bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()
        if time.monotonic() >= self.next_plot:
            self._plot()
        if self.ranks.to_caller is not None:
            self.ranks.to_caller(line)

    def evaluation(self, number: int, metrics: dict[str, float]) -> None:
        self._write(number, metrics)
        notice(f"step {number}: eval loss {metrics['eval_loss']:.4f}")

    def summary(self) -> str:
        lines = self._lines()
        steps = [line for line in lines if "loss" in line]
        if not steps:
            return ""
        tokens = sum(line["tokens"] for line in steps)
        seconds = sum(line["seconds"] for line in steps)
        peak = max(line["peak_memory_bytes"] for line in steps) / 2**30
        held_out = [line["eval_loss"] for line in lines if line.get("eval_loss") is not None]
        losses = held_out or [line["loss"] for line in steps]
        program = _program()
        run = shlex.quote(str(self.folder.path))
        merged = shlex.quote(f"{self.folder.path}/merged")
        return (
            f"{len(steps):,} steps in {tqdm.format_interval(seconds)}, "
            f"at {tokens / seconds:,.0f} tokens/s and a peak of {peak:.2f} GiB.\n"
            f"{'Eval' if held_out else 'Training'} loss went from {losses[0]:.4f} to {losses[-1]:.4f}.\n"
            f"Saved {self.folder.result}\n\n"
            "Next:\n"
            f"  {program} generate {run}\n"
            f"  {program} eval {run}\n"
            f"  {program} export {run} --to {merged}"
        )

    def _lines(self) -> list[dict[str, Any]]:
        text = self.folder.files.metrics.read_text(encoding="utf-8") if self.ranks.is_main else ""
        return [json.loads(line) for line in text.splitlines()]

    def _write(self, number: int, metrics: dict[str, float]) -> dict[str, Any]:
        """Returns the line of `metrics.jsonl`."""
        line: dict[str, Any] = {"step": number}
        for name, value in metrics.items():
            line[name] = value if math.isfinite(value) else None  # JSON has no NaN
        if self.ranks.is_main:
            with self.folder.files.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        for tracker in self.trackers:
            tracker(number, metrics)
        return line

    def _plot(self) -> None:
        started = time.monotonic()
        try:
            lines = self._lines() if self.plots else []
            if any("loss" in line for line in lines):
                plot.draw(lines, self.folder.files.plot)
        except Exception as error:  # a picture is not worth a run
            notice(f"loss.png cannot be drawn ({first_line(error)}), and is left as it is.")
            self.plots = False
        took = time.monotonic() - started
        self.next_plot = time.monotonic() + max(PLOT_SECONDS, 100 * took)  # at most 1% of the time


def _program() -> str:
    """As it can be typed here, whether or not the environment is activated."""
    python = Path(sys.executable)
    on_path = shutil.which("minitune")
    if on_path and Path(on_path).parent == python.parent:
        return "minitune"
    if python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    return f"{shlex.quote(str(python))} -m minitune"
