"""`Linear.forward` and `LoRA.forward` for one projection of all a layer's experts, with a backward written by hand.

The rows of x are sorted by expert, and every product here is one grouped matmul. For each expert, over its own rows:

    forward     low = drop(x) A^T              y = x W^T + scale low B^T
    backward    d_low = scale dy B             dx = dy W + drop(d_low A)
                dA = d_low^T drop(x)           dB = scale dy^T low              dW = dy^T x, if W is trained
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear, can_fuse_linears
from minitune.layers.lora import LoRA, gradients_so_far
from minitune.layers.stacked_lora import StackedLoRA
from minitune.layers.stacks import Matrices, are_alike, each, stack_of
from minitune.ops.backend import GROUPED, Backend
from minitune.ops.edits import is_stock
from minitune.ops.grouped_matmul import grouped_matmul, grouped_outer

LEAST_RUN = 16  # the kernel reads at least so many 4-bit weights of a row at once, and they must share a scale


class Projection(NamedTuple):
    """One projection of all the experts. It is gathered anew for each pass, so it is never out of date."""

    linears: Sequence[Linear]
    weights: Matrices
    biases: list[Any]  # or None for each
    loras: Sequence[LoRA]  # none, if they have no adapters or those are switched off

    @classmethod
    def of(cls, linears: Sequence[Any]) -> Self | None:
        """None, unless they differ in nothing but their values, and are layers that `grouped_linear` computes."""
        first = linears[0]
        if type(first) is not Linear or not are_alike(linears, "inputs", "outputs", "fp8"):
            return None
        weights = each(linears, "weight")
        biases = each(linears, "bias")
        loras = each(linears, "lora")
        biases_agree = len(set(map(type, biases))) == 1  # all have one, or none has
        is_usual = not first.fp8 and can_fuse_linears(linears) and first.inputs % LEAST_RUN == 0
        if is_usual and biases_agree and _can_stack(weights, first.backend) and _can_join(loras):
            return cls(linears, weights, biases, loras if first.adapter else [])
        return None


def _can_stack(weights: Sequence[Any], backend: Backend) -> bool:
    if isinstance(weights[0], FlatNF4):
        return backend.fuses("nf4") and are_alike(weights, "places")
    return isinstance(weights[0], Tensor) and are_alike(weights, "dtype", "requires_grad")


def _can_join(loras: Sequence[Any]) -> bool:
    if not any(loras):
        return True
    kind = StackedLoRA if _is_one_stack(loras) else LoRA
    if not is_stock(loras, kind, "lora") or not are_alike(loras, "enabled", "scale", "dropout", "training"):
        return False
    return kind is StackedLoRA or are_alike(each(loras, "A"), "shape")


def _is_one_stack(loras: Sequence[LoRA]) -> bool:
    return isinstance(loras[0], StackedLoRA) and loras[0].stack == loras


class Groups(NamedTuple):
    """Which rows are whose. The tensors stay on the device."""

    bounds: Tensor  # [experts + 1] int32: expert e has the rows from bounds[e] up to bounds[e + 1]
    owners: Tensor  # [rows] each row's expert
    backend: Backend

    def matmul(
        self, x: Tensor, matrices: Matrices, width: int, transposed: bool, scale: float = 1, to: Tensor | None = None
    ) -> Tensor:
        """scale x W, or with W^T: [rows, width]. It is added `to` a tensor, if one is given."""
        out = x.new_empty(len(x), width) if to is None else to
        stack = stack_of(matrices, len(self.bounds) - 1)
        self.backend.pick(GROUPED, grouped_matmul)(x, out, stack, self.bounds, transposed, scale, to is not None)
        return out

    def gradients(self, matrices: Sequence[Tensor], dy: Tensor, x: Tensor, scale: float = 1) -> Sequence[Tensor | None]:
        """scale dy^T x for each of the matrices, or None for each if that has been added to its `.grad` here."""
        stack = matrices[0].new_empty(len(self.bounds) - 1, dy.shape[1], x.shape[1])
        self.backend.pick(GROUPED, grouped_outer)(dy, x, stack, self.bounds, scale)
        gradients = stack.view(len(matrices), *matrices[0].shape).unbind()

        # From a step's second micro-batch on, autograd would add each to its `.grad` by a launch of its own.
        earlier = [gradient for gradient in gradients_so_far(matrices) if gradient is not None]
        if len(earlier) == len(matrices):
            torch._foreach_add_(earlier, gradients)
            return [None] * len(matrices)
        return gradients


def grouped_linear(x: Tensor, projection: Projection, groups: Groups) -> Tensor:
    """x: [rows, inputs] -> [rows, outputs], each group of rows through its own layer."""
    _, weights, biases, loras = projection
    trained = weights if isinstance(weights[0], Tensor) and weights[0].requires_grad else []
    all_a: Sequence[Tensor] = []
    all_b: Sequence[Tensor] = []
    if loras and isinstance(loras[0], StackedLoRA):
        all_a, all_b = [loras[0].all_A], [loras[0].all_B]
    elif loras:
        all_a, all_b = each(loras, "A"), each(loras, "B")

    y: Tensor = GroupedLinear.apply(x, projection, groups, all_a, all_b, *trained, *all_a, *all_b)
    if biases[0] is not None:
        y.add_(F.embedding(groups.owners, torch.stack(biases).to(y.dtype)))
    return y


class GroupedLinear(torch.autograd.Function):
    """The projection as one node of autograd's graph. Backward stacks the matrices anew, so no copy is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        projection: Projection,
        groups: Groups,
        all_a: Sequence[Tensor],
        all_b: Sequence[Tensor],
        *parameters: Tensor,
    ) -> Tensor:
        """`parameters` are the weights, if those are trained, and then `all_a` and `all_b` again."""
        outputs = projection.linears[0].outputs
        y = groups.matmul(x, projection.weights, outputs, transposed=True)
        keep = low = None
        if projection.loras:
            lora = ctx.lora = projection.loras[0]
            ctx.scale = lora.scale
            keep = lora.keep_mask(x)
            low = groups.matmul(lora.drop(x, keep), all_a, width=all_b[0].shape[1], transposed=True)
            groups.matmul(low, all_b, outputs, transposed=True, scale=lora.scale, to=y)

        ctx.inputs = x.shape[1]
        ctx.matrices = projection.weights, all_a, all_b
        ctx.groups = groups
        ctx.trains_weights = len(parameters) > len(all_a) + len(all_b)
        ctx.save_for_backward(x if parameters else None, keep, low)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, keep, low = ctx.saved_tensors
        weights, all_a, all_b = ctx.matrices
        groups = ctx.groups
        dx = groups.matmul(dy, weights, ctx.inputs, transposed=False) if ctx.needs_input_grad[0] else None
        gradients = [*groups.gradients(weights, dy, x)] if ctx.trains_weights else []

        if low is not None:
            d_low = groups.matmul(dy, all_b, low.shape[1], transposed=False, scale=ctx.scale)
            gradients += groups.gradients(all_a, d_low, ctx.lora.drop(x, keep))
            gradients += groups.gradients(all_b, dy, low, ctx.scale)
            if dx is not None and keep is None:
                groups.matmul(d_low, all_a, ctx.inputs, transposed=False, to=dx)
            elif dx is not None:
                dx += ctx.lora.drop(groups.matmul(d_low, all_a, ctx.inputs, transposed=False), keep)
        return dx, None, None, None, None, *gradients
