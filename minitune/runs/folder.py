"""A run's folder, and whether a run starts, resumes or is refused in it. docs/runs.md describes its files."""

import dataclasses
import itertools
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import Self

import yaml

from minitune import __version__
from minitune.config import Config
from minitune.config.reader import read_config
from minitune.data.chats.prompts import PromptFormat
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.io.atomic import discard, flush, write_json, write_text
from minitune.io.files import read_json
from minitune.runs.checkpoint import Checkpoints, Progress
from minitune.training.objective import Objective
from minitune.training.optimizer import MakeOptimizer, make_optimizer

FORMAT = 1
RESULTS = ("adapter", "model")
# Keys of `train` that may change on resuming: they leave the steps already taken as they would have been.
LAYOUT_KEYS = {"device", "devices", "shard", "offload", "micro_tokens", "recompute", "memory", "share_prefix"}
FREE_KEYS = LAYOUT_KEYS | {"kernels", "compile", "save_every", "max_time", "eval_every", "samples", "report_to"}
LENGTH_KEYS = {"train.steps", "train.epochs"}
OR_RESTART = "Change output, or pass --restart to replace that run."


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`run.json`: what a run needs to be used later, beyond its settings."""

    started: str  # some chat templates write the date, and a resumed run must see the same
    directory: str  # where its relative paths begin
    base: str = ""  # a hash of the base model
    prompts: PromptFormat | None = None
    replaced: dict[str, str] = dataclasses.field(default_factory=dict)  # a fork's objective and optimizer, by name
    minitune: str = __version__
    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        if (values := read_json(path)).get("format") != FORMAT:
            raise UserError(f"{path}: this run is in a later format. Upgrade minitune, or change output.")
        try:
            datetime.fromisoformat((manifest := cls(**values)).started)
        except (TypeError, ValueError):
            raise UserError(f"{path}: a field is missing or malformed. Restore the file, or pass --restart.") from None
        return manifest


class RunFolder:
    def __init__(self, config: Config, restart: bool, ranks: Ranks, replaced: dict[str, str]) -> None:
        """The first rank takes the folder's lock, looks at what is there and tells the others. It changes nothing."""
        self.config, self.path, self.ranks = config, Path(config.output).expanduser(), ranks
        self.manifest_file, self.settings = self.path / "run.json", self.path / "config.yaml"
        self.metrics, self.checkpoints = self.path / "metrics.jsonl", Checkpoints(self.path / "checkpoints", ranks)
        self.result = self.path / ("adapter" if config.train.method == "lora" else "model")
        self.finished = False
        self.progress: Progress | None = None  # where to resume from
        self.manifest = Manifest(datetime.now().isoformat(), str(Path.cwd()), replaced=replaced)
        self._lock: int | None = None
        try:
            if ranks.is_main:
                self._keep_others_safe()
                self._take_lock()
                if self.manifest_file.exists() and not restart:
                    self._look_at_earlier_run()
            found = self.config, self.finished, self.progress, self.manifest
            self.config, self.finished, self.progress, self.manifest = ranks.all_gather(found)[0]
        except BaseException:
            self.close()
            raise

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(self.manifest.started)

    def _keep_others_safe(self) -> None:
        results = [self.path / name for name in RESULTS]
        for kind, name in (("model", self.config.model.name), ("adapter", self.config.model.adapter)):
            start = Path(name).expanduser().resolve() if name else None
            if start and (start == self.path.resolve() or any(start.is_relative_to(r.resolve()) for r in results)):
                raise UserError(
                    f"output: {self.path} holds the {kind} that this run starts from. Choose another folder."
                )
        ours = self.settings, self.metrics, self.checkpoints.folder, self.path / "tensorboard", self.path / "loss.png"
        taken = [path for path in (*ours, *results) if path.exists()]
        if taken and not self.manifest_file.exists():
            raise UserError(f"output: {taken[0]} exists and is not from a minitune run. Choose another folder.")

    def _look_at_earlier_run(self) -> None:
        manifest = Manifest.read(self.manifest_file)
        has_result = any((self.path / name).exists() for name in RESULTS)
        if not has_result and not self.checkpoints.all():
            notice(f"{self.path} holds a run that did not finish, and has no checkpoint. Starting it over.")
            return
        stored = read_config(self.settings)
        changed = _differences(stored, self.config)
        changed += sorted({key for key, _ in manifest.replaced.items() ^ self.manifest.replaced.items()})
        self.finished = has_result and not changed
        if refused := [key for key in changed if key not in LENGTH_KEYS or not self.checkpoints.all()]:
            kind = "a finished" if has_result else "an unfinished"
            raise UserError(f"output: {self.path} holds {kind} run with another {', '.join(refused)}. {OR_RESTART}")
        self.progress = None if self.finished else self.checkpoints.latest()
        self.manifest = manifest
        self.config = dataclasses.replace(self.config, model=stored.model)  # with the commit that it used

    def check_resumable(self, data: dict[str, str], total_steps: int) -> None:
        """What only the examples can show: an edited row, or a run that is already past its new end."""
        if self.progress is None:
            return
        for part in ("train", "eval"):
            if data[part] != self.progress.data[part]:
                raise UserError(
                    f"data.{part} gives other tokens than it did for the run in {self.path}: a row, the template "
                    f"or the tokenizer has changed. Put it back. {OR_RESTART}"
                )
        if total_steps < self.progress.step:
            raise UserError(
                f"train.steps or train.epochs ends this run at step {total_steps:,}, and the one in {self.path} "
                f"is at step {self.progress.step:,} already. {OR_RESTART}"
            )

    def create(self) -> None:
        """Finds out, before the download, that the folder can be written."""
        if not self.ranks.is_main:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            if not self.manifest_file.exists() or not os.access(self.path, os.W_OK):
                self._write_manifest()
        except OSError as error:
            raise UserError(f"output: cannot write in {self.path} ({error.strerror}). Choose another folder.") from None

    def begin(self, revision: str | None, base_hash: str, prompts: PromptFormat) -> None:
        """Clears the way. It is called last, when everything else that can be refused has been checked."""
        if self.progress and self.manifest.base != base_hash:
            raise UserError(
                f"model.name: the weights or config.json of {self.config.model.name} are not those that the run in "
                f"{self.path} began with. Put them back. {OR_RESTART}"
            )
        if not self.ranks.is_main:
            return
        if self.progress is None:
            for path in (self.checkpoints.folder, *(self.path / name for name in RESULTS)):
                discard(path)
            discard(self.path / "tensorboard")
            (self.path / "loss.png").unlink(missing_ok=True)
            self.manifest = dataclasses.replace(self.manifest, base=base_hash, prompts=prompts)
            self._write_manifest()
        elif self.result.exists():
            names = (f"{self.result.name}-{number}" for number in itertools.count(1))
            kept = self.result.rename(next(self.path / name for name in names if not (self.path / name).exists()))
            notice(f"Extending a finished run. Its result is kept as {kept}.")
        with self.metrics.open("ab") as file:
            file.truncate(min(file.tell(), self.progress.metrics_bytes if self.progress else 0))
        settings = dataclasses.asdict(self.config)
        settings["model"]["revision"] = revision
        write_text(self.settings, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def flush_metrics(self) -> int:
        """Returns the file's length, once that much of it is on the disk."""
        if not self.ranks.is_main:
            return 0
        flush(self.metrics)
        return self.metrics.stat().st_size

    def _write_manifest(self) -> None:
        write_json(self.manifest_file, dataclasses.asdict(self.manifest))

    def _take_lock(self) -> None:
        """The system lets go of it when the process ends, however it ends, so it is never stale."""
        if sys.platform == "win32" or self._lock is not None or not self.path.is_dir():
            return
        import fcntl

        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"output: another process is training in {self.path}. Stop it, or change output.") from None
        except OSError:
            notice(f"{self.path} is on a file system with no locks. Do not start a second run in it.")

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def replaced_parts(objective: Objective, optimizer: MakeOptimizer) -> dict[str, str]:
    """The names of those that are not the usual ones. A name is all that can be known of a function in a later run."""
    parts = {
        "objective": (objective.loss, Objective().loss),
        "denominator": (objective.denominator, Objective().denominator),
        "optimizer": (optimizer, make_optimizer),
    }
    functions = {part: getattr(given, "func", given) for part, (given, usual) in parts.items() if given is not usual}
    return {part: getattr(function, "__name__", type(function).__name__) for part, function in functions.items()}


def _differences(stored: Config, asked: Config) -> list[str]:
    """The keys that would change the result."""
    skipped = {f"train.{key}" for key in FREE_KEYS} | ({"model.revision"} if asked.model.revision is None else set())
    return [
        f"{section}.{key}"
        for section in ("model", "lora", "data", "train")
        for key, value in vars(getattr(asked, section)).items()
        if value != getattr(getattr(stored, section), key) and f"{section}.{key}" not in skipped
    ]
