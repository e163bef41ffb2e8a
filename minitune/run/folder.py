"""A run's folder, and whether a run starts, resumes or is refused in it."""

import dataclasses
import itertools
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minitune.checks.edits import edits_in_model
from minitune.config import Config
from minitune.config.reader import config_as_yaml
from minitune.data.dataset import Dataset
from minitune.data.files.in_memory import copy_rows, is_written_rows
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, logger, printable
from minitune.io.atomic import discard, flush, write_text
from minitune.run.best import Criterion, Evaluation
from minitune.run.fork import Fork
from minitune.scorers.builtin import BUILT_IN
from minitune.store import migrate
from minitune.store.changes import LENGTH_KEYS, OR_RESTART, changed_keys, check_same_data, record_examples
from minitune.store.checkpoint import Checkpoints, Progress
from minitune.store.files import Manifest, RunFiles
from minitune.store.result import damage_to
from minitune.weights.identity import BaseIdentity, TrainedOn
from minitune.weights.source import ModelSource


class RunFolder:
    """The folder that `output` names. Only rank 0 touches it, and it loses nothing until `begin`."""

    def __init__(self, config: Config, restart: bool, ranks: Ranks, fork: Fork) -> None:
        """Rank 0 takes the folder's lock, looks at what is there, and tells the others."""
        self.config = config
        self.ranks = ranks
        self.path = Path(config.output).expanduser()
        self.files = RunFiles(self.path)
        self.result = self.files.result(config.train.method)
        self.checkpoints = Checkpoints(self.files.checkpoints, ranks)
        self.best = Checkpoints(self.files.best, ranks)
        self.finished = False
        self.progress: Progress | None = None  # where to resume from
        now = datetime.now().isoformat()
        self.manifest = Manifest(
            now, str(Path.cwd()), replaced=fork.replaced, columns=fork.columns, revision=config.model.revision
        )
        self._lock: FileLock | None = None
        try:
            if ranks.is_main:
                self.files.keep_others_safe(config, "output")
                self._take_lock()
                if self.files.manifest.exists() and not restart:
                    self._look_at_earlier_run()
            found = ranks.all_gather((self.config, self.finished, self.progress, self.manifest))
            agreed, self.finished, self.progress, self.manifest = found[0]
            data = dataclasses.replace(config.data, max_length=agreed.data.max_length, too_long=agreed.data.too_long)
            config = dataclasses.replace(config, model=agreed.model, data=data)
            self.config = migrate.with_its_rules(config, self.manifest)
        except BaseException:
            self.close()
            raise

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(self.manifest.started)

    # What can be refused, in the order in which it becomes known.

    def _look_at_earlier_run(self) -> None:
        manifest = Manifest.read(self.files.manifest)
        has_result = any(path.exists() for path in self.files.results)
        has_checkpoint = bool(self.checkpoints.all())
        if not has_result and not has_checkpoint:
            logger.info(f"{self.path} holds a run that did not finish, and has no checkpoint. Starting it over.")
            return

        stored = self.files.read_settings()
        self.config = migrate.with_its_defaults(self.config, stored, manifest)
        changed = changed_keys(migrate.with_its_rules(stored, manifest), migrate.with_its_rules(self.config, manifest))
        if manifest.revision == self.config.model.revision:  # a branch's name, where `stored` has its commit
            changed = [key for key in changed if key != "model.revision"]
        changed += sorted({part for part, _ in manifest.replaced.items() ^ self.manifest.replaced.items()})
        if manifest.columns != self.manifest.columns:
            changed.append("list of columns")
        refused = [key for key in changed if key not in LENGTH_KEYS or not has_checkpoint]
        if refused:
            kind = "a finished" if has_result else "an unfinished"
            raise UserError(f"output: {self.path} holds {kind} run with another {', '.join(refused)}. {OR_RESTART}")

        self.finished = has_result and not changed
        damage = damage_to(self.result) if self.finished else None
        if damage:
            again = "write it again from the last checkpoint" if has_checkpoint else "train it again"
            raise UserError(f"output: {damage} Move {self.result} away, and run the same command to {again}.")
        progress = None if self.finished else self.checkpoints.latest()
        self.progress = progress and migrate.with_evaluations(progress, self.files)
        if self.progress and self.config.eval.best:
            self._check_best_is_kept(self.progress)
        self.manifest = manifest
        self.config = dataclasses.replace(self.config, model=stored.model)  # with the commit that it used

    def _check_best_is_kept(self, progress: Progress) -> None:
        """If the result is to be the best, a run does not go on without the best so far."""
        criterion = Criterion.of_run(self.config)
        best = criterion.best_of(list(map(Evaluation.from_json, progress.evaluations)))
        if best is None or best.step in (progress.step, *self.best.whole_steps()):
            return
        path = self.best.path(best.step)
        if path.exists() or best.kept_for == criterion.key:
            fate = "damaged" if path.exists() else "missing"
            raise UserError(
                f"{path} had the best {criterion.name} so far, and is {fate}. "
                "Put back a copy, or set eval.best=null to end with the last step's weights, or pass --restart."
            )

    def check_resumable(self, data: Dataset, total_steps: int) -> None:
        """What the settings cannot show: an edited row or layer, or a run that is already past its new end."""
        if self.progress is None:
            return
        check_same_data(data, self.progress.data, self.files, self.config, migrate.had_other_rules(self.manifest))
        if total_steps < self.progress.step:
            raise UserError(
                f"train.steps or train.epochs ends this run at step {total_steps:,}, and the one in {self.path} "
                f"is at step {self.progress.step:,} already. {OR_RESTART}"
            )
        differing = migrate.other_edits(self.manifest)
        if differing:
            raise UserError(
                f"output: the run in {self.path} began with other code for {' and '.join(sorted(differing))}. "
                f"Resume it from the script or the checkout that it began in. {OR_RESTART}"
            )

    def create(self) -> None:
        """Finds out, before the download, that the folder can be written."""
        if not self.ranks.is_main:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            if not self.files.manifest.exists() or not os.access(self.path, os.W_OK):
                self.manifest.write(self.files.manifest)
        except OSError as error:
            raise UserError(f"output: cannot write in {self.path} ({error.strerror}). Choose another folder.") from None

    def begin(self, source: ModelSource, base: BaseIdentity, data: Dataset) -> None:
        """Clears the way. It is called last, when everything else that can be refused has been checked."""
        adapter = source.adapter.fingerprint() if source.adapter else None
        if self.progress is None:
            self.manifest = dataclasses.replace(
                self.manifest, base=base.value, adapter=adapter, prompts=data.train.about["prompts"], data=data.hashes
            )
        elif self.manifest.adapter not in (None, adapter):
            raise UserError(
                f"model.adapter: {self.config.model.adapter} is not the adapter that the run in {self.path} "
                f"began with. Put it back. {OR_RESTART}"
            )
        if not self.ranks.is_main:
            return

        if self.progress is None:
            self._discard_earlier_run()
            self.write_manifest()
            record_examples(data, self.files)
        else:
            base.check(TrainedOn(self.manifest.base, f"the run in {self.path}", OR_RESTART))
            if self.result.exists():
                self._keep_earlier_result()
        self._discard_answers(after=self.progress.step if self.progress else -1)
        self._write_settings(source.files.revision, data)
        write_text(self.files.data_report, printable(data.report) + "\n")

    # Writing.

    def write_manifest(self) -> None:
        if self.ranks.is_main:
            self.manifest.write(self.files.manifest)

    def record_edits(self) -> None:
        """Finding them runs the edited code, so a new run waits until it first saves something."""
        if self.progress is None and self.manifest.edited is None:
            self.manifest = dataclasses.replace(self.manifest, edited=edits_in_model())
            self.write_manifest()

    def flush_metrics(self) -> int:
        """Returns the file's length, once that much of it is on the disk."""
        if not self.ranks.is_main:
            return 0
        with suppress(OSError):  # on a full disk. A resumed run does without the lines that it finds missing.
            flush(self.files.metrics)
        return self.files.metrics.stat().st_size

    def _discard_earlier_run(self) -> None:
        for folder in (self.files.checkpoints, *self.files.results, self.files.tensorboard):
            discard(folder)
        self.best.keep_only([])
        for file in (
            self.files.plot,
            self.files.summary,
            self.files.samples,
            self.files.reference,
            self.files.rollouts,
        ):
            file.unlink(missing_ok=True)

    def _discard_answers(self, after: int) -> None:
        for path in self.files.answers.glob(f"step-{9 * '[0-9]'}.jsonl"):
            if int(path.stem.removeprefix("step-")) > after:
                path.unlink()

    def _keep_earlier_result(self) -> None:
        for number in itertools.count(1):
            kept = self.path / f"{self.result.name}-{number}"
            if not kept.exists():
                break
        self.result.rename(kept)
        logger.info(f"Extending a finished run. Its result is kept as {kept}.")

    def _write_settings(self, revision: str | None, data: Dataset) -> None:
        """Rows that were passed in memory stay with the run, so that it can be evaluated and resumed without them."""
        config = self.config
        moved: dict[str, Any] = {}
        for part in ("train", "eval"):
            path = getattr(config.data, part)
            if isinstance(path, str) and is_written_rows(path):
                moved[part] = str(self.files.rows / Path(path).name)
                if Path(path).resolve() != Path(moved[part]).resolve():
                    copy_rows(Path(path), Path(moved[part]), self._used_columns(data))
        model = dataclasses.replace(config.model, revision=revision)
        settings = dataclasses.replace(config, model=model, data=dataclasses.replace(config.data, **moved))
        write_text(self.files.settings, config_as_yaml(settings))

        in_use = config_as_yaml(settings)
        for earlier in self.files.rows.glob("*"):
            if is_written_rows(earlier.name) and earlier.name not in in_use:
                earlier.unlink()
        with suppress(OSError):  # unless it has anything in it
            self.files.rows.rmdir()

    def _used_columns(self, data: Dataset) -> set[str] | None:
        """None stands for all: a reward, or a scorer of the user's own, may read any."""
        if data.form == "prompts" or not set(self.config.eval.metrics) <= BUILT_IN.keys():
            return None
        return {column for part in data.parts for column in part.about["taken_columns"]}

    # The lock. The system lets go of it when the process ends, however it ends, so it is never stale.

    def _take_lock(self) -> None:
        if self._lock is not None or not os.access(self.path, os.W_OK) or not self.path.is_dir():
            return
        self._lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"output: another process is training in {self.path}. Stop it, or change output.") from None
        except (OSError, NotImplementedError):
            logger.warning(f"{self.path} is on a file system with no locks. Do not start a second run in it.")

    def close(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                if self._lock.is_locked:
                    os.unlink(self._lock.lock_file)
            self._lock.release()
            self._lock = None
