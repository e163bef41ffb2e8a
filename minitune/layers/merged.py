"""Dense copies of the linear layers for generating, each with its adapter merged in: W + scale B A.

Writing one token reads every weight. Dequantising them all for it would take most of its time, and the adapters most of
its launches. While memory lasts, layers that read one input get one such matrix instead, when first called.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from minitune.layers.dora import DoRA, gains
from minitune.layers.linear import Linear, can_fuse_adapters
from minitune.layers.lora import LoRA
from minitune.ops import onednn
from minitune.ops.backend import ONEDNN, Backend
from minitune.ops.edits import is_stock
from minitune.ops.nf4 import NF4Weight


class Merged(NamedTuple):
    """Some layers as one."""

    weight: Tensor  # their matrices, one below the other
    bias: Tensor | None
    widths: list[int]
    unmerged: list[LoRA | None]  # the adapters that must still be called


class MergedWeights:
    """The copies of one model. They go stale if its weights change, so training makes new ones each time."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self.users = [model, *(module for module in model.modules() if isinstance(module, Linear))]
        self.backend = backend
        self.n_bytes = 0
        self.most_bytes = 0
        self.layers: dict[tuple[object, ...], Merged | None] = {}  # None: they get no copy
        self.head: Tensor | None = None

    def allow(self, most_bytes: int) -> None:
        """Layers that found no room so far may try again."""
        self.most_bytes = most_bytes
        self.layers = {key: merged for key, merged in self.layers.items() if merged}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For a while, `project` and the head ask here first."""
        try:
            for module in self.users:
                vars(module)["merged"] = self  # `setattr` is slow on a module
            yield
        finally:
            for module in self.users:
                vars(module)["merged"] = None

    def project(self, x: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor] | None:
        """As `project`, or None where they must run as in training. With their adapters off, it is another copy."""
        if linears[0].fp8:
            return None
        adapters = [linear.adapter for linear in linears]
        key = (x.dtype, *linears, *adapters)
        if key not in self.layers:
            self.layers[key] = self._merge(linears, x.dtype)
        merged = self.layers[key]
        outputs: Sequence[Tensor]
        if merged:
            outputs = onednn.linear(x, merged.weight, merged.bias, self.backend).split_with_sizes(merged.widths, 1)
            adapters = merged.unmerged
        elif ONEDNN in self.backend.fast:
            outputs = [onednn.linear(x, one.matrix(x.dtype), _bias([one], x.dtype), self.backend) for one in linears]
        else:
            return None
        return [y if lora is None else y + lora(x) for y, lora in zip(outputs, adapters, strict=True)]

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        gains_by_a_copy = ONEDNN in self.backend.fast or head.dtype != hidden.dtype
        if self.head is None and gains_by_a_copy and self._take(head.shape, hidden.dtype):
            self.head = onednn.pack(head.to(hidden.dtype), self.backend)
        return onednn.linear(hidden, head.to(hidden.dtype) if self.head is None else self.head, None, self.backend)

    def _merge(self, linears: Sequence[Linear], dtype: torch.dtype) -> Merged | None:
        widths = [linear.outputs for linear in linears]
        merges = {linear: _can_merge(linear, dtype) for linear in linears}
        saves_work = any(merges[linear] or _needs_converting(linear, dtype) for linear in linears)
        if not (saves_work or ONEDNN in self.backend.fast) or not self._take((sum(widths), linears[0].inputs), dtype):
            return None
        weight = onednn.pack(torch.cat([_matrix(linear, dtype, merges[linear]) for linear in linears]), self.backend)
        unmerged = [None if merges[linear] else linear.adapter for linear in linears]
        return Merged(weight, _bias(linears, dtype), widths, unmerged)

    def _take(self, shape: Sequence[int], dtype: torch.dtype) -> bool:
        """The memory for a copy, if that much is left."""
        n_bytes = torch.Size(shape).numel() * dtype.itemsize
        if self.n_bytes + n_bytes > self.most_bytes:
            return False
        self.n_bytes += n_bytes
        return True


def _needs_converting(linear: Linear, dtype: torch.dtype) -> bool:
    return isinstance(linear.weight, NF4Weight) or linear.weight.dtype != dtype


def _can_merge(linear: Linear, dtype: torch.dtype) -> bool:
    lora = linear.adapter
    # Added to a weight that is 16 bits already, an update below half of its last bit would be lost altogether.
    is_exact_enough = dtype == torch.float32 or isinstance(linear.weight, NF4Weight)
    if type(lora) is DoRA:
        return is_stock([lora], DoRA, "dora") and is_exact_enough
    return lora is not None and can_fuse_adapters([lora], linear.backend) and is_exact_enough


def _matrix(linear: Linear, dtype: torch.dtype, merges: bool) -> Tensor:
    lora = linear.adapter
    if lora is None or not merges:
        return linear.matrix(dtype)
    adapted = torch.addmm(linear.matrix(torch.float32), lora.B.float(), lora.A.float(), alpha=lora.scale)
    if isinstance(lora, DoRA):
        adapted *= gains(lora, lora.magnitude_vector, linear.matrix(dtype))[:, None]
    return adapted.to(dtype)


def _bias(linears: Sequence[Linear], dtype: torch.dtype) -> Tensor | None:
    """Theirs, end to end, with zeros for a layer that has none."""
    some = next((linear.bias for linear in linears if linear.bias is not None), None)
    if some is None:
        return None
    return torch.cat([some.new_zeros(one.outputs) if one.bias is None else one.bias for one in linears]).to(dtype)
