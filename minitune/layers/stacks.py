"""One matrix from each expert -> one tensor, [experts, outputs, inputs], which is what a grouped matmul takes.

    frozen and dense          a view, since they were laid side by side as they were loaded
    frozen in NF4             dequantised by one launch
    trained, or under FSDP    a copy

A *window* is the same few rows, or columns, of every matrix. It is how a large stack is made a piece at a time.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from minitune.layers.linear import Linear
from minitune.layers.nf4 import FlatNF4
from minitune.ops import nf4
from minitune.ops.backend import Backend

Matrices = Sequence[Tensor] | Sequence[FlatNF4]
Window = tuple[slice, slice]  # rows and columns


def stack_window(matrices: Matrices, window: Window, dtype: torch.dtype, backend: Backend) -> Tensor:
    """[experts, the window's rows, its columns], dense and in `dtype`."""
    first = matrices[0]
    rows, columns = window
    shape = (rows.stop - rows.start, columns.stop - columns.start)
    if isinstance(first, FlatNF4):
        words = _stack([matrix.words for matrix in cast(Sequence[FlatNF4], matrices)])
        out = words.new_empty(len(words), *shape, dtype=dtype)
        kernel = backend.pick("nf4", dequantize_stack)
        kernel(first.parts_in(words), first.shape, rows.start, columns.start, out)
        return out
    dense = cast(Sequence[Tensor], matrices)
    return _stack(dense if shape == first.shape else [matrix[window] for matrix in dense]).to(dtype)


def dequantize_stack(parts: nf4.NF4Parts, shape: torch.Size, top: int, left: int, out: Tensor) -> None:
    """The kernel's twin. Each part has a row for each matrix, and `out` gets the window that starts at [top, left]."""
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
    storage = tensors[0].untyped_storage()
    offset = tensors[0].storage_offset()
    for tensor in tensors:
        if tensor.untyped_storage() is not storage or tensor.storage_offset() != offset or not tensor.is_contiguous():
            return False
        offset += tensor.numel()
    return True
