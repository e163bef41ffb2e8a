"""How a model calls its linear layers: `q, k, v = project(x, [q_proj, k_proj, v_proj])`.

Layers that read the same input come in one call, so that the fused form can share work among them.
"""

from collections.abc import Sequence

from torch import Tensor

from minitune.layers.dora import DoRA
from minitune.layers.fused_linear import fused_linears
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA


def project(x: Tensor, linears: Sequence[Linear]) -> Sequence[Tensor]:
    """`[linear(x) for linear in linears]`, by the fastest way that is known to give the same."""
    folded: Sequence[Tensor] | None = linears[0].copies and linears[0].copies.project(x, linears)
    if folded:  # only while generating
        return folded
    backend = linears[0].backend
    adapters = [linear.adapter for linear in linears]

    # The fused form computes what `Linear` and `LoRA` do. A subclass may do anything else.
    can_fuse_linears = backend.fuses("linear") and all(type(linear) is Linear for linear in linears)
    can_fuse_adapters = backend.fuses("lora") and all(lora is None or type(lora) is LoRA for lora in adapters)

    if can_fuse_linears and can_fuse_adapters:
        return fused_linears(x, linears, adapters)
    if can_fuse_linears or linears[0].fp8:  # DoRA or an edited adapter still leaves the 4-bit weights 4-bit
        outputs = fused_linears(x, linears, [None] * len(linears))
        return [_adapted(y, x, lora) for y, lora in zip(outputs, adapters, strict=True)]
    return [linear(x) for linear in linears]


def _adapted(y: Tensor, x: Tensor, lora: LoRA | None) -> Tensor:
    if isinstance(lora, DoRA):  # it rescales y, which it would otherwise find a second time
        return y + lora(x, y)
    return y if lora is None else y + lora(x)
