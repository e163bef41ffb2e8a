"""`loss.png`, drawn from `metrics.jsonl`."""

from pathlib import Path
from typing import Any

import numpy as np

from minitune.io.atomic import atomic_write

POINTS = 400  # a longer run is drawn as the means of this many stretches


def draw(lines: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would take over a notebook's figures

    steps = [line | {"speed": line["tokens"] / line["seconds"]} for line in lines if "loss" in line]
    figure = Figure(figsize=(10, 6), layout="tight")
    panels = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm", "speed": "tokens/s"}
    for axes, (key, title) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        points = np.array([(line["step"], line[key]) for line in steps], dtype=float)
        means = np.array([part.mean(axis=0) for part in np.array_split(points, min(POINTS, len(points)))])
        axes.plot(*means.T, marker="." if len(means) < 30 else None, label="train")
        held_out = [(line["step"], line["eval_loss"]) for line in lines if line.get("eval_loss") is not None]
        if key == "loss" and held_out:
            axes.plot(*zip(*held_out, strict=True), marker="o", label="eval")
            axes.legend()
        axes.set(title=title, xlabel="step", ylim=(0, None))
        axes.grid(alpha=0.3)
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png")
