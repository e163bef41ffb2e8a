"""One matrix from each expert -> one tensor, [experts, outputs, inputs], which is what a grouped matmul takes.

Frozen weights are laid side by side as they are loaded, so their stack is a view. Otherwise it is a copy.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear
from minitune.ops.grouped_matmul import Stack

TABLES = ("_parameters", "_modules", "_buffers")
Matrices = Sequence[Tensor] | Sequence[FlatNF4]  # each expert's, or one that has them all, one below the other


def stack_of(matrices: Matrices, n_experts: int) -> Stack:
    first = matrices[0]
    if isinstance(first, FlatNF4):
        return first.parts_in(_stack(each(matrices, "words")))
    return _stack(cast(Sequence[Tensor], matrices)).view(n_experts, -1, first.shape[1])


def lay_side_by_side(linears: Sequence[Linear]) -> None:
    """Each layer's frozen weight becomes a view of one new tensor."""
    owners: list[nn.Module] = [linear.weight if isinstance(linear.weight, FlatNF4) else linear for linear in linears]
    name = "words" if isinstance(owners[0], FlatNF4) else "weight"
    tensors = [getattr(owner, name) for owner in owners]
    if tensors[0].requires_grad or tensors[0].is_meta:  # FSDP has taken its rows, and left only the shape
        return
    for owner, view in zip(owners, torch.stack(tensors), strict=True):
        setattr(owner, name, view if name == "words" else nn.Parameter(view, requires_grad=False))


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, with no copy if none is needed."""
    first = tensors[0]
    if _lie_side_by_side(tensors):
        return first.as_strided((len(tensors), *first.shape), (first.numel(), *first.stride()))
    return torch.stack(list(tensors))


def _lie_side_by_side(tensors: Sequence[Tensor]) -> bool:
    """This is looked at anew each time, so a weight that has been replaced or moved is never missed."""
    start = tensors[0].storage_offset()
    size = tensors[0].numel()
    in_one_storage = len(set(map(Tensor.untyped_storage, tensors))) == 1
    in_order = list(map(Tensor.storage_offset, tensors)) == list(range(start, start + len(tensors) * size, size))
    return in_one_storage and in_order and all(map(Tensor.is_contiguous, tensors))


def each(modules: Sequence[Any], name: str) -> list[Any]:
    """`[getattr(module, name) for module in modules]`, with no Python call for each of hundreds of modules."""
    for table in TABLES:
        if name in getattr(modules[0], table):
            try:
                return list(map(itemgetter(name), map(attrgetter(table), modules)))
            except KeyError:  # another has it elsewhere, such as an adapter that is None
                break
    return list(map(attrgetter(name), modules))


def are_alike(objects: Sequence[Any], *names: str) -> bool:
    """Whether they have one class, and agree in these attributes."""
    return len(set(map(type, objects))) == 1 and len(set(map(attrgetter(*names), objects))) == 1
