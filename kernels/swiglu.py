"""SwiGLU, with no intermediate tensor. The maths and the twins are in minitune/ops/swiglu.py."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import adjacent_columns, tile_rows, tile_shape


@triton.jit
def _forward(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, cols = tile_rows(tl.program_id(0), ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < n_rows) & (cols < WIDTH)
    gate = tl.load(gate_ptr + rows * gate_stride + cols, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + cols, mask=inside, other=0.0).to(tl.float32)
    tl.store(y_ptr + rows * WIDTH + cols, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _backward(
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    d_up_ptr: tl.tensor,
    dy_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, cols = tile_rows(tl.program_id(0), ROWS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < n_rows) & (cols < WIDTH)
    dy = tl.load(dy_ptr + rows * dy_stride + cols, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + rows * gate_stride + cols, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + cols, mask=inside, other=0.0).to(tl.float32)
    s = tl.sigmoid(gate)
    tl.store(d_gate_ptr + rows * WIDTH + cols, dy * up * s * (1 + gate * (1 - s)), mask=inside)
    tl.store(d_up_ptr + rows * WIDTH + cols, dy * gate * s, mask=inside)


def _launch(kernel: triton.KernelInterface, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    inputs, (n_rows, width) = [adjacent_columns(x) for x in inputs], inputs[0].shape
    rows, block = tile_shape(min(width, 512))
    kernel[(triton.cdiv(n_rows, rows), triton.cdiv(width, block))](
        *inputs, *outputs, *(x.stride(0) for x in inputs), n_rows, width, rows, block, num_warps=8
    )


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    y = gate.new_empty(gate.shape)
    _launch(_forward, [gate, up], [y])
    return y


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch(_backward, [dy, gate, up], [d_gate, d_up])
    return d_gate, d_up
