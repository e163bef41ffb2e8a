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
from minitune.runs import plot
from minitune.runs.folder import RunFolder
from minitune.runs.trackers import TRACKERS

PLOT_SECONDS = 30


class MetricsLog(ExitStack):
    def __init__(self, folder: RunFolder, total_steps: int) -> None:
        super().__init__()
        self.folder, self.writes = folder, folder.ranks.is_main
        done, names = folder.progress.step if folder.progress else 0, folder.config.train.report_to
        self.trackers = [TRACKERS[name](folder, done, self) for name in dict.fromkeys(names) if self.writes]
        self.plots = self.writes and importlib.util.find_spec("matplotlib") is not None
        self.next_plot = time.monotonic() + PLOT_SECONDS
        self.callback(self._plot)
        interval = 0.1 if sys.stderr.isatty() else 10  # in a log file, every redraw would be one more line
        bar = tqdm(
            desc="training", total=total_steps, initial=done, unit="step", mininterval=interval, dynamic_ncols=True
        )
        self.bar = self.enter_context(bar)

    def step(self, number: int, numbers: dict[str, float]) -> None:
        self._write(number, numbers)
        speed = numbers["tokens"] / numbers["seconds"]
        self.bar.set_postfix_str(f"loss {numbers['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()
        if time.monotonic() >= self.next_plot:
            self._plot()

    def evaluation(self, number: int, numbers: dict[str, float]) -> None:
        self._write(number, numbers)
        notice(f"step {number}: eval loss {numbers['eval_loss']:.4f}")

    def summary(self) -> str:
        lines = self._lines()
        if not (steps := [line for line in lines if "loss" in line]):
            return ""
        tokens, seconds = (sum(line[key] for line in steps) for key in ("tokens", "seconds"))
        peak, run = max(line["peak_memory_bytes"] for line in steps) / 2**30, shlex.quote(str(self.folder.path))
        said = [
            f"{len(steps):,} steps in {tqdm.format_interval(seconds)}, "
            f"at {tokens / seconds:,.0f} tokens/s and a peak of {peak:.2f} GiB."
        ]
        held_out = [line["eval_loss"] for line in lines if line.get("eval_loss") is not None]
        losses = held_out or [line["loss"] for line in steps]
        said.append(f"{'Eval' if held_out else 'Training'} loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
        said.append(f"Saved {self.folder.result}\n\nNext:")
        commands = f"generate {run}", f"eval {run}", f"export {run} --to {shlex.quote(f'{self.folder.path}/merged')}"
        return "\n".join([*said, *(f"  {_program()} {command}" for command in commands)])

    def _lines(self) -> list[dict[str, Any]]:
        text = self.folder.metrics.read_text(encoding="utf-8") if self.writes else ""
        return [json.loads(line) for line in text.splitlines()]

    def _write(self, number: int, numbers: dict[str, float]) -> None:
        if not self.writes:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}  # JSON has no NaN
        with self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": number} | finite) + "\n")
        for tracker in self.trackers:
            tracker(number, numbers)

    def _plot(self) -> None:
        started = time.monotonic()
        try:
            lines = self._lines() if self.plots else []
            if any("loss" in line for line in lines):
                plot.draw(lines, self.folder.path / "loss.png")
        except Exception as error:  # a picture is not worth a run
            notice(f"loss.png cannot be drawn ({first_line(error)}), and is left as it is.")
            self.plots = False
        self.next_plot = time.monotonic() + max(PLOT_SECONDS, 100 * (time.monotonic() - started))  # 1% of the time


def _program() -> str:
    """As it can be typed here, whether or not the environment is activated."""
    on_path = shutil.which("minitune")
    if on_path and Path(on_path).parent == Path(sys.executable).parent:
        return "minitune"
    python = Path(sys.executable)
    python = python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python
    return f"{shlex.quote(str(python))} -m minitune"
