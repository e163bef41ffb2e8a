"""The linear layer. Its weight W and its adapter are all that tell the three methods apart:

    full     W is dense and trained
    LoRA     W is dense and frozen, and an adapter is trained
    QLoRA    W is frozen in 4 bits, and an adapter is trained

    forward     low = drop(x) A^T              y = x W^T + b + scale low B^T
    backward    d_low = scale dy B             dx = dy W + drop(d_low A)
                dA = d_low^T drop(x)           dB = scale dy^T low              dW = dy^T x, if W is trained

`Linear.forward` is the reference. But dx needs W, so autograd would keep every dequantised matrix until backward, and
the model would be 16 bits again. The fused form dequantises W anew in backward, and that is what makes QLoRA small. It
keeps only x (for dA), `low` (for dB), and dropout's mask if there is one. The terms with A and B are in lora.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from minitune.errors import UserError
from minitune.layers.lora import JoinedLoRA, LoRA, join_neighbours, side_by_side
from minitune.ops import fp8
from minitune.ops.backend import Backend
from minitune.ops.edits import is_edited, is_stock, reference
from minitune.ops.nf4 import NF4Weight

MOST_JOINED_WEIGHTS = 2**27  # larger matrices keep a GPU busy one at a time, so joining them only costs memory
MOST_JOINED_IN_BACKWARD = 2**26  # which is when memory is fullest


class Linear(nn.Module):
    """y = x W^T + b, plus an adapter's output. Models call it through `project`, which may run its fused form."""

    def __init__(self, inputs: int, outputs: int, bias: bool, backend: Backend) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.backend = backend
        self.weight: nn.Parameter | NF4Weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.lora: LoRA | None = None
        self.merged: Any = None  # while generating: see merged.py
        self.fp8 = False  # the matmuls with W run in 8 bits, which only the fused form can do

    @reference("linear", checksum="9d32c83a")
    def forward(self, x: Tensor) -> Tensor:
        weight = self.matrix(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        y = F.linear(x, weight, bias)
        if self.adapter is not None:
            y = y + self.adapter(x)
        return y

    @reference("linear", checksum="1a0217dd")
    def matrix(self, dtype: torch.dtype) -> Tensor:
        """W as a dense matrix, [outputs, inputs]."""
        if isinstance(self.weight, NF4Weight):
            return self.weight.dequantize(dtype, self.backend)
        return self.weight.to(dtype)

    @property
    def adapter(self) -> LoRA | None:
        """The LoRA, unless there is none or it is switched off."""
        lora = self.lora
        return lora if lora is not None and lora.enabled else None


def project(x: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
    """How a block calls its layers: `q, k, v = project(x, [q_proj, k_proj, v_proj])`.

    It gives `[linear(x) for linear in linears]`. Layers that read one input come together, so that they can share work.
    """
    if not can_fuse_linears(linears):
        return [linear(x) for linear in linears]
    from_merged: Sequence[Tensor] | None = linears[0].merged and linears[0].merged.project(x, linears)
    if from_merged:  # only while generating
        return from_merged

    adapters = [linear.adapter for linear in linears]
    if can_fuse_adapters([lora for lora in adapters if lora is not None], linears[0].backend):
        return fused_linears(x, linears, adapters)
    # DoRA, or an adapter that is edited or hooked, runs its own code. The 4-bit weights still stay 4-bit.
    outputs = fused_linears(x, linears, [None] * len(linears))
    return [y if lora is None else lora.add_to(y, x) for y, lora in zip(outputs, adapters, strict=True)]


def can_fuse_linears(linears: Sequence[Linear]) -> bool:
    are_stock = is_stock(linears, Linear, "linear")
    if not linears[0].fp8:
        return are_stock and not linears[0].backend.plain
    if not are_stock:
        raise UserError("model.fp8 runs only the fused form, and a Linear is edited or hooked. Set model.fp8=false.")
    return True


def can_fuse_adapters(loras: Sequence[LoRA], backend: Backend) -> bool:
    return is_stock(loras, LoRA, "lora") and not backend.plain


def fused_linears(x: Tensor, linears: Sequence[Linear], adapters: Sequence[LoRA | None]) -> Sequence[Tensor]:
    """x: [tokens, inputs] -> [tokens, outputs] for each layer.

    Forward comes in two stages: `FusedLinears.forward` finds b + scale low B^T, and `_add_base_outputs` adds x W^T.
    `FusedLinears.backward` is the backward of both.
    """
    groups = join_neighbours(adapters, _widths(linears), linears[0].backend)
    parameters: list[Tensor | None] = []  # each W and b, then each A and B, so that autograd knows where gradients go
    for linear in linears:
        parameters += [linear.weight if isinstance(linear.weight, Tensor) else None, linear.bias]
    for group in groups:
        parameters += group.parameters
    outputs = x.new_empty(len(x), sum(_widths(linears)))  # all the layers', side by side
    ys: Sequence[Tensor] = FusedLinears.apply(x, outputs, linears, groups, *parameters)  # views of `outputs`

    # Why is x W^T not inside `forward`? Gradient checkpointing runs a block again only until the last tensor that
    # backward reads has been saved. In this order, that is before down_proj's matmul, which is skipped.
    # Adding to the outputs in place is safe, since nothing has saved them yet. Backward still adds dy W to dx.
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
            saved += group.forward(x, outputs[:, group.output_slice])  # dropout's mask, and `low`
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
        has_kernel = "nf4" in ctx.linears[0].backend.fast
        is_one_matmul = needs_dx and has_kernel and _can_join_weights(ctx.linears, MOST_JOINED_IN_BACKWARD)
        if is_one_matmul:
            joined_dy = side_by_side(dys)
            dys = joined_dy.split(_widths(ctx.linears), dim=1)
            dx = joined_dy @ _joined_matrix(ctx.linears, joined_dy)
        each_adds_to_dx = needs_dx and not is_one_matmul
        for i, (linear, dy) in enumerate(zip(ctx.linears, dys, strict=True)):
            train_weight, train_bias = is_trained[2 * i : 2 * i + 2]  # neither, in QLoRA
            dx, d_weight = _base_gradients(dy, x if train_weight else None, linear, dx, each_adds_to_dx)
            gradients += [d_weight, dy.sum(0, dtype=torch.float32) if train_bias else None]

        # Through the adapters.
        for group, keep, low in zip(ctx.groups, saved[::2], saved[1::2], strict=True):
            gradients += group.backward(dys[group.layers], x, keep, low, dx)
        return dx, None, None, None, *gradients


def _add_base_outputs(outputs: Tensor, x: Tensor, linears: Sequence[Linear]) -> None:
    """y += x W^T, for each layer."""
    ys = outputs.split(_widths(linears), dim=1)
    if linears[0].fp8:
        fp8.add_outputs(ys, x, [linear.matrix for linear in linears], linears[0].backend)
    elif _can_join_weights(linears, MOST_JOINED_WEIGHTS):
        outputs.addmm_(x, _joined_matrix(linears, x).T)
    else:
        for linear, y in zip(linears, ys, strict=True):
            y.addmm_(x, linear.matrix(x.dtype).T)


def _base_gradients(
    dy: Tensor, x: Tensor | None, linear: Linear, dx: Tensor | None, needs_dx: bool
) -> tuple[Tensor | None, Tensor | None]:
    """dx + dy W if `needs_dx`, and dW if `x` is given."""
    if linear.fp8:
        return fp8.gradients(dy, x, linear.matrix, dx, needs_dx, linear.backend)
    if needs_dx:
        dx = dy @ linear.matrix(dy.dtype) if dx is None else dx.addmm_(dy, linear.matrix(dy.dtype))
    return dx, None if x is None else dy.T @ x


def _widths(linears: Sequence[Linear]) -> list[int]:
    return [linear.outputs for linear in linears]


def _can_join_weights(linears: Sequence[Linear], most_weights: int) -> bool:
    """NF4 weights have to be written out anyway, so those that read one input may as well share a matmul."""
    all_packed = all(isinstance(linear.weight, NF4Weight) and not linear.fp8 for linear in linears)
    n_weights = sum(_widths(linears)) * linears[0].inputs
    return all_packed and n_weights <= most_weights and not is_edited("nf4")


def _joined_matrix(linears: Sequence[Linear], like: Tensor) -> Tensor:
    """Their dense matrices, one below the other."""
    widths = _widths(linears)
    joined = like.new_empty(sum(widths), linears[0].inputs)
    for linear, rows in zip(linears, joined.split(widths), strict=True):
        assert isinstance(linear.weight, NF4Weight)
        linear.weight.dequantize_into(rows, linear.backend)
    return joined
