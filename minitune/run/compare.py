"""`minitune compare`: the settings in which some runs differ, beside their scores. It reads no weight."""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from minitune.config.reader import config_as_yaml
from minitune.errors import UserError, first_line, logger, printable
from minitune.hardware import GIB
from minitune.io.files import read_json
from minitune.io.progress import aligned
from minitune.run import plot
from minitune.run.best import LOSS, Criterion
from minitune.run.summary import loss_text
from minitune.run.summary_file import FORMAT
from minitune.scorers.judge import Mean
from minitune.store.files import Manifest, RunFiles
from minitune.store.metrics_file import read_lines

PICTURES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Run:
    """What a run's folder says of it."""

    settings: dict[str, Any]  # by dotted key, with what each `auto` became
    lines: list[dict[str, Any]]
    summary: dict[str, Any]  # empty if the run is from before format 4
    eval_hash: str | None
    is_finished: bool

    @classmethod
    def read(cls, name: str) -> Self:
        files = RunFiles(Path(name).expanduser())
        if not files.manifest.exists() or not files.settings.exists():
            raise UserError(f"{name} is not the folder of a run that has begun. Name each run's `output`.")
        manifest = Manifest.read(files.manifest)
        summary = _read_summary(files.summary)
        sections = yaml.safe_load(config_as_yaml(files.read_settings()))
        del sections["output"]
        settings = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
        settings |= summary.get("auto", {}) | manifest.replaced
        is_finished = any(path.exists() for path in files.results)
        return cls(settings, read_lines(files.metrics), summary, (manifest.data or {}).get("eval"), is_finished)

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.lines if LOSS in line]

    @property
    def result(self) -> dict[str, Any]:
        """The evaluation of its result, or if it has not finished, its latest."""
        return self.summary.get("result") or (self.evaluations[-1] if self.evaluations else {})

    def figures(self) -> dict[str, str]:
        steps = [line for line in self.lines if "loss" in line]
        figures = {}
        if steps:
            figures["steps"] = f"{steps[-1]['step']:,}" + ("" if self.is_finished else ", not finished")
            figures["last training loss"] = loss_text(steps[-1]["loss"])
            figures["tokens/s"] = f"{sum(s['tokens'] for s in steps) / sum(s['seconds'] for s in steps):,.0f}"
            figures["peak memory"] = f"{max(line['peak_memory_bytes'] for line in steps) / GIB:.2f} GiB"
        if self.evaluations:
            lowest = min(self.evaluations, key=lambda line: line[LOSS])
            figures["lowest eval loss"] = f"{loss_text(lowest[LOSS])} at step {lowest['step']:,}"
            figures["scored at step"] = f"{self.result['step']:,}"
        for key, value in self.result.items():
            if key.startswith("eval_") and isinstance(value, int | float):
                name = Criterion.of(key).name
                mean = self.result.get("scores", {}).get(name)
                figures[name] = str(Mean(**mean)) if mean else loss_text(value)
        return figures


def compare(names: Sequence[str], picture: Path, as_json: bool) -> None:
    if picture.suffix not in PICTURES:
        raise UserError(f"--plot is {picture}. End its name in one of {', '.join(PICTURES)}.")
    runs = {name: Run.read(name) for name in names}
    keys = dict.fromkeys(key for run in runs.values() for key in run.settings)
    first, *others = runs.values()
    differing = [key for key in keys if any(run.settings.get(key) != first.settings.get(key) for run in others)]
    if len({run.eval_hash for run in runs.values() if run.eval_hash}) > 1:
        logger.warning(
            "These runs' held-out tokens differ, by their rows, template or tokenizer. So their losses do not compare."
        )

    if as_json:
        listed = [
            {"run": name, "settings": {key: run.settings.get(key) for key in differing}, "result": run.result}
            for name, run in runs.items()
        ]
        print(json.dumps(listed))
    else:
        figures = [run.figures() for run in runs.values()]
        rows = [["", *runs]]
        rows += [[key, *(_text(run.settings.get(key)) for run in runs.values())] for key in differing]
        rows.append([""] * len(rows[0]))
        for label in dict.fromkeys(label for own in figures for label in own):
            rows.append([label, *(own.get(label, "-") for own in figures)])
        print(aligned([[printable(cell) for cell in row] for row in rows]))
    _draw(runs, picture)


def _draw(runs: dict[str, Run], picture: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        logger.info("To have the curves drawn, run `pip install matplotlib`.")
        return
    try:
        plot.draw_together({name: run.lines for name, run in runs.items()}, picture)
    except OSError as error:
        raise UserError(f"--plot: {picture} cannot be written ({error.strerror}). Name another file.") from None
    logger.info(f"The curves are in {picture}.")


def _read_summary(path: Path) -> dict[str, Any]:
    """All that matters in it is in metrics.jsonl too, so a fault is only said."""
    if not path.exists():
        return {}
    try:
        summary = read_json(path)
        if summary["format"] > FORMAT:
            raise UserError("it is in a later format")
        _check_summary(summary)
    except (UserError, KeyError, TypeError, ValueError, AttributeError) as error:
        logger.warning(f"{path} cannot be read ({first_line(error)}), so the run's last evaluation is shown.")
        return {}
    return summary


def _check_summary(summary: dict[str, Any]) -> None:
    """Uses each part as the table will, so that a malformed one raises here."""
    result = summary.get("result") or {"step": 0, "scores": {}}
    format(result["step"], ",")
    for mean in result["scores"].values():
        str(Mean(**mean))
    summary["auto"].items()


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\n", "\\n")
