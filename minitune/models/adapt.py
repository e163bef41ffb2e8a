"""Decide, on the meta device, what each weight will be: trained in fp32, frozen, or frozen in 4 bits.

`ModelSource.build` calls `add_lora`, which freezes, and then `set_storage`, which quantises what is frozen.
Nothing here needs the weights, so a misspelt target is an error before anything is downloaded.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from minitune.errors import UserError, logger, suggest
from minitune.layers.dora import DoRA
from minitune.layers.experts import grouped_projections, without_routers
from minitune.layers.flat_nf4 import FlatNF4
from minitune.layers.head import EmbeddingLoRA, Head, HeadLoRA, TokenLoRA
from minitune.layers.linear import Linear
from minitune.layers.lora import LoRA
from minitune.models.decoder import Decoder
from minitune.models.vision import TOWER
from minitune.ops.edits import is_edited
from minitune.ops.mxfp4 import MXFP4_BLOCK
from minitune.ops.nf4 import BLOCK, NF4Weight

JOINED = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}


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
        if isinstance(lora, DoRA | TokenLoRA) and is_edited("lora"):
            raise UserError(
                "the reference code of lora has been edited, which has no effect on DoRA, or on an adapter of the "
                "embedding or the head. Undo the edit, or use plain LoRA."
            )
        module.lora = lora


def _make_adapter(module: nn.Module, size: AdapterSize, dropout: float, dora: bool) -> LoRA:
    if isinstance(module, nn.Embedding):
        return EmbeddingLoRA(module.num_embeddings, module.embedding_dim, *size, dropout, dora)
    if isinstance(module, Head):
        vocab, hidden = module.matrix.shape
        return HeadLoRA(hidden, vocab, *size, dropout, dora)
    assert isinstance(module, Linear)
    return DoRA(module, *size, dropout) if dora else LoRA(module.inputs, module.outputs, *size, dropout)


def set_storage(model: Decoder, nf4: bool, fp8: bool = False, mxfp4: bool = False) -> None:
    """Frozen weights take the activations' type, or NF4. Trained ones stay fp32, where small updates survive.

    With `mxfp4`, the routed experts come in 4 bits of their own, and keep those.
    """
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(model.dtype)
    linears = {name: linear for name, linear in without_routers(model.linears()).items() if not TOWER.match(name)}
    for linear in linears.values():
        linear.fp8 = fp8
    projections = grouped_projections(model) if nf4 or mxfp4 else []
    stacked = {linear for projection in projections for linear in projection.linears}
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
        logger.warning("lora.also_train: this model's embedding and head are one matrix, so both are trained.")


# Which layers the names in `lora.targets` and `lora.also_train` mean.


def choose_layers(model: Decoder, targets: str | Sequence[str]) -> list[str]:
    """The names of the layers that `lora.targets` means."""
    if targets == "all":
        return [name for name, linear in without_routers(model.linears()).items() if not _is_trained(linear)]
    for target in targets:
        if target in ("lm_head", model.names.embedding):
            raise UserError(f"lora.targets: {target} takes no adapter. To train it, move it to lora.also_train.")
    in_tower = [name for name in model.linears() if TOWER.match(name)]  # model.train_vision asks for all of those
    in_decoder = [name for name in model.linears() if not TOWER.match(name)]
    return matching("lora.targets", with_joined_names(targets, in_decoder), in_decoder) + in_tower


def check_layers(model: Decoder, names: list[str], modules: Mapping[str, nn.Module]) -> None:
    if not names:
        raise UserError("lora.targets: no layer is left for an adapter. Name some, or set train.method=full.")
    adaptable = {*model.linears(), *model.token_matrices()}
    for name in names:
        if name not in adaptable:
            raise UserError(f"lora.targets: {name} matches nothing in this model that takes an adapter.")
        if _is_trained(modules[name]):
            raise UserError(f"lora.targets: {name} is in lora.also_train too. Take it out of one of them.")


def matches(name: str, *patterns: str) -> bool:
    """As in PEFT, a pattern is a module's whole name or its last parts: `q_proj`, `layers.0.mlp`."""
    return f".{name}".endswith(tuple(f".{pattern}" for pattern in patterns))


def matching(key: str, patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    names = list(names)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            last_parts = [name.rpartition(".")[2] for name in names]
            hint = suggest(pattern, [part for part in last_parts if not part.isdigit()])
            raise UserError(f"{key}: {pattern} matches nothing in this model. {hint}")
    return [name for name in names if matches(name, *patterns)]


def with_joined_names(targets: Sequence[str], layers: Iterable[str]) -> list[str]:
    """Some families keep several of the usual layers as one matrix. Naming all of its parts names it."""
    present = {name.rpartition(".")[2] for name in layers}
    names = list(targets)
    for joined, parts in JOINED.items():
        if joined in present and parts <= set(targets):
            names = [name for name in names if name not in parts - present] + [joined]
    return names


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
