"""Any optimizer's state, as tensors and JSON, so that a checkpoint needs no pickle.

A tensor that is directly in a parameter's state is stored as `<parameter>:<key>`. That is all that AdamW has.
The rest goes into state.json, where a container says what it is:

    3   0.5   "text"   null   {"list": [...]}   {"tuple": [...]}   {"dict": [[key, value], ...]}   {"tensor": name}
    {"deque": list, "maxlen": n}   {"parameter": name}

An optimizer that wraps others, as Lookahead does, is stored with all of them. Its own `state_dict()` would not do: that
leaves out its attributes and the optimizers inside it, so such a run would resume wrongly with no error.
"""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from minitune.distributed.ranks import is_sharded, shard_like
from minitune.errors import UserError
from minitune.training.optimizer import Optimizer
from minitune.weights.write import TYPES

NOT_SETTINGS = {"params", "param_names", "lr", "state", "param_groups", "defaults"}
MUTABLE = (Tensor, list, dict, deque)
OUTER = "optimizer"


class OptimizerState:
    """Saves and restores an optimizer: its `state`, and any setting that it may have changed since it was made."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizers = _with_wrapped(optimizer.inner, OUTER)
        self.parameters = optimizer.parameters.named
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in self.parameters.items()}
        self.world_size = optimizer.ranks.world_size
        self.first_settings = {place: dict(settings) for place, settings in self._settings().items()}
        self.tensors: dict[str, Tensor] = {}

    def save(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors by name, and the JSON. What is neither raises a `UserError`."""
        self.tensors = {}
        values: dict[str, Any] = {"state": {}, "settings": {}}
        for label, optimizer in self.optimizers.items():
            if label == OUTER or optimizer.state is not self.optimizers[OUTER].state:
                values["state"][label] = self._save_state(optimizer, label)
        for place, settings in self._settings().items():
            values["settings"][place] = self._save_settings(settings, place)
        tensors = self.tensors
        self.tensors = {}
        return tensors, values

    def restore_tensor(self, key: str, value: Tensor) -> None:
        """Takes the stored tensors one at a time, so that a rank never holds more than its shards of them."""
        owner, _, part = key.partition(":")
        parameter = self.parameters.get(owner)
        if value.ndim and parameter is not None:
            value = shard_like(parameter, value)
        else:
            device = next(iter(self.parameters.values())).device
            value = value.to("cpu" if not value.ndim and self._keeps_on_host(part) else device, copy=True)

        if parameter is not None and ":" not in part:
            self.optimizers[OUTER].state[parameter][part] = value
        else:
            self.tensors[key] = value

    def restore_values(self, values: dict[str, Any]) -> None:
        """After the tensors."""
        for label, entries in values.get("state", {}).items():
            state: Any = self.optimizers[label].state
            for name, encoded in entries.items():
                if name in self.parameters:
                    state[self.parameters[name]].update(self._decode(encoded))
                else:
                    state[name] = self._decode(encoded)
        for place, settings in self._settings().items():
            for key, encoded in values.get("settings", {}).get(place, {}).items():
                value = self._decode(encoded)
                if isinstance(settings.get(key), dict) and isinstance(value, dict):  # it may be a defaultdict
                    settings[key].clear()
                    settings[key].update(value)
                else:
                    settings[key] = value
        self.tensors = {}

    def _settings(self) -> dict[str, dict[str, Any]]:
        """Adaptive optimizers keep running numbers in their groups, or as attributes."""
        places = {}
        for label, optimizer in self.optimizers.items():
            places[label] = vars(optimizer)
            for index, group in enumerate(optimizer.param_groups):
                places[f"{label} group {index}"] = group
        return places

    def _keeps_on_host(self, path: str) -> bool:
        """PyTorch's optimizers want these scalars on the host, unless their whole step runs on the device."""
        defaults = [getattr(optimizer, "defaults", {}) for optimizer in self.optimizers.values()]
        on_device = any(one.get("fused") or one.get("capturable") for one in defaults)
        return path.rpartition(":")[2] in ("step", "mu_product") and not on_device

    def _save_state(self, optimizer: torch.optim.Optimizer, label: str) -> dict[str, Any]:
        entries = {}
        for owner, state in optimizer.state.items():
            if isinstance(owner, str):  # some keep a count for all parameters, under a name
                entries[owner] = self._encode(state, f"{label}:state:{owner}")
                continue
            if owner not in self.names:
                raise UserError(
                    "the optimizer trains a parameter that is not the model's, which a checkpoint cannot hold. "
                    "Make it a part of the model, as an edited layer can."
                )
            name = self.names[owner]
            rest = {}
            for key, value in state.items():
                if label == OUTER and isinstance(value, Tensor) and isinstance(key, str) and ":" not in key:
                    self._add_tensor(value, f"{name}:{key}")
                else:
                    rest[key] = value
            if rest:
                entries[name] = self._encode(rest, f"{name}:{label}")
        return entries

    def _save_settings(self, settings: dict[str, Any], place: str) -> dict[str, Any]:
        first = self.first_settings[place]
        saved = {}
        for key, value in settings.items():
            if key in NOT_SETTINGS or key.startswith("_optimizer_"):  # the latter are torch's hooks
                continue
            was_assigned = key not in first or value is not first[key]
            # What it was made with, such as a function, will be there again.
            may_have_changed = isinstance(value, MUTABLE) and _is_data(value)
            if was_assigned or may_have_changed:
                saved[key] = self._encode(dict(value) if isinstance(value, dict) else value, f"{place}:{key}")
        return saved

    def _encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor) and value in self.names:
            return {"parameter": self.names[value]}
        if isinstance(value, Tensor):
            self._add_tensor(value, path)
            return {"tensor": path}
        if type(value) in (list, tuple, torch.Size):
            items = [self._encode(item, f"{path}:{i}") for i, item in enumerate(value)]
            return {"list" if type(value) is list else "tuple": items}
        if type(value) is deque:
            return {"deque": self._encode(list(value), path), "maxlen": value.maxlen}
        if type(value) is dict:
            pairs = []
            for index, (key, item) in enumerate(value.items()):
                item_path = f"{path}:{key if isinstance(key, str) else f'#{index}'}"
                pairs.append([self._encode(key, f"{item_path}:key"), self._encode(item, item_path)])
            return {"dict": pairs}
        raise self._cannot_save(path, f"a value of type {type(value).__name__}")

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        if "tensor" in encoded:
            return self.tensors[encoded["tensor"]]
        if "parameter" in encoded:
            return self.parameters[encoded["parameter"]]
        if "dict" in encoded:
            return {self._decode(key): self._decode(value) for key, value in encoded["dict"]}
        if "deque" in encoded:
            return deque(self._decode(encoded["deque"]), encoded["maxlen"])
        if "tuple" in encoded:
            return tuple(self._decode(item) for item in encoded["tuple"])
        return [self._decode(item) for item in encoded["list"]]

    def _add_tensor(self, tensor: Tensor, path: str) -> None:
        if tensor.dtype not in TYPES or tensor.layout != torch.strided:
            raise self._cannot_save(path, f"a tensor of type {tensor.dtype} and layout {tensor.layout}")
        parameter = self.parameters.get(path.partition(":")[0])
        is_one_ranks_own = parameter is not None and is_sharded(parameter) and not is_sharded(tensor)
        if is_one_ranks_own and tensor.ndim and self.world_size > 1:
            raise UserError(
                f"the optimizer's {path} is not sharded as its parameter is, so each rank may have another, and no "
                "checkpoint can hold it. Make it with torch.zeros_like(parameter), or set train.shard=none."
            )
        self.tensors[path] = tensor.detach()

    def _cannot_save(self, path: str, what: str) -> UserError:
        return UserError(
            f"the optimizer's {path} is {what}, which a checkpoint cannot hold. Keep its state in dense tensors, "
            "numbers and text, or in lists, tuples and dicts of those."
        )


def _with_wrapped(optimizer: torch.optim.Optimizer, label: str) -> dict[str, torch.optim.Optimizer]:
    found = {label: optimizer}
    for attribute, value in vars(optimizer).items():
        leaves = [] if attribute in NOT_SETTINGS else tree_leaves(value)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.optim.Optimizer) and leaf is not optimizer:
                found |= _with_wrapped(leaf, f"{label}.{attribute}.{index}")
    return found


def _is_data(value: Any) -> bool:
    """It holds only numbers, text and tensors."""
    leaves = tree_leaves(value) + (list(value) if isinstance(value, dict) else [])
    return all(leaf is None or isinstance(leaf, int | float | str | Tensor) for leaf in leaves)
