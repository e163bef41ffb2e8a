"""`Linear.forward` and `LoRA.forward` for one projection of all a layer's experts, with a backward written by hand.

The rows of x are sorted by expert. A grouped matmul multiplies each expert's rows by that expert's matrix. It reads
where the groups end from the device, so the host never waits. For each expert, over its own rows:

    forward     low = drop(x) A^T              y = x W^T + low (scale B)^T
    backward    d_low = dy (scale B)           dx = dy W + drop(d_low A)
                dA = d_low^T drop(x)           dB = scale dy^T low              dW = dy^T x, if W is trained

As in linear.py, backward makes W's stack anew, so that a 4-bit model stays 4-bit.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear, can_fuse_adapters, can_fuse_linears
from minitune.layers.lora import LoRA, gradients_so_far
from minitune.layers.stacks import Matrices, are_alike, each, is_stacked, stack_windows
from minitune.ops.backend import Backend
from minitune.ops.nf4 import BLOCK

ALIGN = 8  # a grouped matmul needs every row to start at a multiple of 16 bytes, which is 8 numbers in bf16
STACKED_WEIGHTS = 2**27  # about so many are made dense at once: 0.25 GiB, where a DeepSeek-V3 projection is 7 GiB
LEAST_COLUMNS = 128  # a narrower piece would leave part of a matmul's tile idle


class Groups(NamedTuple):
    """Which rows are whose. The tensors stay on the device."""

    ends: Tensor  # [experts] int32
    is_empty: Tensor  # [experts, 1, 1]
    owners: Tensor  # [rows] each row's expert

    @classmethod
    def of(cls, bounds: Tensor, owners: Tensor) -> Self:
        starts, ends = bounds[:-1], bounds[1:]
        return cls(ends, (starts == ends)[:, None, None], owners)


class Projection(NamedTuple):
    """One projection of all the experts. It is gathered anew for each pass, so it is never out of date."""

    linears: Sequence[Linear]
    weights: Matrices
    loras: Sequence[LoRA]  # none, if they have no adapters or those are switched off

    @classmethod
    def of(cls, linears: Sequence[Any]) -> Self | None:
        """None, unless they differ in nothing but their values, and are layers that `grouped_linear` computes."""
        first = linears[0]
        if type(first) is not Linear or not are_alike(linears, "inputs", "outputs", "fp8"):
            return None
        biases_agree = len(set(map(type, each(linears, "bias")))) == 1  # all have one, or none has
        is_usual = not first.fp8 and can_fuse_linears(linears) and biases_agree
        is_aligned = first.inputs % ALIGN == 0 and first.outputs % ALIGN == 0
        weights = each(linears, "weight")
        loras = each(linears, "lora")
        if is_usual and is_aligned and _can_stack(weights, first.backend) and _can_join(loras, first.backend):
            return cls(linears, weights, loras if first.adapter else [])
        return None

    @property
    def backend(self) -> Backend:
        return self.linears[0].backend


def _can_stack(weights: Sequence[Any], backend: Backend) -> bool:
    if isinstance(weights[0], FlatNF4):
        return backend.fuses("nf4") and are_alike(weights, "places")
    return isinstance(weights[0], Tensor) and are_alike(weights, "dtype", "requires_grad")


def _can_join(loras: Sequence[Any], backend: Backend) -> bool:
    if set(loras) == {None}:
        return True
    is_alike = (
        None not in loras
        and can_fuse_adapters(loras, backend)
        and are_alike(loras, "enabled", "scale", "dropout", "training")
    )
    return is_alike and are_alike(each(loras, "A"), "shape")


def grouped_linear(x: Tensor, projection: Projection, groups: Groups) -> Tensor:
    """x: [rows, inputs] -> [rows, outputs], each group of rows through its own layer."""
    linears, weights, loras = projection
    trained = weights if isinstance(weights[0], Tensor) and weights[0].requires_grad else []
    merged = linears[0].merged and linears[0].merged.stack(linears, x.dtype)  # only while generating
    if merged is None:
        y = GroupedWeights.apply(x, groups, projection, *trained)
    else:
        y = F.grouped_mm(x, merged.mT, offs=groups.ends)
    if linears[0].bias is not None:
        y.add_(F.embedding(groups.owners, torch.stack(each(linears, "bias")).to(y.dtype)))
    if not loras or merged is not None:
        return y
    return y.add_(GroupedLoRA.apply(x, groups, loras[0], *each(loras, "A"), *each(loras, "B")))


class GroupedWeights(torch.autograd.Function):
    """x W^T for all the experts, as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, projection: Projection, *trained: Tensor) -> Tensor:
        """`trained` are the weights again, if they need gradients."""
        ctx.groups = groups
        ctx.backend = projection.backend
        ctx.weights = projection.weights
        ctx.save_for_backward(x if trained else None)
        return _matmul(x, ctx.weights, groups, ctx.backend, transposed=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dy = _aligned(dy)
        d_weights = [] if x is None else _gradients(ctx.weights, dy, x, ctx.groups)
        dx = _matmul(dy, ctx.weights, ctx.groups, ctx.backend, transposed=False) if ctx.needs_input_grad[0] else None
        return dx, None, None, *d_weights


class GroupedLoRA(torch.autograd.Function):
    """All the experts' adapters, as one node. Backward stacks them anew, so no copy is kept meanwhile."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, lora: LoRA, *matrices: Tensor) -> Tensor:
        """`lora` is any one of them. `matrices` are every A, and then every B."""
        ctx.groups = groups
        ctx.lora = lora
        ctx.scale = lora.scale
        ctx.all_a = matrices[: len(groups.ends)]
        ctx.all_b = matrices[len(groups.ends) :]
        a, b = _stack_adapters(ctx.all_a, ctx.all_b, ctx.scale, x.dtype)
        keep = lora.keep_mask(x)
        low = F.grouped_mm(lora.drop(x, keep), a.mT, offs=groups.ends)
        ctx.save_for_backward(x, keep, low)
        return F.grouped_mm(low, b.mT, offs=groups.ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, keep, low = ctx.saved_tensors
        a, b = _stack_adapters(ctx.all_a, ctx.all_b, ctx.scale, x.dtype)
        groups, lora = ctx.groups, ctx.lora
        dy = _aligned(dy)
        d_low = F.grouped_mm(dy, b, offs=groups.ends)
        d_a = _gradients(ctx.all_a, d_low, lora.drop(x, keep), groups)
        d_b = _gradients(ctx.all_b, dy, low, groups, ctx.scale)
        dx = lora.drop(F.grouped_mm(d_low, a, offs=groups.ends), keep) if ctx.needs_input_grad[0] else None
        return dx, None, None, *d_a, *d_b


def _stack_adapters(
    all_a: Sequence[Tensor], all_b: Sequence[Tensor], scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    a = torch.stack(list(all_a)).to(dtype)  # [experts, rank, inputs]
    b = _scaled(torch.stack(list(all_b)), scale, dtype)  # [experts, outputs, rank]
    padding = -a.shape[1] % ALIGN
    if padding:  # with zeros, a rank of 4 runs as one of 8
        return F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    return a, b


def _matmul(x: Tensor, matrices: Matrices, groups: Groups, backend: Backend, transposed: bool) -> Tensor:
    """x W^T or x W. A large stack gives a few of the result's columns at a time.

    It cannot give a few experts at a time, since the host does not know where their rows start.
    """
    n_rows, n_columns = matrices[0].shape
    width = n_rows if transposed else n_columns  # of the result
    step = _columns_at_once(matrices, width, x.dtype)
    parts = [slice(start, min(start + step, width)) for start in range(0, width, step)]
    windows = [(part, slice(0, n_columns)) if transposed else (slice(0, n_rows), part) for part in parts]
    pieces = []
    for stack in stack_windows(matrices, windows, x.dtype, backend):
        pieces.append(F.grouped_mm(x, stack.mT if transposed else stack, offs=groups.ends))
        del stack  # before the next one is made
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)


def _columns_at_once(matrices: Matrices, width: int, dtype: torch.dtype) -> int:
    shape = matrices[0].shape
    n_pieces = math.ceil(len(matrices) * shape.numel() / STACKED_WEIGHTS)
    would_cut_blocks = shape[1] % BLOCK != 0  # of NF4
    if n_pieces == 1 or would_cut_blocks or is_stacked(matrices, dtype):
        return width
    return max(LEAST_COLUMNS, BLOCK * math.ceil(width / n_pieces / BLOCK))


def _gradients(
    matrices: Sequence[Tensor], dy: Tensor, x: Tensor, groups: Groups, scale: float = 1.0
) -> Sequence[Tensor | None]:
    """scale dy^T x for each expert's matrix, or None for each if that has been added to its `.grad` here."""
    n_rows, n_columns = matrices[0].shape
    stack = F.grouped_mm(dy.T, x, offs=groups.ends)
    stack.masked_fill_(groups.is_empty, 0)  # for a group with no rows, some GPUs give garbage
    gradients = _scaled(stack[:, :n_rows, :n_columns], scale, matrices[0].dtype).unbind()

    # From a step's second micro-batch on, autograd would add each to its `.grad` by a launch of its own.
    earlier = [gradient for gradient in gradients_so_far(matrices) if gradient is not None]
    if len(earlier) == len(matrices):
        torch._foreach_add_(earlier, gradients)
        return [None] * len(matrices)
    return gradients


def _aligned(x: Tensor) -> Tensor:
    """Some of a wider tensor's columns need no copy, if each row starts where a grouped matmul can read it."""
    row_stride, column_stride = x.stride()
    starts_well = x.storage_offset() % ALIGN == 0 and row_stride % ALIGN == 0
    if starts_well and column_stride == 1 and row_stride >= x.shape[1]:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _scaled(x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Contiguous and in `dtype`, by one launch at most."""
    if scale == 1:
        return x.to(dtype).contiguous()
    return torch.mul(x, scale, out=x.new_empty(x.shape, dtype=dtype))
