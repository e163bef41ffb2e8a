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

from minitune.errors import UserError, notice
from minitune.files import read_json, write_json
from minitune.hub import ModelFiles
from minitune.training.disk import discard, written_whole
from minitune.weights.save import write_shards
from minitune.weights.shards import Shards

FORMAT, KEPT, STATE = 1, 2, "state.json"


@dataclass(frozen=True)
class Progress:
    step: int
    loss_scale: float
    calm_steps: int
    metrics_bytes: int  # what came after is dropped on resuming, so that each step is logged once
    data: dict[str, str]  # a hash of the train and the eval examples


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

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
        with written_whole(self._path(progress.step)) as folder:
            write_shards(folder, tensors, torch.float32)
            write_json(folder / STATE, {"format": FORMAT} | asdict(progress))
        # Only now that the new one is whole. Any with a later step was found damaged, and is being redone.
        kept = [path for path in self.all() if path.name <= self._path(progress.step).name][:KEPT]
        for path in {*self.folder.glob("step-*")} - {*kept}:
            discard(path)

    @torch.no_grad()
    def restore(self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        shards, trained = _shards(self._path(step)), _trained(model)
        stored = {name: shards.shape(name) for name in shards.shard_of if ":" not in name}
        if differing := sorted(stored.items() ^ {name: tuple(p.shape) for name, p in trained.items()}.items()):
            raise UserError(
                f"{self._path(step)}: {differing[0][0]} does not fit the model, whose files must have changed. "
                "Put them back, or pass --restart."
            )
        order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        numbers, state = {parameter: i for i, parameter in enumerate(order)}, optimizer.state_dict()
        for key in shards.shard_of:
            name, _, part = key.partition(":")
            if part:
                place = torch.device("cpu") if part == "step" else trained[name].device
                state["state"].setdefault(numbers[trained[name]], {})[part] = shards.read(key).to(place, copy=True)
            else:
                trained[name].copy_(shards.read(key))
        optimizer.load_state_dict(state)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09}"


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _shards(folder: Path) -> Shards:
    return Shards(ModelFiles(str(folder), key="output", config=STATE))
