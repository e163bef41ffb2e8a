"""Checkpoints: all that a run needs to carry on exactly where it was, and nothing of the frozen base.

    checkpoints/step-000000120/
        state.json           the format, a `Progress`, and a checksum of each file
        model.safetensors    each trained parameter in fp32, and its optimizer state as `<name>:exp_avg` and so on

No random state is needed, since a step's examples and dropout follow from the seed and its number. Tensors are
stored whole and by name, so nothing in a checkpoint depends on how the run was laid out.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.io.atomic import atomic_folder, discard
from minitune.io.hub import ModelFiles
from minitune.runs.state_file import STATE, Damaged, Progress, read_state, write_state
from minitune.weights.shards import Shards
from minitune.weights.trained import TrainedTensors
from minitune.weights.write import write_tensors

KEPT = 2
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

    def latest(self) -> Progress | None:
        """That of the newest checkpoint that is whole. To know that, it reads all of it."""
        for partial in self._unfinished():
            notice(f"{partial} is incomplete, and is not used.")
        for path in self.all():
            try:
                return self._checked(path)
            except Damaged as damage:
                notice(f"{path} is damaged, and is not used ({damage}).")
                self.damaged.add(path)
        if self.all():
            raise UserError(
                f"{self.folder}: no checkpoint can be read. Restore one from a copy, or start over with "
                "`minitune train --restart`. Nothing has been deleted."
            )
        return None

    def _checked(self, path: Path) -> Progress:
        progress = read_state(path)
        if path != self._path(progress.step):
            raise Damaged(f"{STATE} is that of step {progress.step:,}")
        try:  # with no checksums, only the headers can tell
            shards = _shards(path)
            for name in shards.shard_of:
                shards.shape(name)
        except UserError:
            raise Damaged("a file of its tensors is missing, cut off or malformed") from None
        return progress

    def save(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        """Every rank must call this, to help gather the tensors."""
        path = self._path(progress.step)
        with atomic_folder(path, self.ranks.is_main) as folder:
            write_tensors(folder, tensors, torch.float32)
            if folder:
                write_state(folder, progress)
        if not self.ranks.is_main:
            return

        # The new one is whole. A damaged one must not take the place of the one to fall back on.
        earlier = [other for other in self.all() if other < path and other not in self.damaged]
        kept = [path, *earlier][:KEPT]
        for other in (*self._unfinished(), *self.all()):
            if other not in kept:
                discard(other)
        self.damaged.clear()

    def read(self, step: int, shapes: dict[str, torch.Size], required: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Every tensor, whole, on every rank, one at a time. `shapes` are those of the model's tensors."""
        shards = _shards(self._path(step)) if self.ranks.is_main else None
        slots = {key: shards.read(key).to("meta") for key in shards.shard_of} if shards else {}
        slots = self.ranks.all_gather(slots)[0]

        stored_shapes = {name: slot.shape for name, slot in slots.items() if ":" not in name}
        differing = [name for name, shape in stored_shapes.items() if shapes.get(name) != shape]
        differing += [name for name in required if name not in stored_shapes]
        if differing:
            raise UserError(
                f"{self._path(step)}: {differing[0]} does not fit the model, whose files must have changed. "
                "Put them back, or pass --restart."
            )
        for key, slot in slots.items():
            yield key, self.ranks.broadcast(shards.read(key) if shards else torch.empty_like(slot, device="cpu"))

    def trained_tensors(self, progress: Progress) -> TrainedTensors:
        """For using a run that has not finished."""
        shards = _shards(self._path(progress.step))
        return TrainedTensors(shards, {key: key for key in shards.shard_of if ":" not in key}, progress.token_ids)

    def _unfinished(self) -> list[Path]:
        return [path for path in self.folder.glob("step-*.partial") if NAME.fullmatch(path.name.partition(".")[0])]

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"


def _shards(folder: Path) -> Shards:
    return Shards(ModelFiles(str(folder), key="output", config=STATE))
