"""Checkpoints: all that a run needs to carry on exactly where it was, and nothing of the frozen base.

    checkpoints/step-000000120/
        state.json           the format, a `Progress`, and a checksum of each file
        model.safetensors    each trained parameter in fp32, and its optimizer state as `<name>:exp_avg` and so on
    best/step-000000090/     the same with no optimizer state: the weights of the best evaluation

No random state is needed, since a step's examples and dropout follow from the seed and its number. Tensors are
stored whole and by name, so nothing in a checkpoint depends on how the run was laid out.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.io.atomic import atomic_folder, discard
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.runs.files import RunFiles
from minitune.runs.state_file import STATE, Damaged, Progress, read_state, write_state
from minitune.weights.peft_format import ADAPTER_CONFIG
from minitune.weights.shards import Shards
from minitune.weights.trained import TrainedTensors
from minitune.weights.write import write_tensors

NAME = re.compile(r"step-[0-9]{9}")  # any other, such as a copy that the user has made, is left alone


class Checkpoints:
    """The folder of a run's checkpoints. Only rank 0 touches the disk, so machines need not share one."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        self.ranks = ranks
        self.damaged: set[Path] = set()  # those that `latest` has passed over

    def all(self) -> list[Path]:
        """The newest first."""
        return sorted((path for path in self.folder.glob("step-*") if NAME.fullmatch(path.name)), reverse=True)

    def steps(self) -> list[int]:
        return [int(path.name.partition("-")[2]) for path in self.all()]

    def whole_steps(self) -> set[int]:
        return {progress.step for progress in map(self._if_whole, self.all()) if progress}

    def latest(self) -> Progress | None:
        """That of the newest checkpoint that is whole. To know that, it reads all of it."""
        for partial in self._unfinished():
            notice(f"{partial} is incomplete, and is not used.")
        for path in self.all():
            progress = self._if_whole(path)
            if progress:
                return progress
        if self.all():
            raise UserError(
                f"{self.folder}: no checkpoint can be read. Restore one from a copy, or start over with "
                "`minitune train --restart`. Nothing has been deleted."
            )
        return None

    def _if_whole(self, path: Path) -> Progress | None:
        try:
            progress = _checked(path)
            if path != self.path(progress.step):
                raise Damaged(f"{STATE} is that of step {progress.step:,}")
        except Damaged as damage:
            notice(f"{path} is damaged, and is not used ({damage}).")
            self.damaged.add(path)
            return None
        return progress

    def save(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        """Every rank must call this, to help gather the tensors."""
        with atomic_folder(self.path(progress.step), self.ranks.is_main) as folder:
            write_tensors(folder, tensors, torch.float32)
            if folder:
                write_state(folder, progress)

    def keep_newest(self, step: int, count: int) -> None:
        """Once `step` is saved. A damaged one must not take the place of the one to fall back on."""
        if self.ranks.is_main:
            earlier = [other for other in self.steps() if other < step and self.path(other) not in self.damaged]
            self.keep_only([step, *earlier][:count])

    def keep_only(self, steps: Collection[int]) -> None:
        if not self.ranks.is_main:
            return
        kept = {self.path(step) for step in steps}
        for other in (*self._unfinished(), *self.all()):
            if other not in kept:
                discard(other)
        self.damaged.clear()
        if not steps:
            with suppress(OSError):  # it may hold something of the user's
                self.folder.rmdir()

    def read(self, step: int, shapes: dict[str, torch.Size], required: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Every tensor, whole, on every rank, one at a time. `shapes` are those of the model's tensors."""
        shards = _shards(self.path(step)) if self.ranks.is_main else None
        slots = {key: shards.read(key).to("meta") for key in shards.shard_of} if shards else {}
        slots = self.ranks.all_gather(slots)[0]

        stored_shapes = {name: slot.shape for name, slot in slots.items() if ":" not in name}
        differing = [name for name, shape in stored_shapes.items() if shapes.get(name) != shape]
        differing += [name for name in required if name not in stored_shapes]
        if differing:
            raise UserError(
                f"{self.path(step)}: {differing[0]} does not fit the model, whose files must have changed. "
                "Put them back, or pass --restart."
            )
        for key, slot in slots.items():
            yield key, self.ranks.broadcast(shards.read(key) if shards else torch.empty_like(slot, device="cpu"))

    def _unfinished(self) -> list[Path]:
        return [path for path in self.folder.glob("step-*.partial") if NAME.fullmatch(path.name.partition(".")[0])]

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"


def run_of(path: Path) -> Path | None:
    """The run that `path` names: as its folder, as its `best`, or as one of its checkpoints."""
    if RunFiles(path).manifest.exists():
        return path
    if any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG)):  # a model that the user has put there
        return None
    for place in (path, Path(os.path.realpath(path))):
        for files in map(RunFiles, place.parents[:2]):
            is_inside = place == files.best or place.parent in (files.best, files.checkpoints)
            if is_inside and files.manifest.exists():
                return files.path
    if (path / STATE).exists():
        raise UserError(f"{path} is a checkpoint, which needs its run's settings. Put it in that run's checkpoints/.")
    return None


def trained_tensors(run: Path, named: Path) -> TrainedTensors:
    """Those of the checkpoint that is `named`, or if that is the run itself, of its latest."""
    files = RunFiles(run)
    checkpoints, best = (Checkpoints(folder, Ranks(torch.device("cpu"))) for folder in (files.checkpoints, files.best))
    if named == run:
        progress = checkpoints.latest()
        if progress is None:
            raise UserError(f"{run}: this run has neither a result nor a checkpoint. Train it again.")
        notice(f"{run} has not finished. Using its checkpoint after step {progress.step:,}.")
        named = checkpoints.path(progress.step)
    else:
        if named.resolve() == files.best.resolve():
            named = _best_checkpoint(files, best, checkpoints)
        try:
            progress = _checked(named)
        except Damaged as damage:
            others = [path.relative_to(run).as_posix() for path in (*best.all(), *checkpoints.all()) if path != named]
            problem = f"this checkpoint is damaged ({damage})" if named.exists() else "no such checkpoint"
            raise UserError(f"{named}: {problem}. Name {', '.join([*others, 'or the run itself'])}.") from None
    shards = _shards(named)
    return TrainedTensors(shards, {key: key for key in shards.shard_of if ":" not in key}, progress.token_ids)


def _best_checkpoint(files: RunFiles, best: Checkpoints, checkpoints: Checkpoints) -> Path:
    """If the last step was the best, `best/` holds no second copy of its weights."""
    paths = best.all()
    if not paths and files.summary.exists():
        evaluation = read_json(files.summary).get("best")
        if evaluation and evaluation["step"] in checkpoints.steps():
            paths = [checkpoints.path(evaluation["step"])]
    if not paths:
        return files.best
    notice(f"Using {paths[0]}.")
    return paths[0]


def _checked(path: Path) -> Progress:
    progress = read_state(path)
    try:  # with no checksums, only the headers can tell
        shards = _shards(path)
        for name in shards.shard_of:
            shards.shape(name)
    except UserError:
        raise Damaged("a file of its tensors is missing, cut off or malformed") from None
    return progress


def _shards(folder: Path) -> Shards:
    return Shards(ModelFiles(str(folder), key="output", config=STATE))
