"""The checks of grouped experts: whether they compute what the loop does on this device, and after an edit to `MLP`."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from minitune.checks import edits
from minitune.checks.patches import find_patches
from minitune.layers import gate_up_mlp
from minitune.layers.experts import RoutedExperts
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.layers.stacks import stack_windows
from minitune.models import block
from minitune.ops.backend import GROUPED, Backend
from minitune.ops.mxfp4 import as_nf4_parts

CPU = torch.device("cpu")
ROWS_OF_EXPERTS = (0, 137, 1, 0, 22, 0)  # some have none, and no group ends at a round number


def mlp_is_edited(backend: Backend, joined: bool = False) -> bool:
    """The grouped form never calls an expert's `forward`, so it would miss a change to it."""
    module, name = (gate_up_mlp, "GateUpMLP") if joined else (block, "MLP")
    if any(patch.module == module.__name__ and patch.owner in (None, name) for patch in find_patches()):
        return True
    loop = Backend(edited=backend.edited)
    grouped = replace(loop, fast=frozenset([GROUPED]))
    try:
        with edits._exact_on_cpu():
            for magnitude in edits.MAGNITUDES:
                layers = (_layer(way, 16, 24, joined=joined) for way in (grouped, loop))
                found, expected = (_run(layer, torch.float32, magnitude) for layer in layers)
                if not all(map(edits._is_close, found, expected)):
                    return True
    except Exception:  # an edit may assume a real model's sizes or attributes
        return True
    return False


def grouped_case(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """For the self-test. The weights are trained, and so are adapters whose rank needs padding."""
    experts = _layer(backend, 256, 192, rank=4).to(device)
    return _run(experts, dtype)


def nf4_stack_case(backend: Backend, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """For the self-test: all of each matrix, then some rows, then some columns. In NF4, and in MXFP4."""
    generator = torch.Generator().manual_seed(0)
    dense = [size * torch.randn(128, 192, generator=generator) for size in (1, 2, 3)]
    matrices = [FlatNF4.of(NF4Weight.quantize(matrix)).to(device) for matrix in dense]
    rows, columns = slice(0, 128), slice(0, 192)
    windows = [(rows, columns), (slice(64, 128), columns), (rows, slice(64, 192))]
    codes = torch.randint(256, (3, 128, 6, 17), generator=generator, dtype=torch.uint8)
    parts = [as_nf4_parts(matrix[..., :16], 124 + matrix[..., 16] % 6) for matrix in codes]
    mxfp4 = [FlatNF4.of(NF4Weight(one, dense[0].shape)).to(device) for one in parts]
    stacks = [*stack_windows(matrices, windows, dtype, backend), *stack_windows(mxfp4, windows, dtype, backend)]
    return [x.float() for x in (*stacks, mxfp4[0].dequantize(dtype, backend))]


def _layer(backend: Backend, hidden: int, ffn: int, rank: int = 0, joined: bool = False) -> RoutedExperts:
    """With the same random weights for every backend."""
    generator = torch.Generator().manual_seed(0)
    kind = gate_up_mlp.GateUpMLP if joined else block.MLP
    experts = RoutedExperts(kind(hidden, ffn, joined, backend) for _ in ROWS_OF_EXPERTS)
    for linear in [module for module in experts.modules() if isinstance(module, Linear) and rank]:
        linear.lora = LoRA(linear.inputs, linear.outputs, rank, 2 * rank, 0.0).to_empty(device=CPU)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5, generator=generator)
    return experts


def _run(experts: RoutedExperts, dtype: torch.dtype, magnitude: float = 1.0) -> list[Tensor]:
    """The output, the input's gradient, and each parameter's gradient over all the experts."""
    generator = torch.Generator().manual_seed(1)
    hidden = experts.get_parameter("0.down_proj.weight").shape[0]
    device = next(experts.parameters()).device
    chosen = torch.repeat_interleave(torch.tensor(ROWS_OF_EXPERTS)).flip(0)[:, None].to(device)
    x, dy = torch.randn(2, len(chosen), hidden, generator=generator).to(device, dtype)
    x = (magnitude * x).requires_grad_()

    y = experts(x, chosen, torch.ones(chosen.shape, device=device))
    dx, *gradients = torch.autograd.grad(y, [x, *experts.parameters()], dy)
    per_expert = len(gradients) // len(experts)
    return [y.detach().float(), dx.float(), *(torch.stack(gradients[i::per_expert]) for i in range(per_expert))]
