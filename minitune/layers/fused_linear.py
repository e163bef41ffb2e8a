"""`Linear.forward` and `LoRA.forward` for several layers at once, with a backward written by hand.

    forward     low = drop(x) A^T              y = x W^T + b + scale low B^T
    backward    d_low = scale dy B             dx = dy W + drop(d_low A)
                dA = d_low^T drop(x)           dB = scale dy^T low              dW = dy^T x, if W is trained

dx needs W, so autograd would keep every dequantised matrix until backward, and the model would be 16 bits again.
Here backward dequantises W anew. That is what makes QLoRA small. It keeps only x (for dA), `low` (for dB), and
dropout's mask if there is one.

Forward comes in two stages: `FusedLinears.forward` finds b + scale low B^T, and `_add_base_outputs` adds x W^T to it.
`FusedLinears.backward` is the backward of both.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minitune.layers import fp8_linear
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight

MOST_JOINED_WEIGHTS = 2**27  # larger matrices keep a GPU busy one at a time, so joining them only costs memory


def fused_linears(x: Tensor, linears: Sequence[Linear], adapters: Sequence[LoRA | None]) -> Sequence[Tensor]:
    """x: [tokens, inputs] -> [tokens, outputs] for each layer."""
    parameters: list[Tensor | None] = []  # W, b, A and B of each layer, so that autograd knows where gradients go
    for linear, lora in zip(linears, adapters, strict=True):
        parameters += [linear.weight if isinstance(linear.weight, Tensor) else None, linear.bias]
        parameters += [None, None] if lora is None else [lora.A, lora.B]
    y = FusedLinears.apply(x, linears, adapters, *parameters)

    # Why is x W^T not inside `forward`? When PyTorch recomputes a block, it stops as soon as the last tensor that
    # backward reads has been saved again. In this order, that is before the block's last big matmul, which is skipped.
    # Adding to y in place is safe, since nothing has saved y yet.
    with torch.no_grad():
        _add_base_outputs(y, x, linears)
    return _split(y, linears)


class FusedLinears(torch.autograd.Function):
    """The layers as one node of autograd's graph. Their outputs lie side by side in one tensor."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, linears: Sequence[Linear], adapters: Sequence[LoRA | None], *parameters: Tensor | None
    ) -> Tensor:
        """b + scale low B^T: all but the base matmul."""
        outputs = x.new_empty(len(x), sum(linear.outputs for linear in linears))
        keep_masks: list[Tensor | None] = []
        lows: list[Tensor | None] = []
        for linear, lora, y in zip(linears, adapters, _split(outputs, linears), strict=True):
            keep = low = None
            if lora is None:
                y.zero_()
            else:
                keep = lora.keep_mask(x)
                low = lora.drop(x, keep) @ lora.A.to(x.dtype).T
                y.addmm_(low, lora.B.to(x.dtype).T, beta=0, alpha=lora.scale)
            if linear.bias is not None:
                y += linear.bias.to(x.dtype)
            keep_masks.append(keep)
            lows.append(low)

        # Backward needs the weights again. Keeping the layers, with their packed bytes, instead of the
        # dense matrices is what keeps a 4-bit model 4-bit during training.
        ctx.linears = linears
        ctx.adapters = adapters
        trains_anything = any(ctx.needs_input_grad[3:])  # the parameters come after x, linears and adapters
        ctx.save_for_backward(x if trains_anything else None, *keep_masks, *lows)
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        keep_masks = saved[: len(ctx.linears)]
        lows = saved[len(ctx.linears) :]
        needs_dx = ctx.needs_input_grad[0]  # false in the first block's q, k and v: nothing before them is trained
        is_trained = ctx.needs_input_grad[3:]  # W, b, A and B of the first layer, then of the second, and so on

        dx = None  # every layer read x, so each adds to its gradient
        gradients = []
        for i, dy in enumerate(_split(d_outputs, ctx.linears)):
            linear, lora, keep, low = ctx.linears[i], ctx.adapters[i], keep_masks[i], lows[i]
            train_weight, train_bias, train_a, train_b = is_trained[4 * i : 4 * i + 4]

            # Through the base layer.
            base_gradients = fp8_linear.gradients if linear.fp8 else _base_gradients
            dx, d_weight = base_gradients(dy, x if train_weight else None, linear, dx, needs_dx)
            d_bias = dy.sum(0, dtype=torch.float32) if train_bias else None

            # Through the adapter.
            d_a = d_b = None
            if lora is not None:
                d_low = lora.scale * (dy @ lora.B.to(dy.dtype))
                d_a = d_low.T @ lora.drop(x, keep) if train_a else None
                d_b = lora.scale * (dy.T @ low) if train_b else None
                if dx is not None and keep is None:
                    dx.addmm_(d_low, lora.A.to(dy.dtype))
                elif dx is not None:
                    dx += lora.drop(d_low @ lora.A.to(dy.dtype), keep)
            gradients += [d_weight, d_bias, d_a, d_b]
        return dx, None, None, *gradients


def _add_base_outputs(outputs: Tensor, x: Tensor, linears: Sequence[Linear]) -> None:
    """y += x W^T, for each layer."""
    packed = [linear.weight for linear in linears if isinstance(linear.weight, NF4Weight)]
    n_outputs, n_inputs = outputs.shape[1], x.shape[1]
    if linears[0].fp8:
        fp8_linear.add_outputs(_split(outputs, linears), x, linears)
    elif len(packed) == len(linears) and n_outputs * n_inputs <= MOST_JOINED_WEIGHTS:
        # NF4 weights have to be written out anyway, so they share one buffer and one matmul.
        joined = x.new_empty(n_outputs, n_inputs)
        for weight, part in zip(packed, joined.split([linear.outputs for linear in linears]), strict=True):
            weight.dequantize_into(part, linears[0].backend)
        outputs.addmm_(x, joined.T)
    else:
        for linear, y in zip(linears, _split(outputs, linears), strict=True):
            y.addmm_(x, linear.matrix(x.dtype).T)


def _base_gradients(
    dy: Tensor, x: Tensor | None, linear: Linear, dx: Tensor | None, needs_dx: bool
) -> tuple[Tensor | None, Tensor | None]:
    """dx + dy W if `needs_dx`, and dW if `x` is given."""
    if needs_dx and dx is None:
        dx = dy @ linear.matrix(dy.dtype)
    elif dx is not None:
        dx.addmm_(dy, linear.matrix(dy.dtype))
    d_weight = None if x is None else dy.T @ x
    return dx, d_weight


def _split(outputs: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
    """Each layer's own columns."""
    if len(linears) == 1:
        return [outputs]
    return outputs.split([linear.outputs for linear in linears], dim=1)
