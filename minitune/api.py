"""The Python API: the commands, as functions. docs/python.md describes it."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minitune.config.reader import read_config
from minitune.results.model import Model
from minitune.runs.run import run
from minitune.training.objective import Objective
from minitune.training.optimizer import MakeOptimizer, make_optimizer

__all__ = ["Objective", "load", "train"]


def train(
    config: str | Path | Mapping[str, Any],
    *overrides: str,
    restart: bool = False,
    objective: Objective | None = None,
    optimizer: MakeOptimizer = make_optimizer,
) -> Path:
    """Trains or resumes, and returns the run's folder. `config` is a YAML file, a recipe's name, or a dict."""
    settings = read_config(config if isinstance(config, Mapping) else Path(config), overrides)
    try:
        run(settings, restart, objective, optimizer)
    finally:
        gc.collect()  # in a notebook, the next cell needs the GPU's memory
    return Path(settings.output).expanduser()


def load(name: str | Path, *overrides: str) -> Model:
    """A run's folder, finished or stopped, an adapter's folder, or any model."""
    return Model(name, overrides)
