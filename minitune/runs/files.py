"""The files of a run's folder. docs/runs.md describes them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFiles:
    """Where each part of the run in `path` is, whether or not it exists."""

    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def settings(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def rows(self) -> Path:
        """Data that was passed to `minitune.train` in memory."""
        return self.path / "rows"

    @property
    def examples(self) -> Path:
        """A hash of each example, by which an edited row is found."""
        return self.path / "examples.npy"

    @property
    def plot(self) -> Path:
        return self.path / "loss.png"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def result(self, method: str) -> Path:
        return self.path / ("adapter" if method == "lora" else "model")

    @property
    def results(self) -> list[Path]:
        return [self.result("lora"), self.result("full")]
