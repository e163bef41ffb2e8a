"""The linear layer. Its weight W and its adapter are all that tell the three methods apart:

    full     W is dense and trained
    LoRA     W is dense and frozen, and an adapter is trained
    QLoRA    W is frozen in 4 bits, and an adapter is trained

    forward     low = drop(x) A^T              y = x W^T + b + scale low B^T
    backward    d_low = scale dy B             dx = dy W + drop(d_low A)
                dA = d_low^T drop(x)           dB = scale dy^T low              dW = dy^T x, if W is trained

`Linear.forward` is the reference. But dx needs W, so autograd would keep every dequantised matrix until backward, and
the model would be 16 bits again. The fused form dequantises W anew in backward, and that is what makes QLoRA small. It
keeps only x (for dA), `low` (for dB), the adapters, and dropout's mask. The terms with A and B are in lora.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from minitune.errors import UserError
from minitune.layers.lora import LoRA, group_adapters, side_by_side
from minitune.ops import fp8
from minitune.ops.backend import Backend
from minitune.ops.edits import is_edited, is_stock, reference
from minitune.ops.nf4 import NF4Weight, dequantize_together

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
    call = Call(linears, adapters)
    outputs = x.new_empty((x.shape[0], sum(call.widths)))  # all the layers', side by side
    ys: Sequence[Tensor] = FusedLinears.apply(x, outputs, call, *call.parameters)  # views of `outputs`

    # Why is x W^T not inside `forward`? Gradient checkpointing runs a block again only until the last tensor that
    # backward reads has been saved. In this order, that is before down_proj's matmul, which is skipped.
    # Adding to the outputs in place is safe, since nothing has saved them yet. Backward still adds dy W to dx.
    with torch.no_grad():
        _add_base_outputs(outputs, x, call)
    return ys


class Call:
    """Layers that read one input, and what both forward and backward ask about them."""

    def __init__(self, linears: Sequence[Linear], adapters: Sequence[LoRA | None]) -> None:
        self.linears = linears
        self.adapters = adapters
        self.backend = linears[0].backend
        self.widths = [linear.outputs for linear in linears]
        self.weights = [linear.weight for linear in linears]
        self.biases = [linear.bias for linear in linears]
        self.groups = group_adapters(adapters, self.backend)
        self.adds_to_outputs = any(part is not None for part in (*adapters, *self.biases)) or linears[0].fp8

        # So that autograd knows where gradients go: each W, each b, and then the adapters'.
        self.parameters = [weight if isinstance(weight, Tensor) else None for weight in self.weights] + self.biases
        for group in self.groups:
            self.parameters += group.all_a + group.all_b

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        """[tokens, all the layers' outputs] -> each layer's."""
        return joined.split_with_sizes(self.widths, 1) if len(self.widths) > 1 else [joined]

    def joined_matrix(self, dtype: torch.dtype, most_weights: int) -> Tensor | None:
        """NF4 weights have to be written out anyway, so they may as well go one below the other and share a matmul."""
        packed = [weight for weight in self.weights if isinstance(weight, NF4Weight)]
        is_small = sum(self.widths) * self.linears[0].inputs <= most_weights
        if len(packed) < len(self.weights) or not is_small or self.linears[0].fp8 or is_edited("nf4"):
            return None
        return dequantize_together(packed, dtype, self.backend)


class FusedLinears(torch.autograd.Function):
    """The layers as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, outputs: Tensor, call: Call, *parameters: Any) -> tuple[Tensor, ...]:
        """b + scale low B^T: all but the base matmul."""
        ys = call.split(outputs)
        saved: list[Tensor | None] = []
        for group in call.groups:
            saved += group.forward(x, outputs if group.layer is None else ys[group.layer])
        for y, adapter, bias in zip(ys, call.adapters, call.biases, strict=True):
            if adapter is None and call.adds_to_outputs:
                y.zero_()
            if bias is not None:
                y += bias.to(x.dtype)

        # Backward needs the weights again. Keeping the layers, with their packed bytes, instead of the
        # dense matrices is what keeps a 4-bit model 4-bit during training.
        ctx.call = call
        trains_anything = any(ctx.needs_input_grad[3:])  # the parameters
        ctx.save_for_backward(x if trains_anything else None, *saved)
        return tuple(map(Tensor.detach, ys))  # autograd would not let the second stage change views

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        call = ctx.call
        needs_dx, _, _, *is_trained = ctx.needs_input_grad  # no dx in the first block: nothing before it is trained
        dx = None  # every layer read x, so each adds to its gradient

        # Through the base layers. On a GPU, one matmul for them all is worth putting the dys side by side.
        may_join = needs_dx and "nf4" in call.backend.fast
        joined = call.joined_matrix(dys[0].dtype, MOST_JOINED_IN_BACKWARD) if may_join else None
        each_adds_to_dx = needs_dx and joined is None
        if joined is not None:
            joined_dy = side_by_side(dys)
            dys = call.split(joined_dy)
            dx = joined_dy.mm(joined)
            del joined
        d_weights = []
        d_biases = []
        for i, (linear, dy) in enumerate(zip(call.linears, dys, strict=True)):
            train_weight, train_bias = is_trained[i], is_trained[len(dys) + i]  # neither, in QLoRA
            dx, d_weight = _base_gradients(dy, x if train_weight else None, linear, dx, each_adds_to_dx)
            d_weights.append(d_weight)
            d_biases.append(dy.sum(0, dtype=torch.float32) if train_bias else None)

        # Through the adapters. Each group has saved four tensors.
        d_adapters = []
        for i, group in enumerate(call.groups):
            its_dys = dys if group.layer is None else [dys[group.layer]]
            d_adapters += group.backward(its_dys, x, saved[4 * i : 4 * i + 4], dx)
        return dx, None, None, *d_weights, *d_biases, *d_adapters


def _add_base_outputs(outputs: Tensor, x: Tensor, call: Call) -> None:
    """y += x W^T, for each layer. With no adapter and no bias, nothing has been written to y, and nothing is read."""
    beta = int(call.adds_to_outputs)
    joined = call.joined_matrix(x.dtype, MOST_JOINED_WEIGHTS)
    if joined is not None:
        outputs.addmm_(x, joined.T, beta=beta)
    elif call.linears[0].fp8:
        fp8.add_outputs(call.split(outputs), x, [linear.matrix for linear in call.linears], call.backend)
    else:
        for linear, y in zip(call.linears, call.split(outputs), strict=True):
            y.addmm_(x, linear.matrix(x.dtype).T, beta=beta)


def _base_gradients(
    dy: Tensor, x: Tensor | None, linear: Linear, dx: Tensor | None, needs_dx: bool
) -> tuple[Tensor | None, Tensor | None]:
    """dx + dy W if `needs_dx`, and dW if `x` is given."""
    if linear.fp8:
        return fp8.gradients(dy, x, linear.matrix, dx, needs_dx, linear.backend)
    if needs_dx:
        dx = dy @ linear.matrix(dy.dtype) if dx is None else dx.addmm_(dy, linear.matrix(dy.dtype))
    return dx, None if x is None else dy.T @ x
