"""Decide, on the meta device, what each weight will be: trained in fp32, frozen, or frozen in 4 bits.

`ModelSource.build` calls `add_lora`, which freezes, and then `set_storage`, which quantises what is frozen.
Nothing here needs the weights, so a misspelt target is an error before anything is downloaded.
"""

from collections.abc import Iterable, Sequence

from torch import nn

from minitune.errors import UserError, notice, suggest
from minitune.layers.lora import LoRA
from minitune.layers.nf4 import NF4Weight
from minitune.models.decoder import Decoder


def add_lora(
    model: Decoder, rank: int, alpha: float, dropout: float, targets: str | Sequence[str], also_train: Sequence[str]
) -> None:
    """Freeze the model but for the modules in `also_train`, and give adapters to the `targets`."""
    model.requires_grad_(False)
    _unfreeze(model, also_train)
    linears = model.linears()
    frozen = [name for name, linear in linears.items() if not any(p.requires_grad for p in linear.parameters())]
    chosen = frozen if targets == "all" else _check_targets(model, targets, frozen)
    if not chosen:
        raise UserError("lora.targets: no layer is left for an adapter. Name some, or set train.method=full.")
    for name in chosen:
        linear = linears[name]
        linear.lora = LoRA(linear.inputs, linear.outputs, rank, alpha, dropout)


def set_storage(model: Decoder, nf4: bool, fp8: bool = False) -> None:
    """Frozen weights take the activations' type, or NF4. Trained ones stay fp32, where small updates survive."""
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(model.dtype)
    for linear in model.linears().values():
        linear.fp8 = fp8
        if nf4 and isinstance(linear.weight, nn.Parameter) and not linear.weight.requires_grad:
            shape = linear.weight.shape
            del linear.weight  # a module cannot take the place of a registered parameter
            linear.weight = NF4Weight.placeholder(shape)


def _check_targets(model: Decoder, targets: Sequence[str], frozen: list[str]) -> list[str]:
    """The names of the layers that `lora.targets` means."""
    for target in targets:
        if target in ("lm_head", model.names.embedding):
            raise UserError(f"lora.targets: {target} takes no adapter. To train it, move it to lora.also_train.")
    chosen = _matching("lora.targets", targets, model.linears())
    trained_in_full = [name for name in chosen if name not in frozen]
    if trained_in_full:
        raise UserError(f"lora.targets: {trained_in_full[0]} is in lora.also_train too. Take it out of one of them.")
    return chosen


def _unfreeze(model: Decoder, patterns: Sequence[str]) -> None:
    modules = {name: module for name, module in model.named_modules() if name}
    if model.spec.tied:
        modules["lm_head"] = model.embedding
    for name in _matching("lora.also_train", patterns, modules):
        modules[name].requires_grad_(True)
    if model.spec.tied and model.head.requires_grad:
        notice("lora.also_train: this model's embedding and head are one matrix, so both are trained.")


def matches(name: str, *patterns: str) -> bool:
    """As in PEFT, a pattern is a module's whole name or its last parts: `q_proj`, `layers.0.mlp`."""
    return f".{name}".endswith(tuple(f".{pattern}" for pattern in patterns))


def _matching(key: str, patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    names = list(names)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            last_parts = [name.rpartition(".")[2] for name in names]
            hint = suggest(pattern, [part for part in last_parts if not part.isdigit()])
            raise UserError(f"{key}: {pattern} matches nothing in this model. {hint}")
    return [name for name in names if matches(name, *patterns)]
