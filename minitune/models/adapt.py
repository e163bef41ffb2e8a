"""Decide, on the meta device, what each weight will be: trained in fp32, frozen, or frozen in 4 bits.

`ModelSource.build` calls `add_lora`, which freezes, and then `set_storage`, which quantises what is frozen.
Nothing here needs the weights, so a misspelt target is an error before anything is downloaded.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from minitune.errors import notice
from minitune.layers.dora import DoRA
from minitune.layers.experts import linears_to_stack
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.layers.router import without_routers
from minitune.layers.token_lora import EmbeddingLoRA, HeadLoRA
from minitune.models.decoder import Decoder
from minitune.models.targets import check_layers, choose_layers, matching
from minitune.ops.mxfp4 import MXFP4_BLOCK
from minitune.ops.nf4 import BLOCK


class AdapterSize(NamedTuple):
    """Of one layer's adapter."""

    rank: int
    alpha: float


def add_lora(
    model: Decoder,
    rank: int,
    alpha: float,
    dropout: float,
    targets: str | Sequence[str],
    also_train: Sequence[str],
    rslora: bool = False,
    dora: bool = False,
    sizes: Mapping[str, AdapterSize] | None = None,
) -> None:
    """Freeze the model but for the modules in `also_train`, and give adapters to the `targets`.

    A stored adapter brings `sizes` instead: each layer's own, and the embedding and the head may be among them.
    """
    model.requires_grad_(False)
    _unfreeze(model, also_train)
    if sizes is None:
        sizes = dict.fromkeys(choose_layers(model, targets), AdapterSize(rank, alpha))
    modules = dict(model.named_modules())
    check_layers(model, list(sizes), modules)

    model.rslora = rslora
    for name, size in sizes.items():
        module = modules[name]
        lora = _make_adapter(module, size, dropout, dora)
        if rslora:  # alpha / sqrt(rank), with which a higher rank does not learn more slowly (Kalajdzievski, 2023)
            lora.scale *= size.rank**0.5
        module.lora = lora


def _make_adapter(module: nn.Module, size: AdapterSize, dropout: float, dora: bool) -> LoRA:
    if isinstance(module, nn.Embedding):
        return EmbeddingLoRA(module.num_embeddings, module.embedding_dim, *size, dropout, dora)
    if isinstance(module, nn.Linear):
        return HeadLoRA(module.in_features, module.out_features, *size, dropout, dora)
    assert isinstance(module, Linear)
    return DoRA(module, *size, dropout) if dora else LoRA(module.inputs, module.outputs, *size, dropout)


def set_storage(model: Decoder, nf4: bool, fp8: bool = False, mxfp4: bool = False) -> None:
    """Frozen weights take the activations' type, or NF4. Trained ones stay fp32, where small updates survive.

    With `mxfp4`, the routed experts come in 4 bits of their own, and keep those.
    """
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(model.dtype)
    linears = without_routers(model.linears())
    for linear in linears.values():
        linear.fp8 = fp8
    stacked = linears_to_stack(model) if nf4 or mxfp4 else set()
    for name, linear in linears.items():
        is_mxfp4 = mxfp4 and ".experts." in name
        if (nf4 or is_mxfp4) and isinstance(linear.weight, nn.Parameter) and not linear.weight.requires_grad:
            shape = linear.weight.shape
            del linear.weight  # a module cannot take the place of a registered parameter
            kind = FlatNF4 if linear in stacked else NF4Weight
            linear.weight = kind.placeholder(shape, MXFP4_BLOCK if is_mxfp4 else BLOCK)


def _unfreeze(model: Decoder, patterns: Sequence[str]) -> None:
    modules = {name: module for name, module in model.named_modules() if name}
    if model.spec.tied:
        modules["lm_head"] = model.embedding
    for name in matching("lora.also_train", patterns, modules):
        modules[name].requires_grad_(True)
    if model.spec.tied and model.head.requires_grad:
        notice("lora.also_train: this model's embedding and head are one matrix, so both are trained.")
