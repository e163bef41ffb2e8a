"""PyTorch's fake tensors, with a short cut for the ordinary ops that are nearly all of a trace.

`FakeTensorMode` is made for compilers, and spends most of an op on symbolic sizes, constants and devices. A trace has
none of those. So a view is taken directly, and an op that has been seen with the same shapes gives the same again.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

from minitune.hardware import CPU

PLAIN = (int, float, bool, str, torch.dtype, torch.device, torch.layout, torch.memory_format, type(None))


class _Unusual(Exception):
    """An argument that is left to `FakeTensorMode`."""


class _NewTensor(NamedTuple):
    """What an op returned, if that was one tensor with a storage of its own."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


FIRST_ARGUMENT = "the op returned its first argument"


class QuickFakeMode(FakeTensorMode):
    """It gives the tensors that `FakeTensorMode` would."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.seen: dict[Hashable, _NewTensor | str | None] = {}

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_simple(op):
            return super().dispatch(op, types, args, kwargs)
        try:
            key = (op, self._form(args), tuple(kwargs), self._form(tuple(kwargs.values())))
        except _Unusual:
            return super().dispatch(op, types, args, kwargs)

        if op.is_view:
            with in_kernel_invocation_manager(self):
                views = op(*args, **kwargs)
            return self._fake(views) if isinstance(views, Tensor) else [self._fake(view) for view in views]

        known = self.seen.get(key)
        if known is FIRST_ARGUMENT:
            return args[0]
        if isinstance(known, _NewTensor):
            with in_kernel_invocation_manager(self):
                empty = torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device="meta")
            return self._fake(empty)
        result = super().dispatch(op, types, args, kwargs)
        self.seen[key] = _to_remember(op, args, result)
        return result

    def _fake(self, meta: Tensor) -> FakeTensor:
        return FakeTensor(self, meta, CPU)

    def _form(self, value: Any) -> tuple[object, ...]:
        """All that an op can tell of an argument."""
        if type(value) is FakeTensor and self._is_ordinary(value):
            return value.shape, value.stride(), value.dtype
        if isinstance(value, list | tuple):
            return tuple([self._form(item) for item in value])
        if isinstance(value, PLAIN):
            return type(value), value  # or 1 and 1.0 would be one key
        raise _Unusual

    def _is_ordinary(self, x: FakeTensor) -> bool:
        return x.fake_mode is self and x.constant is None and x.fake_device == CPU


@cache
def _is_simple(op: Any) -> bool:
    """It makes no constant, and is not made of other ops, as `to` is: a view at one time, and a copy at another."""
    if op.namespace != "aten" or op is torch.ops.aten.lift_fresh.default:
        return False
    return not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _to_remember(op: Any, args: Any, result: Any) -> _NewTensor | str | None:
    if type(result) is not FakeTensor or result.constant is not None or result.fake_device != CPU:
        return None
    if op._schema.is_mutable:
        changes_only_values = torch.Tag.inplace_view not in op.tags
        return FIRST_ARGUMENT if changes_only_values and result is args[0] else None
    storage = result.untyped_storage()
    is_shared = any(isinstance(x, Tensor) and x.untyped_storage()._cdata == storage._cdata for x in args)
    if is_shared or storage.nbytes() != result.nbytes:
        return None
    return _NewTensor(result.shape, result.stride(), result.dtype)
