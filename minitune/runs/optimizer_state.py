"""Any optimizer's state, as tensors and JSON, so that a checkpoint needs no pickle.

A tensor that is directly in a parameter's state is stored as `<parameter>:<key>`. That is all that AdamW has, and
all that format 1 could hold. The rest goes into state.json, where a container says what it is:

    3   0.5   "text"   null   {"list": [...]}   {"tuple": [...]}   {"dict": [[key, value], ...]}   {"tensor": name}
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from minitune.distributed.ranks import is_sharded, shard_like
from minitune.errors import UserError
from minitune.training.optimizer import Optimizer
from minitune.weights.write import TYPES

NOT_SETTINGS = {"params", "param_names", "lr", "state", "param_groups", "defaults"}


class OptimizerState:
    """Saves and restores an optimizer: its `state`, and any setting that it has changed since it was made."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer.inner
        self.parameters = optimizer.parameters.named
        self.world_size = optimizer.ranks.world_size
        self.first_settings = {place: dict(settings) for place, settings in self._settings().items()}
        self.tensors: dict[str, Tensor] = {}

    def save(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors by name, and the JSON. What is neither raises a `UserError`."""
        self.tensors = {}
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.parameters.items()}
        values: dict[str, Any] = {"state": {}, "shared": {}, "settings": {}}
        for owner, state in self.optimizer.state.items():
            if isinstance(owner, str):  # some keep a count for all parameters, under a name
                values["shared"][owner] = self._encode(state, f"optimizer:{owner}")
            elif isinstance(owner, Tensor) and owner in names and isinstance(state, dict):
                self._save_parameter(names[owner], state, values["state"])
            else:
                raise self._cannot_save("state", "an entry that is not a dict for one of the trained parameters")

        for place, settings in self._settings().items():
            changed = {}
            for key, value in settings.items():
                is_new = key not in self.first_settings[place] or value is not self.first_settings[place][key]
                if key not in NOT_SETTINGS and not key.startswith("_") and (is_new or isinstance(value, Tensor)):
                    changed[key] = self._encode(value, f"optimizer:{place}:{key}")
            if changed:
                values["settings"][place] = changed
        tensors, self.tensors = self.tensors, {}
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
            self.optimizer.state[parameter][part] = value
        else:
            self.tensors[key] = value

    def restore_values(self, values: dict[str, Any]) -> None:
        """After the tensors."""
        state: Any = self.optimizer.state
        for name, encoded in values.get("state", {}).items():
            state[self.parameters[name]].update(self._decode(encoded))
        for name, encoded in values.get("shared", {}).items():
            state[name] = self._decode(encoded)
        for place, settings in self._settings().items():
            for key, encoded in values.get("settings", {}).get(place, {}).items():
                settings[key] = self._decode(encoded)
        self.tensors = {}

    def _settings(self) -> dict[str, dict[str, Any]]:
        """Adaptive optimizers keep running numbers in their groups, or as attributes."""
        groups = {f"group {index}": group for index, group in enumerate(self.optimizer.param_groups)}
        return groups | {"attributes": vars(self.optimizer)}

    def _keeps_on_host(self, key: str) -> bool:
        """PyTorch's optimizers want these scalars on the host, unless their whole step runs on the device."""
        defaults = getattr(self.optimizer, "defaults", {})
        return key in ("step", "mu_product") and not (defaults.get("fused") or defaults.get("capturable"))

    def _save_parameter(self, name: str, state: dict[Any, Any], values: dict[str, Any]) -> None:
        rest = {}
        for key, value in state.items():
            if isinstance(value, Tensor) and isinstance(key, str) and ":" not in key:
                self._add_tensor(value, f"{name}:{key}")
            else:
                rest[key] = value
        if rest:
            values[name] = self._encode(rest, f"{name}:state")

    def _encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            self._add_tensor(value, path)
            return {"tensor": path}
        if type(value) in (list, tuple, torch.Size):
            items = [self._encode(item, f"{path}:{i}") for i, item in enumerate(value)]
            return {"list" if type(value) is list else "tuple": items}
        if type(value) is dict:
            return {"dict": [[self._encode(k, path), self._encode(v, f"{path}:{k!r}")] for k, v in value.items()]}
        raise self._cannot_save(path, f"a value of type {type(value).__name__}")

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        if "tensor" in encoded:
            return self.tensors[encoded["tensor"]]
        if "dict" in encoded:
            return {self._decode(key): self._decode(value) for key, value in encoded["dict"]}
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
