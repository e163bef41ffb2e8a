"""A stored run -> the settings that it was trained with, as they must be written to mean the same here and now."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from minitune.config import Config, as_sources
from minitune.data.files.in_memory import is_written_rows
from minitune.data.templates.template import CHATML
from minitune.errors import UserError
from minitune.scorers.builtin import BUILT_IN
from minitune.store import migrate
from minitune.store.files import Manifest, RunFiles


def read_run(files: RunFiles, overrides: Sequence[str] = ()) -> tuple[Manifest, Config]:
    manifest = Manifest.read(files.manifest)
    if not files.settings.exists():
        raise UserError(
            f"{files.path}: this run ended before its first step, so there is nothing to use. Train it again."
        )
    given_keys = [setting.partition("=")[0].strip() for setting in overrides]
    config = _with_paths_from(Path(manifest.directory), files.read_settings(overrides), files, given_keys)
    return manifest, migrate.with_its_rules(config, manifest)


def _with_paths_from(directory: Path, config: Config, files: RunFiles, given_keys: list[str]) -> Config:
    """A run's relative paths began at the directory that it was started in. Those that were just given begin here."""

    def moved(key: str, name: str) -> str:
        if key in given_keys:
            return name
        if is_written_rows(name):  # they are in the run's folder, wherever that is now
            return str(files.rows / Path(name).name)
        is_there = (directory / name).exists() or glob.glob(name, root_dir=directory)
        return str(directory / name) if is_there and directory != Path.cwd() else name

    model = replace(config.model, name=moved("model.name", config.model.name))
    if model.adapter:
        model = replace(model, adapter=moved("model.adapter", model.adapter))

    changes: dict[str, Any] = {}
    for part in ("train", "eval"):
        sources = getattr(config.data, part)
        if isinstance(sources, str | tuple):
            key = f"data.{part}"
            sources = as_sources(sources, Path() if key in given_keys else directory)
            changes[part] = tuple(replace(one, path=moved(key, one.path)) for one in sources)
    if config.data.chat_template not in ("auto", "none", CHATML):
        changes["chat_template"] = moved("data.chat_template", config.data.chat_template)

    def moved_models(key: str, scorers: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name if name in BUILT_IN else moved(key, name) for name in scorers)

    return replace(
        config,
        model=model,
        data=replace(config.data, **changes),
        eval=replace(config.eval, metrics=moved_models("eval.metrics", config.eval.metrics)),
        grpo=replace(config.grpo, rewards=moved_models("grpo.rewards", config.grpo.rewards)),
    )
