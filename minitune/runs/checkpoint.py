"""Checkpoints: all that a run needs to carry on exactly where it was, and nothing of the frozen base.

    checkpoints/step-000000120/
        state.json           the format, and a `Progress`
        model.safetensors    each trained parameter in fp32, and its optimizer state as `<name>:exp_avg` and so on

No random state is needed, since a step's examples and dropout follow from the seed and its number. Tensors are
stored whole and by name, so nothing in a checkpoint depends on how the run was laid out.
"""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.io.atomic import atomic_folder, discard, write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.weights.shards import Shards
from minitune.weights.trained import TrainedTensors
from minitune.weights.write import write_tensors

FORMAT = 2
READABLE_FORMATS = (1, 2)  # format 1 lacks `optimizer`
KEPT = 2
STATE = "state.json"


@dataclass(frozen=True)
class Progress:
    """All of a checkpoint that is not a tensor."""

    step: int
    loss_scale: float | None  # only fp16 has one
    calm_steps: int
    metrics_bytes: int  # what came after is dropped on resuming, so that each step is logged once
    data: dict[str, str]  # a hash of the train and of the eval examples
    token_ids: dict[str, list[int]]  # whose rows `embedding_rows` and `head_rows` hold
    optimizer: dict[str, Any] = field(default_factory=dict)  # see optimizer_state.py


class Checkpoints:
    """The folder of a run's checkpoints. Only rank 0 touches the disk, so machines need not share one."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder = folder
        self.ranks = ranks

    def all(self) -> list[Path]:
        """The newest first."""
        whole = [path for path in self.folder.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
        return sorted(whole, key=_step_of, reverse=True)

    def latest(self) -> Progress | None:
        """That of the newest checkpoint that is whole."""
        for partial in self.folder.glob("*.partial"):
            notice(f"{partial} is incomplete, and is not used.")
        for path in self.all():
            try:
                state = read_json(path / STATE)
                shards = _shards(path)
                for name in shards.shard_of:
                    shards.shape(name)
            except UserError as error:
                notice(f"{path} is damaged, and is not used ({error})")
                continue
            if state.pop("format", None) not in READABLE_FORMATS:
                raise UserError(f"{path}: this checkpoint is in a later format. Upgrade minitune, or change output.")
            return Progress(**state)
        if self.all():
            raise UserError(f"{self.folder}: no checkpoint can be read. Restore one, or pass --restart to start over.")
        return None

    def save(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        with atomic_folder(self._path(progress.step), self.ranks.is_main) as folder:
            write_tensors(folder, tensors, torch.float32)
            if folder:
                write_json(folder / STATE, {"format": FORMAT} | asdict(progress))
        if self.ranks.is_main:  # the new one is whole. Any with a later step was found damaged, and is being redone.
            kept = [path for path in self.all() if _step_of(path) <= progress.step][:KEPT]
            for path in set(self.folder.glob("step-*")) - set(kept):
                discard(path)
        self.ranks.barrier()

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

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _shards(folder: Path) -> Shards:
    return Shards(ModelFiles(str(folder), key="output", config=STATE))
