"""`loss.png`, drawn from `metrics.jsonl`, the same curves for several runs at once, and a confusion matrix."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minitune.errors import printable
from minitune.io.atomic import atomic_write
from minitune.scorers.confusion import Confusion

POINTS = 400  # a longer run is drawn as the means of this many stretches
PANELS = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm", "speed": "tokens/s"}  # key: title
# The panels that some objectives add. title: keys
MORE_PANELS = {
    "reward accuracy": ["reward_accuracy"],
    "rewards": ["reward_margin", "reward_chosen", "reward_rejected"],
    "the answers' loss for a token": ["chosen_loss", "rejected_loss"],
    "reward": ["reward", "reward_std"],  # and each reward's own, as reward.NAME
    "shares of the samples and groups": ["cut_off_share", "no_signal_share"],
    "tokens in an answer": ["answer_length"],
    "entropy": ["entropy"],
    "seconds of sampling": ["sampling_seconds"],
    "KL": ["kl"],
}
LOG_RANGE = 10  # losses that differ by more than this factor get a log axis

Lines = list[dict[str, Any]]


def draw(lines: Lines, path: Path) -> None:
    lines = [line | {"speed": line["tokens"] / line["seconds"]} if "loss" in line else line for line in lines]
    logged = {key for line in lines for key in line}
    more = {title: keys for title, keys in MORE_PANELS.items() if logged.intersection(keys)}
    if "reward" in more:
        more["reward"] = more["reward"] + sorted(key for key in logged if re.fullmatch(r"reward\.[^.]+", key))
    drawn = {f"eval_{key}" for keys in more.values() for key in keys}
    scores = [key for key in _score_keys([lines]) if key not in drawn and not key.startswith("eval_loss@")]
    figure, panels = _figure(len(PANELS) + len(more) + bool(scores))
    for axes, key in zip(panels, PANELS, strict=False):
        keys = [key, *sorted(one for one in logged if key == "loss" and one.partition("@")[0] == "eval_loss")]
        curves = [_curve(axes, lines, one) for one in keys]
        if len(keys) > 1:
            _legend(axes, curves, ["train", *(one.replace("_loss", "", 1) for one in keys[1:])])
        _finish(axes, PANELS[key], is_loss=key == "loss")
    for axes, (title, keys) in zip(panels[len(PANELS) :], more.items(), strict=False):
        curves = [_curve(axes, lines, key, color=f"C{i}") for i, key in enumerate(keys)]
        held_out = [_curve(axes, lines, f"eval_{key}", color=f"C{i}", linestyle="--") for i, key in enumerate(keys)]
        _legend(axes, curves, keys)
        _finish(axes, f"{title} (held-out in dashes)" if any(held_out) else title)
    if scores:
        curves = [_curve(panels[-1], lines, key) for key in scores]
        _legend(panels[-1], curves, [key.removeprefix("eval_") for key in scores])
        _finish(panels[-1], "held-out scores")
    _save(figure, path)


def draw_together(runs: Mapping[str, Lines], path: Path) -> None:
    """A colour for each run. The first panel has the losses, and each scorer has one more."""
    scores = _score_keys(list(runs.values()))
    figure, (losses, *panels) = _figure(1 + len(scores))
    curves = []
    for number, lines in enumerate(runs.values()):
        curves.append(_curve(losses, lines, "loss", color=f"C{number}", alpha=0.5))
        _curve(losses, lines, "eval_loss", color=f"C{number}", linestyle="--")
        for axes, key in zip(panels, scores, strict=True):
            _curve(axes, lines, key, color=f"C{number}")
    _legend(losses, curves, list(runs))
    _finish(losses, "loss: training, and held-out in dashes", is_loss=True)
    for axes, key in zip(panels, scores, strict=True):
        _finish(axes, key.removeprefix("eval_"))
    _save(figure, path)


def draw_confusion(confusion: Confusion, path: Path) -> None:
    """A cell's colour is its share of its row, so that a rare label's mistakes show too."""
    from matplotlib.figure import Figure

    counts = np.array(confusion.matrix)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    inches = min(5 + len(counts) / 5, 30)
    figure = Figure(figsize=(inches, inches), layout="tight")
    axes = figure.add_subplot(xlabel="the model's answer", ylabel="the right answer")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names = [printable(label[:40]) for label in confusion.labels]
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), color=colour, size=8, ha="center", va="center")
    _save(figure, path)


def _score_keys(runs: Sequence[Lines]) -> list[str]:
    """An evaluation's figures but its loss, and without the parts of a score."""
    keys = dict.fromkeys(key for lines in runs for line in lines for key in line)
    return [key for key in keys if key.startswith("eval_") and key != "eval_loss" and "." not in key]


def _figure(n_panels: int) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # not pyplot, which would take over a notebook's figures

    n_rows = math.ceil(n_panels / 2)
    figure = Figure(figsize=(10, max(3 * n_rows, 5)), layout="tight")
    return figure, [figure.add_subplot(n_rows, min(n_panels, 2), 1 + i) for i in range(n_panels)]


def _curve(axes: Any, lines: Lines, key: str, **style: Any) -> Any:
    """None if no line has `key`."""
    points = np.array([(line["step"], line[key]) for line in lines if type(line.get(key)) in (int, float)], dtype=float)
    if not len(points):
        return None
    x, y = np.array([stretch.mean(axis=0) for stretch in np.array_split(points, min(POINTS, len(points)))]).T
    marker = "o" if key.startswith("eval_") else "." if len(x) < 30 else None
    return axes.plot(x, y, marker=marker, **style)[0]


def _legend(axes: Any, curves: list[Any], names: list[str]) -> None:
    """The names are users' text, in which matplotlib would take $ for maths, and hide one that starts with _."""
    named = [(curve, name) for curve, name in zip(curves, names, strict=True) if curve]
    legend = axes.legend([curve for curve, _ in named], ["."] * len(named))
    for text, (_, name) in zip(legend.get_texts(), named, strict=True):
        text.set(text=printable(name), parse_math=False)


def _finish(axes: Any, title: str, is_loss: bool = False) -> None:
    lowest, highest = axes.dataLim.intervaly
    if is_loss and lowest > 0 and highest > LOG_RANGE * lowest:
        axes.set_yscale("log")
    elif lowest >= 0:
        axes.set_ylim(0, None)
    axes.set_title(printable(title), parse_math=False)
    axes.set_xlabel("step")
    axes.grid(alpha=0.3)


def _save(figure: Any, path: Path) -> None:
    with atomic_write(path) as partial:
        figure.savefig(partial, format=path.suffix.removeprefix(".") or "png")
