"""`loss.png`, drawn from `metrics.jsonl`."""

from pathlib import Path
from typing import Any

import numpy as np

from minitune.io.atomic import atomic_write

POINTS = 400  # a longer run is drawn as the means of this many stretches
PANELS = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm", "speed": "tokens/s"}  # key: title


def draw(lines: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would take over a notebook's figures

    steps = []
    for line in lines:
        if "loss" in line:
            speed = line["tokens"] / line["seconds"]
            steps.append(line | {"speed": speed})
    evaluations = [line for line in lines if line.get("eval_loss") is not None]

    figure = Figure(figsize=(10, 6), layout="tight")
    for axes, key in zip(figure.subplots(2, 2).flat, PANELS, strict=True):
        x, y = _smoothed(steps, key)
        marker = "." if len(x) < 30 else None
        axes.plot(x, y, marker=marker, label="train")
        if key == "loss" and evaluations:
            eval_steps = [line["step"] for line in evaluations]
            eval_losses = [line["eval_loss"] for line in evaluations]
            axes.plot(eval_steps, eval_losses, marker="o", label="eval")
            axes.legend()
        axes.set(title=PANELS[key], xlabel="step", ylim=(0, None))
        axes.grid(alpha=0.3)
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png")


def _smoothed(steps: list[dict[str, Any]], key: str) -> tuple[np.ndarray, np.ndarray]:
    """The step numbers and the values of `key`, as at most POINTS points."""
    points = np.array([(line["step"], line[key]) for line in steps], dtype=float)  # [steps, 2]
    stretches = np.array_split(points, min(POINTS, len(points)))
    means = np.array([stretch.mean(axis=0) for stretch in stretches])
    return means[:, 0], means[:, 1]
