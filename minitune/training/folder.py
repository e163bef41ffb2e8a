"""A run's folder. docs/runs.md describes what is in it.

A result appears under its own name only once it is whole, and is never replaced without `--restart`.
"""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from safetensors import SafetensorError

from minitune import __version__
from minitune.config import Config
from minitune.config_reader import read_config
from minitune.errors import RunError, UserError, first_line, notice
from minitune.files import read_json, write_json

FORMAT = 1
RESULTS = ("adapter", "model")
LAYOUT_KEYS = ("device", "micro_tokens", "recompute", "kernels")


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.config, self.path = config, Path(config.output).expanduser()
        self.stamp, self.settings = self.path / "run.json", self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / ("adapter" if config.train.method == "lora" else "model")

    def check(self, restart: bool) -> bool:
        """Refuse a folder in which something would be lost. True if it holds this very run, finished."""
        results = [self.path / name for name in RESULTS]
        for kind, name in (("model", self.config.model.name), ("adapter", self.config.model.adapter)):
            start = Path(name).expanduser().resolve() if name else None
            if start and (start == self.path.resolve() or any(start.is_relative_to(r.resolve()) for r in results)):
                raise UserError(
                    f"output: {self.path} holds the {kind} that this run starts from. Choose another folder."
                )
        if not self.stamp.exists():
            if taken := [path for path in (self.settings, self.metrics, *results) if path.exists()]:
                raise UserError(f"output: {taken[0]} exists and is not from a minitune run. Choose another folder.")
            return False
        if read_json(self.stamp).get("format") != FORMAT:
            raise UserError(f"{self.stamp}: this run is in a later format. Upgrade minitune, or change output.")
        if restart:
            return False
        if not any(result.exists() for result in results):
            notice(f"{self.path} holds a run that did not finish. Starting it over.")
            return False
        if changed := _differences(read_config(self.settings), self.config):
            raise UserError(
                f"output: {self.path} holds a finished run with another {', '.join(changed)}. "
                "Change output, or pass --restart to replace that run."
            )
        return True

    def create(self) -> None:
        """Finds out, before the download, that the folder can be written."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self.stamp, {"format": FORMAT, "minitune": __version__})
        except OSError as error:
            raise UserError(f"output: cannot write in {self.path} ({error.strerror}). Choose another folder.") from None

    def begin(self, revision: str | None) -> None:
        """Clears the way for a new run. It is called last, when everything that can be refused has been checked."""
        for name in RESULTS:
            shutil.rmtree(self.path / name, ignore_errors=True)
        self.metrics.write_text("")
        settings = dataclasses.asdict(self.config)
        settings["model"]["revision"] = revision
        self.settings.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")

    @contextmanager
    def writing_result(self) -> Iterator[Path]:
        partial = self.result.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            yield partial
            partial.rename(self.result)
        except (OSError, SafetensorError) as error:
            raise RunError(f"{self.result}: cannot be written ({first_line(error)}). Free some disk space.") from None


def _differences(stored: Config, asked: Config) -> list[str]:
    """The keys that would change the result."""
    skipped = {f"train.{key}" for key in LAYOUT_KEYS} | ({"model.revision"} if asked.model.revision is None else set())
    return [
        f"{section}.{key}"
        for section in ("model", "lora", "data", "train")
        for key, value in vars(getattr(asked, section)).items()
        if value != getattr(getattr(stored, section), key) and f"{section}.{key}" not in skipped
    ]
