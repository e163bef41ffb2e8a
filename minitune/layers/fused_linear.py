"""`Linear.forward` and `LoRA.forward` for several layers at once, with a backward written by hand.

    forward     low = drop(x) A^T              y = x W^T + b + scale low B^T
    backward    d_low = scale dy B             dx = dy W + drop(d_low A)
                dA = d_low^T drop(x)           dB = scale dy^T low              dW = dy^T x, if W is trained

dx needs W, so autograd would keep every dequantised matrix until backward, and the model would be 16 bits again.
Here backward dequantises W anew. That is what makes QLoRA small. It keeps only x (for dA), `low` (for dB), and
dropout's mask if there is one. The terms with A and B are in fused_lora.py.

Forward comes in two stages: `FusedLinears.forward` finds b + scale low B^T, and `_add_base_outputs` adds x W^T to it.
`FusedLinears.backward` is the backward of both.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from minitune.layers import fp8_linear
from minitune.layers.fused_lora import JoinedLoRA, join_neighbours
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.ops.fused.tensors import side_by_side

MOST_JOINED_WEIGHTS = 2**27  # larger matrices keep a GPU busy one at a time, so joining them only costs memory
MOST_JOINED_IN_BACKWARD = 2**26  # which is when memory is fullest


def fused_linears(x: Tensor, linears: Sequence[Linear], adapters: Sequence[LoRA | None]) -> Sequence[Tensor]:
    """x: [tokens, inputs] -> [tokens, outputs] for each layer."""
    groups = join_neighbours(adapters, _widths(linears), linears[0].backend)
    parameters: list[Tensor | None] = []  # each W and b, then each A and B, so that autograd knows where gradients go
    for linear in linears:
        parameters += [linear.weight if isinstance(linear.weight, Tensor) else None, linear.bias]
    for group in groups:
        parameters += group.parameters
    outputs = x.new_empty(len(x), sum(_widths(linears)))  # all the layers', side by side
    ys: Sequence[Tensor] = FusedLinears.apply(x, outputs, linears, groups, *parameters)

    # Why is x W^T not inside `forward`? When PyTorch recomputes a block, it stops as soon as the last tensor that
    # backward reads has been saved again. In this order, that is before the block's last big matmul, which is skipped.
    # Adding to the outputs in place is safe, since nothing has saved them yet.
    with torch.no_grad():
        _add_base_outputs(outputs, x, linears)
    return ys


class FusedLinears(torch.autograd.Function):
    """The layers as one node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, outputs: Tensor, linears: Sequence[Linear], groups: Sequence[JoinedLoRA], *parameters: Any
    ) -> tuple[Tensor, ...]:
        """b + scale low B^T: all but the base matmul."""
        ys = outputs.split(_widths(linears), dim=1)
        saved: list[Tensor | None] = []
        for group in groups:
            saved += group.forward(x, outputs[:, group.columns])  # dropout's mask, and `low`
        for i, (linear, y) in enumerate(zip(linears, ys, strict=True)):
            if not any(group.layers.start <= i < group.layers.stop for group in groups):
                y.zero_()
            if linear.bias is not None:
                y += linear.bias.to(x.dtype)

        # Backward needs the weights again. Keeping the layers, with their packed bytes, instead of the
        # dense matrices is what keeps a 4-bit model 4-bit during training.
        ctx.linears = linears
        ctx.groups = groups
        trains_anything = any(ctx.needs_input_grad[4:])  # the parameters
        ctx.save_for_backward(x if trains_anything else None, *saved)
        return tuple(y.detach() for y in ys)  # autograd would not let the second stage change views

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        needs_dx = ctx.needs_input_grad[0]  # false in the first block's q, k and v: nothing before them is trained
        is_trained = ctx.needs_input_grad[4:]
        dx = None  # every layer read x, so each adds to its gradient
        gradients = []

        # Through the base layers. On a GPU, one matmul for them all is worth putting the dys side by side.
        if needs_dx and "nf4" in ctx.linears[0].backend.fast and _can_join(ctx.linears, MOST_JOINED_IN_BACKWARD):
            joined_dy = side_by_side(dys)
            dys = joined_dy.split(_widths(ctx.linears), dim=1)
            dx = joined_dy @ _joined_matrix(ctx.linears, joined_dy)
            needs_dx = False
        for i, (linear, dy) in enumerate(zip(ctx.linears, dys, strict=True)):
            train_weight, train_bias = is_trained[2 * i : 2 * i + 2]
            base_gradients = fp8_linear.gradients if linear.fp8 else _base_gradients
            dx, d_weight = base_gradients(dy, x if train_weight else None, linear, dx, needs_dx)
            gradients += [d_weight, dy.sum(0, dtype=torch.float32) if train_bias else None]

        # Through the adapters.
        for group, keep, low in zip(ctx.groups, saved[::2], saved[1::2], strict=True):
            gradients += group.backward(dys[group.layers], x, keep, low, dx)
        return dx, None, None, None, *gradients


def _add_base_outputs(outputs: Tensor, x: Tensor, linears: Sequence[Linear]) -> None:
    """y += x W^T, for each layer."""
    ys = outputs.split(_widths(linears), dim=1)
    if linears[0].fp8:
        fp8_linear.add_outputs(ys, x, linears)
    elif _can_join(linears, MOST_JOINED_WEIGHTS):
        outputs.addmm_(x, _joined_matrix(linears, x).T)
    else:
        for linear, y in zip(linears, ys, strict=True):
            y.addmm_(x, linear.matrix(x.dtype).T)


def _base_gradients(
    dy: Tensor, x: Tensor | None, linear: Linear, dx: Tensor | None, needs_dx: bool
) -> tuple[Tensor | None, Tensor | None]:
    """dx + dy W if `needs_dx`, and dW if `x` is given."""
    if needs_dx:
        dx = dy @ linear.matrix(dy.dtype) if dx is None else dx.addmm_(dy, linear.matrix(dy.dtype))
    return dx, None if x is None else dy.T @ x


def _can_join(linears: Sequence[Linear], most_weights: int) -> bool:
    """NF4 weights have to be written out anyway, so they may as well share one buffer and one matmul."""
    all_packed = all(isinstance(linear.weight, NF4Weight) and not linear.fp8 for linear in linears)
    return all_packed and sum(_widths(linears)) * linears[0].inputs <= most_weights


def _joined_matrix(linears: Sequence[Linear], like: Tensor) -> Tensor:
    joined = like.new_empty(sum(_widths(linears)), linears[0].inputs)
    for linear, rows in zip(linears, joined.split(_widths(linears)), strict=True):
        assert isinstance(linear.weight, NF4Weight)
        linear.weight.dequantize_into(rows, linear.backend)
    return joined


def _widths(linears: Sequence[Linear]) -> list[int]:
    return [linear.outputs for linear in linears]
