"""A run's adapter by itself, as a GGUF LoRA, which llama.cpp applies to a GGUF of the base.

The file has A and B for each matrix, and nothing else. Where a rule moves W's rows it moves B's, and where it moves W's
columns it moves A's. There is one alpha for all, so any other scale goes into B.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from minitune.errors import UserError
from minitune.export.gguf.architectures.base import Architecture, Rule, Settings
from minitune.export.gguf.tensors import LazyTensor, Recipe, find_recipes
from minitune.export.merge import Merger
from minitune.layers.lora import LoRA
from minitune.models.forks import is_ours
from minitune.weights.rounding import Weights

EMBEDDING = "token_embd.weight"


class GgufAdapter:
    """Making one refuses whatever the run learned that the format has no place for."""

    def __init__(self, architecture: Architecture[Any], merger: Merger) -> None:
        source = merger.source
        if source.trained is None or not merger.loras:
            raise UserError(f"--adapter: {source.files.name} is a whole model, with no adapter. Leave out --adapter.")
        self.trained = source.trained
        self.loras = {f"{module}.weight": lora for module, lora in merger.loras.items()}
        self.alpha = float(next(iter(self.loras.values())).alpha)

        others = [name for name in self.trained.keys if not name.endswith((".lora.A", ".lora.B"))]
        others += source.replaced.keys if source.replaced else []
        _refuse_if(any(name.endswith("magnitude_vector") for name in others), "is a DoRA")
        _refuse_if(bool(self.trained.token_ids or source.spec.extra_tokens), "has rows of its own for some tokens")
        _refuse_if(source.spec.has_tower, "is on the vision tower too")
        _refuse_if(bool(others), f"has weights besides LoRA's, such as {next(iter(others), '')}")
        is_edited = merger.lora_is_edited or not all(is_ours(type(lora)) for lora in self.loras.values())
        _refuse_if(is_edited, "was trained with an edited LoRA")
        is_on_tied = source.spec.tied and source.spec.names.embedding_weight in self.loras
        _refuse_if(is_on_tied or source.spec.untied, "changes a matrix that is both the embedding and the head")

        self.tensors = []
        for name, recipe in find_recipes(architecture, merger.slots).items():
            if any(weight in self.loras for weight in recipe.weights):
                self.tensors += self._a_and_b(name, recipe)

    @property
    def settings(self) -> Settings:
        return {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": self.alpha}

    def _a_and_b(self, name: str, recipe: Recipe) -> list[LazyTensor]:
        first = recipe.weights[0]
        rule = recipe.rule
        _refuse_if(not rule.takes_lora or rule.change is not None, f"is on {first}, where llama.cpp applies none")
        ranks = {len(self.loras[weight].A) if weight in self.loras else 0 for weight in recipe.weights}
        _refuse_if(len(ranks) > 1, f"is not the same size on each expert of {first}")

        for_a = Rule("A", columns=rule.columns, change=torch.t if name == EMBEDDING else None)
        for_b = Rule("B", rows=rule.rows)
        tensors = []
        for half in (for_a, for_b):
            shape = half.apply(getattr(self.loras[first], half.name)).shape
            parts: list[Callable[[], Weights]] = [partial(self._read, half, weight) for weight in recipe.weights]
            tensors.append(LazyTensor(f"{name}.lora_{half.name.lower()}", shape, parts, recipe.is_stack))
        return tensors

    def _read(self, half: Rule, weight: str) -> Weights:
        lora: LoRA = self.loras[weight]
        matrix = self.trained.read(f"{weight.removesuffix('.weight')}.lora.{half.name}").float()
        if half.name == "B":
            matrix = matrix * (lora.scale / (self.alpha / len(lora.A)))
        moved = half.apply(matrix)
        return Weights(moved, moved)  # it is all change, and is added to nothing before it is rounded


def _refuse_if(is_so: bool, this_adapter: str) -> None:
    if is_so:
        raise UserError(
            f"--adapter: this one {this_adapter}, which a GGUF LoRA cannot express. "
            "Leave out --adapter, to write the merged model."
        )
