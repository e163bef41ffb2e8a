"""Tracing code that was not written to be traced. A fork's objective may read values, and may keep state."""

import inspect
import io
import pickle
import sys
from contextlib import ExitStack
from typing import Any

import cloudpickle
import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from minitune.distributed.ranks import is_sharded
from minitune.training.objective import Objective


class InventedValues(TorchDispatchMode):
    """An op that needs values, such as `.item()` or `x[mask]`, runs for real, with ones for what has none."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_sharded, types)):
            return NotImplemented
        try:
            return op(*args, **(kwargs or {}))
        except (DataDependentOutputException, DynamicOutputShapeException):
            with unset_fake_temporarily():
                args, kwargs = tree_map_only(FakeTensor, _ones_like, (args, kwargs or {}))
                return op(*args, **kwargs)


def _ones_like(fake: FakeTensor) -> torch.Tensor:
    return torch.ones((), dtype=fake.dtype).expand(fake.shape)


def isolated_copy(objective: Objective) -> Objective:
    """With its own copy of the counters, lists and averages that it keeps, so that a trace leaves the real ones alone.

    Tensors are shared, since a trace cannot write to them and they may be a whole teacher model. Classes are too.
    """
    shared: list[object] = []

    class Pickler(cloudpickle.Pickler):
        """Sets tensors and classes aside."""

        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, torch.Tensor | type):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        """Puts them back."""

        def persistent_load(self, index: int) -> object:
            return shared[index]

    file = io.BytesIO()
    with ExitStack() as stack:
        module = sys.modules.get(objective.loss.__module__) if inspect.isfunction(objective.loss) else None
        if module and not module.__name__.startswith("minitune."):  # or its globals would not be copied
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file).dump(objective)
    file.seek(0)
    copy: Objective = Unpickler(file).load()
    return copy
