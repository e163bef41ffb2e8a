"""`Linear.forward` and `LoRA.forward` for one projection of all a layer's experts, with a backward written by hand.

The rows of x are sorted by expert. A grouped matmul multiplies each expert's rows by that expert's matrix. It reads
where the groups end from the device, so the host never waits. For each expert, over its own rows:

    forward     low = drop(x) A^T              y = x W^T + low (scale B)^T
    backward    d_low = dy (scale B)           dx = dy W + drop(d_low A)
                dA = d_low^T drop(x)           dB = scale dy^T low              dW = dy^T x, if W is trained

As in fused_linear.py, backward makes W's stack anew, so that a 4-bit model stays 4-bit.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import FlatNF4
from minitune.layers.stacks import Matrices, is_stacked, stack_window
from minitune.ops.backend import Backend
from minitune.ops.nf4 import BLOCK

ALIGN = 8  # a grouped matmul needs every row to start at a multiple of 16 bytes, which is 8 numbers in bf16
MOST_STACKED_WEIGHTS = 2**28  # made dense at once: 0.5 GiB, where all of a DeepSeek-V3 projection is 7 GiB


class Groups(NamedTuple):
    """Which rows are whose. Both tensors stay on the device."""

    ends: Tensor  # [experts] int32
    is_empty: Tensor  # [experts, 1, 1]

    @classmethod
    def of(cls, bounds: Tensor) -> Self:
        starts, ends = bounds[:-1], bounds[1:]
        return cls(ends, (starts == ends)[:, None, None])


def grouped_linear(x: Tensor, linears: Sequence[Linear], groups: Groups) -> Tensor:
    """x: [rows, inputs] -> [rows, outputs], each group of rows through its own layer. See `can_group`."""
    first = linears[0]
    y = GroupedWeights.apply(x, groups, first.backend, *(linear.weight for linear in linears))
    lora = first.adapter
    if lora is None:
        return y
    adapters = [cast(LoRA, linear.lora) for linear in linears]
    matrices = [adapter.A for adapter in adapters] + [adapter.B for adapter in adapters]
    return y + GroupedLoRA.apply(x, groups, lora, *matrices)


def can_group(linears: Sequence[Linear]) -> bool:
    """They differ in nothing but their values, and are layers that `grouped_linear` computes."""
    first = linears[0]
    lora = first.adapter
    is_usual = type(first) is Linear and first.backend.fuses("linear") and first.bias is None and not first.fp8
    has_usual_adapter = lora is None or (type(lora) is LoRA and first.backend.fuses("lora"))
    can_stack = isinstance(first.weight, Tensor) or (isinstance(first.weight, FlatNF4) and first.backend.fuses("nf4"))
    is_aligned = first.inputs % ALIGN == 0 and first.outputs % ALIGN == 0
    if not (is_usual and has_usual_adapter and can_stack and is_aligned):
        return False
    form = _form(first)
    return all(_form(linear) == form for linear in linears)


def _form(linear: Linear) -> tuple[object, ...]:
    weight, lora = linear.weight, linear.adapter
    storage = (weight.dtype, weight.requires_grad) if isinstance(weight, Tensor) else getattr(weight, "places", None)
    adapter = None if lora is None else (type(lora), lora.A.shape, lora.scale, lora.dropout, lora.training)
    return type(linear), linear.bias is None, linear.fp8, storage, adapter


class GroupedWeights(torch.autograd.Function):
    """x W^T for all the experts, as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, backend: Backend, *weights: Any) -> Tensor:
        ctx.groups = groups
        ctx.backend = backend
        ctx.weights = weights
        is_trained = any(ctx.needs_input_grad[3:])
        ctx.save_for_backward(x if is_trained else None)
        return _matmul(x, weights, groups, backend, transposed=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dy = _aligned(dy)
        d_weights = [None] * len(ctx.weights) if x is None else _gradients(ctx.weights, dy, x, ctx.groups)
        dx = _matmul(dy, ctx.weights, ctx.groups, ctx.backend, transposed=False) if ctx.needs_input_grad[0] else None
        return dx, None, None, *d_weights


class GroupedLoRA(torch.autograd.Function):
    """All the experts' adapters, as one node. Their stacks are thin, so they are kept for backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups, lora: LoRA, *matrices: Tensor) -> Tensor:
        """`lora` is any one of them. `matrices` are every A, and then every B."""
        ctx.groups = groups
        ctx.lora = lora
        ctx.all_a = matrices[: len(groups.ends)]
        ctx.all_b = matrices[len(groups.ends) :]
        a = torch.stack(ctx.all_a).to(x.dtype)  # [experts, rank, inputs]
        b = _scaled(torch.stack(ctx.all_b), lora.scale, x.dtype)  # [experts, outputs, rank]
        padding = -a.shape[1] % ALIGN
        if padding:  # with zeros, a rank of 4 runs as one of 8
            a = F.pad(a, (0, 0, 0, padding))
            b = F.pad(b, (0, padding))

        keep = lora.keep_mask(x)
        low = F.grouped_mm(lora.drop(x, keep), a.mT, offs=groups.ends)
        ctx.save_for_backward(x, keep, low, a, b)
        return F.grouped_mm(low, b.mT, offs=groups.ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, keep, low, a, b = ctx.saved_tensors
        groups, lora = ctx.groups, ctx.lora
        dy = _aligned(dy)
        d_low = F.grouped_mm(dy, b, offs=groups.ends)
        d_a = _gradients(ctx.all_a, d_low, lora.drop(x, keep), groups)
        d_b = _gradients(ctx.all_b, dy, low, groups, lora.scale)
        dx = lora.drop(F.grouped_mm(d_low, a, offs=groups.ends), keep) if ctx.needs_input_grad[0] else None
        return dx, None, None, *d_a, *d_b


def _matmul(x: Tensor, matrices: Matrices, groups: Groups, backend: Backend, transposed: bool) -> Tensor:
    """x W^T or x W. A large stack gives a few of the result's columns at a time.

    It cannot give a few experts at a time, since the host does not know where their rows start.
    """
    n_rows, n_columns = matrices[0].shape
    width = n_rows if transposed else n_columns  # of the result
    step = _columns_at_once(matrices, width, x.dtype)
    pieces = []
    for start in range(0, width, step):
        part = slice(start, min(start + step, width))
        window = (part, slice(0, n_columns)) if transposed else (slice(0, n_rows), part)
        stack = stack_window(matrices, window, x.dtype, backend)
        pieces.append(F.grouped_mm(x, stack.mT if transposed else stack, offs=groups.ends))
        del stack  # before the next one is made
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)


def _columns_at_once(matrices: Matrices, width: int, dtype: torch.dtype) -> int:
    shape = matrices[0].shape
    n_weights = len(matrices) * shape.numel()
    would_cut_blocks = shape[1] % BLOCK != 0  # of NF4
    if n_weights <= MOST_STACKED_WEIGHTS or would_cut_blocks or is_stacked(matrices, dtype):
        return width
    return BLOCK * max(1, width * MOST_STACKED_WEIGHTS // n_weights // BLOCK)


def _gradients(
    matrices: Sequence[Tensor], dy: Tensor, x: Tensor, groups: Groups, scale: float = 1.0
) -> Sequence[Tensor | None]:
    """scale dy^T x for each expert's matrix, or None for each if that has been added to its `.grad` here."""
    n_rows, n_columns = matrices[0].shape
    stack = F.grouped_mm(dy.T, x, offs=groups.ends)
    stack.masked_fill_(groups.is_empty, 0)  # for a group with no rows, some cards give garbage
    gradients = _scaled(stack[:, :n_rows, :n_columns], scale, matrices[0].dtype).unbind()

    # From a step's second micro-batch on, autograd would add each to its `.grad` by a launch of its own.
    earlier = [matrix.grad for matrix in matrices]
    fills_grad = torch.autograd._is_checkpoint_valid()  # true under `.backward()`, and not under `autograd.grad`
    if fills_grad and all(gradient is not None for gradient in earlier):
        torch._foreach_add_(cast(list[Tensor], earlier), gradients)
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
