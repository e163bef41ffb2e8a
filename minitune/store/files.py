"""The files of a run's folder, and its `run.json`. docs/runs.md describes them."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self

from minitune import __version__
from minitune.config.reader import read_config
from minitune.config.settings import Config
from minitune.data.encoder import Encoder
from minitune.data.questions import PromptFormat
from minitune.errors import UserError
from minitune.io.atomic import write_json
from minitune.io.files import read_json
from minitune.scorers.scorer import is_reward_model

FORMAT = 6  # migrate.py brings an earlier one forward


class RunFiles:
    """Where each part of the run in `path` is, whether or not it exists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.settings = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.best = path / "best"  # checkpoints with no optimizer state: the weights of the best evaluation
        self.results = [self.result("lora"), self.result("full")]

        self.rows = path / "rows"  # data that was passed to `minitune.train` in memory
        self.examples = path / "examples.npy"  # a hash of each example, by which an edited row is found
        self.reference = path / "reference.npz"  # the reference model's scores, for DPO and KTO in full fine-tuning
        self.teacher_states = path / "teacher-states"  # in distillation on fixed data, until the run has finished

        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.plot = path / "loss.png"
        self.tensorboard = path / "tensorboard"
        self.data_report = path / "data-report.txt"
        self.samples = path / "samples.jsonl"
        self.rollouts = path / "rollouts.jsonl"  # a group of GRPO's samples from each step
        self.answers = path / "answers"  # what `eval.metrics` judged, with a file for each evaluation

    def answers_after(self, step: int) -> Path:
        return self.answers / f"step-{step:09}.jsonl"

    def result(self, method: str) -> Path:
        return self.path / ("adapter" if method == "lora" else "model")

    def read_settings(self, overrides: Sequence[str] = ()) -> Config:
        return read_config(self.settings, overrides, needs_data=False)

    def keep_others_safe(self, config: Config, what: str) -> None:
        """Before a run writes here. `what` is the setting or the call that named this folder."""
        inputs = [("model", config.model.name), ("adapter", config.model.adapter), ("teacher", config.distill.teacher)]
        inputs += [
            ("reward model", name) for name in (*config.grpo.rewards, *config.eval.metrics) if is_reward_model(name)
        ]
        for kind, name in inputs:
            if name is None:
                continue
            start = Path(name).expanduser().resolve()
            if start == self.path.resolve() or any(start.is_relative_to(path.resolve()) for path in self.results):
                raise UserError(
                    f"{what}: {self.path} holds the {kind} that this run starts from. Choose another folder."
                )
        ours = [self.settings, self.metrics, self.checkpoints, self.tensorboard, self.plot, self.examples]
        ours += [self.teacher_states]
        ours += [self.summary, self.data_report, self.samples, self.answers, self.reference, self.rollouts]
        ours += sorted(self.best.glob(f"step-{9 * '[0-9]'}"), reverse=True)
        taken = [path for path in [*ours, *self.results] if path.exists()]
        if taken and not self.manifest.exists():
            raise UserError(f"{what}: {taken[0]} exists and is not from a minitune run. Choose another folder.")


@dataclass(frozen=True)
class Manifest:
    """When and where a run began, and what it began from. A run keeps the format that it began in."""

    started: str  # some chat templates write the date, and a resumed run must see the same
    directory: str  # where its relative paths begin
    base: str = ""  # the base model's identity
    prompts: PromptFormat | None = None
    replaced: dict[str, str] = field(default_factory=dict)  # a fork's objective and optimizer, by name
    columns: list[str] = field(default_factory=list)  # those that a fork's objective reads
    adapter: str | None = None  # a hash of model.adapter
    edited: list[str] | None = None  # the ops whose reference code was changed, or None if that is not known
    data: dict[str, str] | None = None  # a hash of the train and of the eval examples
    revision: str | None = None  # model.revision as it was asked for. config.yaml has the commit that it led to.
    tokenizer: str | None = None  # a hash of its vocabulary and of the chat template, which no checkpoint holds
    teacher: str | None = None  # distill.teacher's identity
    in_use: int = 0  # bytes of the GPU that something else held, which the layout was planned around
    minitune: str = __version__
    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_json(path)
        stored_format = values.get("format")
        if isinstance(stored_format, int) and stored_format > FORMAT:
            raise UserError(f"{path}: this run is in a later format. Upgrade minitune, or change output.")
        try:
            manifest = cls(**values)
            datetime.fromisoformat(manifest.started)
        except (TypeError, ValueError):
            manifest = None
        if manifest is None or stored_format not in range(1, FORMAT + 1):
            raise UserError(f"{path}: a field is missing or malformed. Restore the file, or pass --restart.")
        return manifest

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))


def name_of(function: object) -> str:
    """For `Manifest.replaced`. A later run can know no more of a function than that."""
    inner = getattr(function, "func", function)  # inside a `partial`
    return str(getattr(inner, "__name__", type(inner).__name__))


def tokenizer_hash(encoder: Encoder) -> str:
    """For `Manifest.tokenizer`."""
    template = encoder.template.source if encoder.template else ""
    return hashlib.sha256(encoder.tokenizer.stored.vocabulary.read_bytes() + template.encode()).hexdigest()
