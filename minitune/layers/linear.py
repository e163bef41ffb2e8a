"""The linear layer: a dense or NF4 weight, perhaps a bias, perhaps a LoRA adapter.

Models call `project(x, [q_proj, k_proj, v_proj])` for the layers that read the same input. Its backward
is written by hand, for each layer:

    low = drop(x) A^T                    y = x W^T + b + scale low B^T
    d_low = scale dy B                   dx = dy W + drop(d_low A)
    dA = d_low^T drop(x)                 dB = scale dy^T low             dW = dy^T x, if W is trained

With `fp8`, the three matmuls that have W or dW in them run in 8 bits. The adapter's never do.

`Linear.forward` is the same layer for ordinary autograd, and is what `train.kernels: plain` runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.ops import fp8
from minitune.ops.backend import Backend

FUSED_WEIGHTS = 2**27  # past this, each matrix fills a GPU alone, and one buffer for all would only cost memory


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, backend: Backend) -> None:
        super().__init__()
        self.inputs, self.outputs, self.backend = inputs, outputs, backend
        self.weight: nn.Parameter | NF4Weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.lora: LoRA | None = None
        self.fp8 = False

    @property
    def adapter(self) -> LoRA | None:
        return self.lora if self.lora is not None and self.lora.enabled else None

    def matrix(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.weight, NF4Weight):
            return self.weight.dequantize(dtype, self.backend)
        return self.weight.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.matrix(x.dtype), None if self.bias is None else self.bias.to(x.dtype))
        return y if self.adapter is None else y + self.adapter(x)


def project(x: Tensor, linears: Sequence[Linear]) -> tuple[Tensor, ...]:
    """x: [tokens, inputs] -> [tokens, outputs] for each layer."""
    if linears[0].backend.plain and not linears[0].fp8:  # autograd has no backward for an FP8 matmul
        return tuple(linear(x) for linear in linears)
    tensors: list[Tensor | None] = []  # passed only so that autograd knows where the gradients go
    for linear in linears:
        tensors += [linear.weight if isinstance(linear.weight, Tensor) else None, linear.bias]
        tensors += [None, None] if linear.adapter is None else [linear.adapter.A, linear.adapter.B]
    y = _Project.apply(x, linears, *tensors)
    # The big matmul comes after everything is saved for backward. Recomputing a block stops as soon as that is
    # so, and never runs the block's last one, whose result backward does not read.
    with torch.no_grad():
        _add_base_outputs(y, x, linears)
    return tuple(_apart(y, linears))


def _apart(y: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
    return y.split([linear.outputs for linear in linears], dim=1) if len(linears) > 1 else [y]


def _add_base_outputs(y: Tensor, x: Tensor, linears: Sequence[Linear]) -> None:
    """y += x W^T. NF4 weights have to be written out anyway, so they share a buffer and a matmul."""
    backend, packed = linears[0].backend, [linear.weight for linear in linears if isinstance(linear.weight, NF4Weight)]
    if linears[0].fp8:
        x8 = fp8.cast(x, fp8.VALUES, backend)
        for linear, part in zip(linears, _apart(y, linears), strict=True):
            part += fp8.matmul(x8, fp8.cast(linear.matrix(x.dtype), fp8.VALUES, backend), x.dtype)
    elif len(packed) == len(linears) and y.shape[1] * x.shape[1] <= FUSED_WEIGHTS:
        buffer = x.new_empty(y.shape[1], x.shape[1])
        for weight, rows in zip(packed, buffer.split([linear.outputs for linear in linears]), strict=True):
            weight.dequantize_into(rows, backend)
        y.addmm_(x, buffer.T)
    else:
        for linear, part in zip(linears, _apart(y, linears), strict=True):
            part.addmm_(x, linear.matrix(x.dtype).T)


def _base_gradients(
    dy: Tensor, x: Tensor | None, linear: Linear, dx: Tensor | None, needs_dx: bool
) -> tuple[Tensor | None, Tensor | None]:
    """dx plus dy W, if it is needed, and dy^T x, if x is given."""
    if not linear.fp8:
        if needs_dx:
            dx = dy @ linear.matrix(dy.dtype) if dx is None else dx.addmm_(dy, linear.matrix(dy.dtype))
        return dx, None if x is None else dy.T @ x
    backend, scale = linear.backend, None
    if needs_dx:
        dy8 = fp8.cast(dy, fp8.GRADIENTS, backend)
        part, scale = fp8.matmul(dy8, fp8.cast(linear.matrix(dy.dtype).T, fp8.VALUES, backend), dy.dtype), dy8.scale
        dx = part if dx is None else dx.add_(part)
    if x is None:
        return dx, None
    return dx, fp8.matmul(fp8.cast(dy.T, fp8.GRADIENTS, backend, scale), fp8.cast(x.T, fp8.VALUES, backend), dy.dtype)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linears: Sequence[Linear], *_: Tensor | None) -> Tensor:
        """All but x W^T, with the layers' outputs side by side."""
        y, saved = x.new_empty(len(x), sum(linear.outputs for linear in linears)), []
        for linear, part in zip(linears, _apart(y, linears), strict=True):
            keep = low = None
            if (lora := linear.adapter) is None:
                part.zero_()
            else:
                keep = lora.keep_mask(x)
                low = lora.drop(x, keep) @ lora.A.to(x.dtype).T
                part.addmm_(low, lora.B.to(x.dtype).T, beta=0, alpha=lora.scale)
            if linear.bias is not None:
                part += linear.bias.to(x.dtype)
            saved += [keep, low]
        # Backward needs the weights again. Keeping the layers, with their packed bytes, instead of the
        # dense matrices is what keeps a 4-bit model 4-bit during training.
        ctx.linears = linears
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        dx, gradients = None, []
        for i, (linear, dy) in enumerate(zip(ctx.linears, _apart(d_outputs, ctx.linears), strict=True)):
            keep, low = saved[2 * i : 2 * i + 2]
            train_weight, train_bias, train_a, train_b = ctx.needs_input_grad[2 + 4 * i : 6 + 4 * i]
            lora = linear.lora
            d_low = None if low is None else lora.scale * (dy @ lora.B.to(dy.dtype))
            dx, d_weight = _base_gradients(dy, x if train_weight else None, linear, dx, ctx.needs_input_grad[0])
            gradients += [
                d_weight,
                dy.sum(0, dtype=torch.float32) if train_bias else None,
                d_low.T @ lora.drop(x, keep) if d_low is not None and train_a else None,
                lora.scale * (dy.T @ low) if train_b else None,
            ]
            if dx is not None:  # the first trained layer has none: backward ends there
                if d_low is not None and keep is None:
                    dx.addmm_(d_low, lora.A.to(dy.dtype))
                elif d_low is not None:
                    dx += lora.drop(d_low @ lora.A.to(dy.dtype), keep)
        return dx, None, *gradients
