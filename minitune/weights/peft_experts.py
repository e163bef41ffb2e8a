"""PEFT's adapters on stacked experts. It keeps one A and one B for a projection of all E experts:

    A   [E x rank, inputs]      expert e has the rows from e x rank on
    B   [outputs, rank x E]     expert e has every E-th column from e

Both are named after the experts' module, and not after the projection. Where both projections are adapted, one wrapper
is around the other: `experts.base_layer.lora_A` is gate_up_proj's, and `experts.lora_A` is down_proj's.

Where a model's gate and up are apart, their adapters are saved apart, and PEFT joins them into one of twice the rank.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minitune.io.hub import ModelFiles
from minitune.layers.experts import RoutedExperts
from minitune.layers.lora import LoRA
from minitune.layers.stacked_lora import StackedLoRA
from minitune.models.adapt import matches
from minitune.models.decoder import Decoder
from minitune.weights.peft_format import ADAPTER_FILES, PEFT_PREFIX, peft_name
from minitune.weights.shards import Shards
from minitune.weights.write import LazyTensors

GATE_UP = "gate_up_proj"
DOWN = "down_proj"
STACKED = re.compile(r"(?P<experts>.*\.experts)(?P<inner>\.base_layer)?\.lora_A\.weight")

SPLIT = re.compile(r"(?P<experts>.*\.experts)\.[0-9]+\.(?P<part>gate|up|down)_proj")


def stacked_parameter(layer: str) -> tuple[str, int] | None:
    """For one expert's gate, up or down: what PEFT makes it a part of, and how many times its rank that has."""
    found = SPLIT.fullmatch(layer)
    if found is None:
        return None
    return (f"{found['experts']}.{DOWN}", 1) if found["part"] == "down" else (f"{found['experts']}.{GATE_UP}", 2)


# Reading.


class Cut(NamedTuple):
    """One expert's A or B, within a stacked one."""

    key: str
    rows: slice
    columns: slice
    parameter: str  # the stacked one that it adapts, which is what `rank_pattern` names


class AdapterShards(Shards):
    """An adapter's file. Once it is `unstack`ed, it seems to have an A and a B for each expert."""

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files, ADAPTER_FILES)
        self.cuts: dict[str, Cut] = {}

    @property
    def keys(self) -> list[str]:
        stacked = {cut.key for cut in self.cuts.values()}
        return [key for key in (*self.shard_of, *self.cuts) if key not in stacked]

    def unstack(self, targets: Sequence[str], rank_of: Callable[[str], int], joins_gate_and_up: bool) -> None:
        """`targets` are the config's `target_parameters`. What does not fit stays stacked, and is refused later."""
        for a_key in self.shard_of:
            found = STACKED.fullmatch(a_key)
            b_key = a_key.replace(".lora_A.", ".lora_B.")
            if found is None or b_key not in self or len(self.shape(a_key)) != 2 or len(self.shape(b_key)) != 2:
                continue
            experts = found["experts"].removeprefix(PEFT_PREFIX)
            is_alone = f"{found['experts']}.base_layer.lora_A.weight" not in self
            is_gate_up = matches(f"{experts}.{GATE_UP}", *targets) if is_alone else found["inner"]
            projection = GATE_UP if is_gate_up else DOWN

            # Where the model's gate and up are apart, each gets all of A, and its half of B.
            half = self.shape(b_key)[0] // 2
            parts = {projection: slice(None)}
            if projection == GATE_UP and not joins_gate_and_up:
                parts = {"gate_proj": slice(half), "up_proj": slice(half, None)}

            parameter = f"{experts}.{projection}"
            rank = rank_of(parameter)
            n_experts = self.shape(a_key)[0] // rank
            for e in range(n_experts):
                for part, rows in parts.items():
                    layer = f"{found['experts']}.{e}.{part}"
                    a_rows = slice(e * rank, (e + 1) * rank)
                    self.cuts[f"{layer}.lora_A.weight"] = Cut(a_key, a_rows, slice(None), parameter)
                    self.cuts[f"{layer}.lora_B.weight"] = Cut(b_key, rows, slice(e, None, n_experts), parameter)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.cuts:
            return super().shape(name)
        cut = self.cuts[name]
        n_rows, n_columns = super().shape(cut.key)
        return len(range(n_rows)[cut.rows]), len(range(n_columns)[cut.columns])

    def read(self, name: str) -> Tensor:
        if name not in self.cuts:
            return super().read(name)
        cut = self.cuts[name]
        return super().read(cut.key)[cut.rows, cut.columns].contiguous()


# Writing.


def stackable_layers(model: Decoder) -> dict[str, list[str]]:
    """For each stacked parameter whose experts all have a plain LoRA of one size: those experts' layers."""
    gate_and_up = [GATE_UP] if model.spec.joins_gate_and_up else ["gate_proj", "up_proj"]
    loras = model.loras()
    found = {}
    for name, experts in model.named_modules():
        if not isinstance(experts, RoutedExperts):
            continue
        for projection, parts in ((GATE_UP, gate_and_up), (DOWN, [DOWN])):
            layers = [f"{name}.{e}.{part}" for e in range(len(experts)) for part in parts]
            if all(type(loras.get(layer)) in (LoRA, StackedLoRA) for layer in layers):
                sizes = {(loras[layer].stored_rank, loras[layer].alpha) for layer in layers}
                if len(sizes) == 1:
                    found[f"{name}.{projection}"] = layers
    return found


def stacked(tensors: LazyTensors, stackable: Mapping[str, list[str]]) -> LazyTensors:
    """`tensors` are under PEFT's names, but with an A and a B for each expert."""
    slots = dict(tensors.slots)
    sources = {}
    for parameter, layers in stackable.items():
        experts, _, projection = parameter.rpartition(".")
        is_inner = projection == GATE_UP and f"{experts}.{DOWN}" in stackable
        for part in "AB":
            key = peft_name(f"{experts}.base_layer" if is_inner else experts, part, is_embedding=False)
            sources[key] = [peft_name(layer, part, is_embedding=False) for layer in layers]
            slots[key] = _stack(key, [slots.pop(name) for name in sources[key]])

    def fetch(key: str) -> Tensor:
        return _stack(key, [tensors.fetch(name) for name in sources[key]]) if key in sources else tensors.fetch(key)

    return LazyTensors(slots, fetch)


def _stack(key: str, matrices: list[Tensor]) -> Tensor:
    return torch.cat(matrices) if ".lora_A." in key else torch.stack(matrices, dim=2).flatten(1)
