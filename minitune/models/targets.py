"""Which of a model's layers the names in `lora.targets` and `lora.also_train` mean."""

from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from minitune.errors import UserError, suggest
from minitune.layers.router import without_routers
from minitune.models.decoder import Decoder

JOINED = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}


def choose_layers(model: Decoder, targets: str | Sequence[str]) -> list[str]:
    """The names of the layers that `lora.targets` means."""
    if targets == "all":
        return [name for name, linear in without_routers(model.linears()).items() if not _is_trained(linear)]
    for target in targets:
        if target in ("lm_head", model.names.embedding):
            raise UserError(f"lora.targets: {target} takes no adapter. To train it, move it to lora.also_train.")
    return matching("lora.targets", with_joined_names(targets, model.linears()), model.linears())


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
