"""Checkpoints: all that a run needs to carry on exactly where it was, and nothing of the frozen base.

    checkpoints/step-000000120/
        state.json           the format, the step, the loss scale, a hash of the data, the length of metrics.jsonl
        model.safetensors    each trained parameter in fp32, and its optimizer state as `<name>:exp_avg` and so on

No random state is needed, since a step's examples and dropout follow from the seed and its number. Tensors are
stored whole and by name, so nothing in a checkpoint depends on how the run was laid out.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from minitune.distributed.ranks import Ranks, shard_like
from minitune.errors import UserError, notice
from minitune.io.atomic import atomic_folder, discard, write_json
from minitune.io.files import read_json
from minitune.io.hub import ModelFiles
from minitune.weights.shards import Shards
from minitune.weights.write import write_tensors

FORMAT, KEPT, STATE = 1, 2, "state.json"


@dataclass(frozen=True)
class Progress:
    step: int
    loss_scale: float | None  # only fp16 has one
    calm_steps: int
    metrics_bytes: int  # what came after is dropped on resuming, so that each step is logged once
    data: dict[str, str]  # a hash of the train and of the eval examples
    token_ids: dict[str, list[int]]  # whose rows `embedding_rows` and `head_rows` hold


class Checkpoints:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        """Only the first rank touches the disk, so machines need not share one."""
        self.folder, self.ranks = folder, ranks

    def all(self) -> list[Path]:
        """The newest first."""
        whole = [path for path in self.folder.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
        return sorted(whole, key=lambda path: -int(path.name.removeprefix("step-")))

    def latest(self) -> Progress | None:
        """That of the newest checkpoint that is whole."""
        for partial in self.folder.glob("*.partial"):
            notice(f"{partial} is incomplete, and is not used.")
        for path in self.all():
            try:
                state, shards = read_json(path / STATE), _shards(path)
                for name in shards.shard_of:
                    shards.shape(name)
            except UserError as error:
                notice(f"{path} is damaged, and is not used ({error})")
                continue
            if state.pop("format", None) != FORMAT:
                raise UserError(f"{path}: this checkpoint is in a later format. Upgrade minitune, or change output.")
            return Progress(**state)
        if self.all():
            raise UserError(f"{self.folder}: no checkpoint can be read. Restore one, or pass --restart to start over.")
        return None

    def save(self, progress: Progress, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors: dict[str, Tensor] = {}
        for name, parameter in _trained(model).items():
            tensors[name] = parameter
            tensors |= {f"{name}:{key}": value for key, value in optimizer.state[parameter].items()}
        with atomic_folder(self._path(progress.step), self.ranks.is_main) as folder:
            write_tensors(folder, tensors, torch.float32)
            if folder:
                write_json(folder / STATE, {"format": FORMAT} | asdict(progress))
        if self.ranks.is_main:  # the new one is whole. Any with a later step was found damaged, and is being redone.
            kept = [path for path in self.all() if path.name <= self._path(progress.step).name][:KEPT]
            for path in {*self.folder.glob("step-*")} - {*kept}:
                discard(path)
        self.ranks.barrier()

    @torch.no_grad()
    def restore(self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        shards, trained = self.shards(step) if self.ranks.is_main else None, _trained(model)
        slots = self.ranks.all_gather({key: shards.read(key).to("meta") for key in shards.shard_of} if shards else {})[
            0
        ]
        stored = {name: slot.shape for name, slot in slots.items() if ":" not in name}
        if differing := sorted(stored.items() ^ {name: p.shape for name, p in trained.items()}.items()):
            raise UserError(
                f"{self._path(step)}: {differing[0][0]} does not fit the model, whose files must have changed. "
                "Put them back, or pass --restart."
            )
        for key, slot in slots.items():
            value = self.ranks.broadcast(shards.read(key) if shards else torch.empty_like(slot, device="cpu"))
            parameter, part = trained[key.partition(":")[0]], key.partition(":")[2]
            if not part:
                parameter.copy_(shard_like(parameter, value))
            elif value.ndim:
                optimizer.state[parameter][part] = shard_like(parameter, value)
            else:  # a count of steps, which fused optimizers keep on the device
                place = parameter.device if optimizer.defaults.get("fused") else "cpu"
                optimizer.state[parameter][part] = value.to(place, copy=True)

    def shards(self, step: int) -> Shards:
        return _shards(self._path(step))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _shards(folder: Path) -> Shards:
    return Shards(ModelFiles(str(folder), key="output", config=STATE))
