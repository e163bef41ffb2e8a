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
    def best(self) -> Path:
        """Checkpoints with no optimizer state: the weights of the best evaluation."""
        return self.path / "best"

    @property
    def rows(self) -> Path:
        """Data that was passed to `minitune.train` in memory."""
        return self.path / "rows"

    @property
    def examples(self) -> Path:
        """A hash of each example, by which an edited row is found."""
        return self.path / "examples.npy"

    @property
    def reference(self) -> Path:
        """The reference's scores, for DPO and KTO in full fine-tuning."""
        return self.path / "reference.npz"

    @property
    def plot(self) -> Path:
        return self.path / "loss.png"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def data_report(self) -> Path:
        return self.path / "data-report.txt"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def rollouts(self) -> Path:
        """A group of GRPO's samples from each step."""
        return self.path / "rollouts.jsonl"

    @property
    def answers(self) -> Path:
        """What `eval.metrics` judged, with a file for each evaluation."""
        return self.path / "answers"

    def answers_after(self, step: int) -> Path:
        return self.answers / f"step-{step:09}.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def result(self, method: str) -> Path:
        return self.path / ("adapter" if method == "lora" else "model")

    @property
    def results(self) -> list[Path]:
        return [self.result("lora"), self.result("full")]
