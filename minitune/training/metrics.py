"""What a run shows as it goes: a line of `metrics.jsonl` for each step and evaluation, and a progress bar."""

import json
import math
import sys
from pathlib import Path

from tqdm import tqdm

from minitune.errors import notice


class MetricsLog:
    def __init__(self, path: Path | None, total_steps: int, done: int) -> None:
        """Only the first rank has a `path`."""
        self.path = path
        # In a log file, every redraw would be one more line.
        interval = 0.1 if sys.stderr.isatty() else 10
        self.bar = tqdm(
            total=total_steps, initial=done, desc="training", unit="step", mininterval=interval, dynamic_ncols=True
        )

    def step(self, number: int, numbers: dict[str, float]) -> None:
        self._write(number, numbers)
        speed = numbers["tokens"] / numbers["seconds"]
        self.bar.set_postfix_str(f"loss {numbers['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()

    def evaluation(self, number: int, numbers: dict[str, float]) -> None:
        self._write(number, numbers)
        notice(f"step {number}: eval loss {numbers['eval_loss']:.4f}")

    def eval_losses(self) -> list[float]:
        lines = map(json.loads, self.path.read_text(encoding="utf-8").splitlines() if self.path else [])
        return [line["eval_loss"] for line in lines if line.get("eval_loss") is not None]

    def close(self) -> None:
        self.bar.close()

    def _write(self, number: int, numbers: dict[str, float]) -> None:
        if self.path is None:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": number} | finite) + "\n")
