"""Our weights -> the tensors of a GGUF file, by an architecture's table. No weight is read until it is written."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from typing import Any

from minitune.export.gguf.architectures.base import Architecture, Rule
from minitune.export.merge import Merger
from minitune.models.vision import TOWER
from minitune.weights.rounding import Weights

EXPERT_NUMBER = re.compile(r"(?<=experts)\.[0-9]+")


@dataclass(frozen=True)
class LazyTensor:
    """One tensor of the file. A layer's experts are one tensor there, with a part for each."""

    name: str
    part_shape: tuple[int, ...]
    parts: list[Callable[[], Weights]]
    is_stack: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.parts), *self.part_shape) if self.is_stack else self.part_shape


@dataclass
class Recipe:
    """What one tensor of the file is made from: one of our weights, or one from each expert."""

    rule: Rule
    is_stack: bool
    weights: list[str] = field(default_factory=list)


def find_recipes(architecture: Architecture[Any], weights: Iterable[str]) -> dict[str, Recipe]:
    """By the tensor's name in the file: model.layers.3.mlp.experts.7.up_proj.weight is in blk.3.ffn_up_exps.weight."""
    names = architecture.spec.names
    parts_of_name = re.compile(rf"(?:{names.trunk}\.)?(?:{names.blocks}\.([0-9]+)\.)?(.*?)(\.weight|\.bias)?")
    table = architecture.table()
    recipes: dict[str, Recipe] = {}
    for weight in filterfalse(TOWER.match, weights):
        parts = parts_of_name.fullmatch(weight)
        assert parts is not None
        layer, module, suffix = parts.groups("")
        module, is_expert = EXPERT_NUMBER.subn("", module)
        architecture.require(module in table, f"a weight called {weight}")

        prefix = f"blk.{layer}." if layer else ""
        for rule in rules_in(table[module]):
            recipe = recipes.setdefault(prefix + rule.name + suffix, Recipe(rule, is_stack=bool(is_expert)))
            recipe.weights.append(weight)
    return recipes


def rules_in(entry: str | Rule | list[Rule]) -> list[Rule]:
    """An entry of a table. A bare name is a rule that only renames."""
    if isinstance(entry, str):
        return [Rule(entry)]
    if isinstance(entry, Rule):
        return [entry]
    return entry


def model_tensors(architecture: Architecture[Any], merger: Merger) -> list[LazyTensor]:
    def read(rule: Rule, weight: str) -> Weights:
        tuned, base = merger.unrounded(weight)
        moved = rule.apply(tuned)
        if base is tuned:
            return Weights(moved, moved)
        return Weights(moved, None if base is None else rule.apply(base))

    tensors = [LazyTensor(name, x.shape, [partial(Weights, x, x)]) for name, x in architecture.other_tensors().items()]
    for name, recipe in find_recipes(architecture, merger.slots).items():
        shape = recipe.rule.apply(merger.slots[recipe.weights[0]]).shape  # a slot has a shape and no numbers
        parts: list[Callable[[], Weights]] = [partial(read, recipe.rule, weight) for weight in recipe.weights]
        tensors.append(LazyTensor(name, shape, parts, recipe.is_stack))
    return tensors
