"""The usual `lora.targets` name layers that some families keep as one matrix. Naming all of its parts names it."""

from collections.abc import Iterable, Sequence

JOINED = {"qkv_proj": {"q_proj", "k_proj", "v_proj"}, "gate_up_proj": {"gate_proj", "up_proj"}}


def with_joined_names(targets: Sequence[str], layers: Iterable[str]) -> list[str]:
    """`layers` are the model's. A part that it has only within a joined matrix is no longer named."""
    present = {name.rpartition(".")[2] for name in layers}
    names = list(targets)
    for joined, parts in JOINED.items():
        if joined in present and parts <= set(targets):
            names = [name for name in names if name not in parts - present] + [joined]
    return names
