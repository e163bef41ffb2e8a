"""One matrix from each expert -> one tensor, [experts, outputs, inputs], which is what a grouped matmul takes.

    frozen and dense          a view, since they were laid side by side as they were loaded
    frozen in NF4             dequantised by one launch
    trained, or under FSDP    a copy

A *window* is the same few rows, or columns, of every matrix. It is how a large stack is made a piece at a time.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear
from minitune.ops import nf4
from minitune.ops.backend import Backend

TABLES = ("_parameters", "_modules", "_buffers")
Matrices = Sequence[Tensor] | Sequence[FlatNF4]
Window = tuple[slice, slice]  # rows and columns


def stack_windows(matrices: Matrices, windows: list[Window], dtype: torch.dtype, backend: Backend) -> Iterator[Tensor]:
    """For each window in turn: [experts, its rows, its columns], dense and in `dtype`."""
    first = matrices[0]
    if isinstance(first, FlatNF4):
        parts = first.parts_in(_stack(each(matrices, "words")))
        return (_dequantized_window(parts, first.shape, window, dtype, backend) for window in windows)
    return (_dense_window(cast(Sequence[Tensor], matrices), window).to(dtype) for window in windows)


def _dense_window(matrices: Sequence[Tensor], window: Window) -> Tensor:
    is_whole = matrices[0][window].shape == matrices[0].shape
    return _stack(matrices if is_whole else [matrix[window] for matrix in matrices])


def _dequantized_window(
    parts: nf4.NF4Parts, shape: torch.Size, window: Window, dtype: torch.dtype, backend: Backend
) -> Tensor:
    rows, columns = window
    out = parts.packed.new_empty(len(parts.packed), rows.stop - rows.start, columns.stop - columns.start, dtype=dtype)
    backend.pick("nf4", dequantize_stack)(parts, shape, rows.start, columns.start, out)
    return out


def dequantize_stack(parts: nf4.NF4Parts, shape: torch.Size, top: int, left: int, out: Tensor) -> None:
    """The PyTorch fallback. Each part has a row for each matrix, and `out` gets the window from [top, left] on."""
    _, height, width = out.shape
    for i, window in enumerate(out):
        weights = nf4.dequantize(nf4.NF4Parts(*(part[i] for part in parts)), shape.numel())
        window.copy_(weights.view(shape)[top : top + height, left : left + width])


def is_stacked(matrices: Matrices, dtype: torch.dtype) -> bool:
    """Whether their stack is there already, and costs no memory."""
    first = matrices[0]
    return isinstance(first, Tensor) and first.dtype == dtype and _lie_side_by_side(cast(Sequence[Tensor], matrices))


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
