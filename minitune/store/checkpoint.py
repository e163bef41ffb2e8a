"""Checkpoints: all that a run needs to carry on exactly where it was, and nothing of the frozen base.

    checkpoints/step-000000120/
        state.json           the format, a `Progress`, and a checksum of each file
        model.safetensors    each trained parameter in fp32, and its optimizer state as `<name>:exp_avg` and so on
    best/step-000000090/     the same with no optimizer state: the weights of the best evaluation

No random state is needed, since a step's examples and dropout follow from the seed and its number. Tensors are
stored whole and by name, so nothing in a checkpoint depends on how the run was laid out.
"""

import json
import math
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, first_line, logger
from minitune.io.atomic import WriteError, atomic_folder, discard, write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.store.files import RunFiles
from minitune.weights.peft_format import ADAPTER_CONFIG
from minitune.weights.shards import Shards
from minitune.weights.trained import TrainedTensors
from minitune.weights.write import LazyTensors, write_files

FORMAT = 4  # of state.json
FIRST_WITH_CHECKSUMS = 3
STATE = "state.json"
CHUNK_BYTES = 2**20
NAME = re.compile(r"step-[0-9]{9}")  # any other, such as a copy that the user has made, is left alone


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says how."""


@dataclass(frozen=True)
class Progress:
    """All of a checkpoint that is not a tensor."""

    step: int
    loss_scale: float | None  # only fp16 has one
    calm_steps: int
    metrics_bytes: int  # the length of metrics.jsonl, which shows whether it has lost lines since
    data: dict[str, str]  # a hash of the train and of the eval examples
    token_ids: dict[str, list[int]]  # whose rows `embedding_rows` and `head_rows` hold
    optimizer: dict[str, Any] = field(default_factory=dict)  # see optimizer_state.py
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # those so far: see minitune/run/best.py


def write_together(ranks: Ranks, path: Path, write: Callable[[Path | None], None]) -> None:
    """Rank 0 writes a folder, whole or not at all. The others get None, and help to gather. If it fails, all raise."""
    failure = None
    has_begun = False
    if ranks.is_main:
        try:
            with atomic_folder(path) as folder:
                has_begun = True
                write(folder)
        except WriteError as error:
            failure = error
    if not has_begun and ranks.world_size > 1:
        write(None)
    problem = ranks.from_main(failure and str(failure))
    if problem:
        raise failure or WriteError(problem)


def write_state(folder: Path, progress: Progress) -> None:
    """Call it last: it takes the checksum of every file that is in `folder`."""
    files = {path.name: file_checksum(path) for path in sorted(folder.iterdir())}
    state = {"format": FORMAT} | asdict(progress) | {"files": files}
    write_json(folder / STATE, state | {"checksum": _state_checksum(state)})


def read_state(folder: Path) -> Progress:
    """Raises `Damaged` unless every file is as it was written, as far as the format can tell."""
    try:
        state = _parse(folder / STATE)
        if state["format"] > FORMAT:
            raise UserError(f"{folder}: this checkpoint is in a later format. Upgrade minitune, or change output.")
        if state["format"] >= FIRST_WITH_CHECKSUMS:
            _verify(folder, state)
    except OSError as error:
        raise Damaged(f"{Path(error.filename or folder).name}: {error.strerror}") from None

    del state["format"]
    try:
        progress = Progress(**state)
    except TypeError:
        raise Damaged(f"{STATE} has other fields than it should") from None
    if not _is_well_formed(progress):
        raise Damaged(f"{STATE} has a value of the wrong kind")
    return progress


def _parse(path: Path) -> dict[str, Any]:
    try:
        state = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{STATE} is not JSON: {first_line(error)}") from None
    if not isinstance(state, dict) or not _is_count(state.get("format")) or state["format"] == 0:
        raise Damaged(f"{STATE} names no format")
    return state


def _verify(folder: Path, state: dict[str, Any]) -> None:
    """Takes the checksums out of `state`."""
    stored = state.pop("checksum", None)
    if stored != _state_checksum(state):
        raise Damaged(f"{STATE} does not match its checksum")
    for name, checksum in state.pop("files").items():
        if file_checksum(folder / name) != checksum:
            raise Damaged(f"{name} does not match its checksum")


def _state_checksum(state: dict[str, Any]) -> int:
    """Of the values, so that the file's spacing and line ends do not matter."""
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def file_checksum(path: Path) -> dict[str, int]:
    """CRC-32 is for accidents and not for forgery, and keeps up with most disks."""
    crc = 0
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(CHUNK_BYTES), b""):
            crc = zlib.crc32(chunk, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _is_well_formed(progress: Progress) -> bool:
    """All that can be checked in the formats that have no checksum."""
    if not all(_is_count(count) for count in (progress.step, progress.calm_steps, progress.metrics_bytes)):
        return False
    if not all(isinstance(mapping, dict) for mapping in (progress.data, progress.token_ids, progress.optimizer)):
        return False
    scale = progress.loss_scale
    has_scale = scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf)
    has_hashes = all(isinstance(progress.data.get(part), str) for part in ("train", "eval"))
    has_ids = all(isinstance(ids, list) and all(map(_is_count, ids)) for ids in progress.token_ids.values())
    has_optimizer = all(isinstance(part, dict) for part in progress.optimizer.values())
    return has_scale and has_hashes and has_ids and has_optimizer


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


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
            logger.warning(f"{partial} is incomplete, and is not used.")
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
            logger.warning(f"{path} is damaged, and is not used ({damage}).")
            self.damaged.add(path)
            return None
        return progress

    def save(self, progress: Progress, tensors: LazyTensors) -> None:
        """Every rank must call this, to help gather the tensors."""

        def write(folder: Path | None) -> None:
            write_files(folder, *tensors)
            if folder:
                write_state(folder, progress)

        write_together(self.ranks, self.path(progress.step), write)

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
        slots = self.ranks.from_main(slots)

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
        or_best = f" Its best evaluation's is {files.best}." if best.all() else ""
        logger.warning(f"{run} has not finished. Using its checkpoint after step {progress.step:,}.{or_best}")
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
    path = next(iter(best.all()), files.best)
    evaluation = read_json(files.summary).get("best") if files.summary.exists() else None
    if evaluation:  # the run has finished, and any other step that is kept is a worse one
        step = evaluation["step"]
        path = checkpoints.path(step) if step in set(checkpoints.steps()) - set(best.steps()) else best.path(step)
        if not path.exists():
            raise UserError(f"{files.best}: the best weights, after step {step:,}, are not kept. Name the run itself.")
    if path.exists():
        logger.info(f"Using {path}.")
    return path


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
