"""A spec describes an architecture: its sizes, read from `config.json`, and how to make its blocks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import nn

from minitune.layers.norm import RMSNorm
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.ops.backend import Backend


class ModuleNames(NamedTuple):
    """What a family's checkpoints call the shared parts."""

    trunk: str = "model"
    embedding: str = "embed_tokens"
    blocks: str = "layers"
    norm: str = "norm"

    @property
    def embedding_module(self) -> str:
        return f"{self.trunk}.{self.embedding}"

    @property
    def embedding_weight(self) -> str:
        return f"{self.embedding_module}.weight"


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """What every family has. A family is a subclass, with its own fields, `read` and `make_block`."""

    names: ClassVar[ModuleNames] = ModuleNames()
    vocab: int
    hidden: int
    layers: int
    ffn: int  # the MLP's inner width
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool  # the head is the embedding's matrix
    max_positions: int
    rotary: Rotary | None  # None where positions come from ALiBi
    extra_tokens: int = 0  # rows that the embedding and the head have beyond the checkpoint's `vocab`, or lack
    untied: bool = False  # the checkpoint has one matrix for both, and an adapter makes two of it

    @classmethod
    @abstractmethod
    def read(cls, fields: Fields) -> Self:
        """From `config.json`. It must refuse any setting that the family does not implement."""

    @abstractmethod
    def make_block(self, index: int, backend: Backend) -> nn.Module:
        """A module whose `forward(x, context)` returns the new hidden states. See block.py."""

    def make_final_norm(self, backend: Backend) -> nn.Module:
        return RMSNorm(self.hidden, self.norm_eps, backend)

    @property
    def unused_paths(self) -> set[str]:
        """The fast paths that this model has no use for."""
        return set()

    @property
    def has_experts(self) -> bool:
        """Whether any block has `RoutedExperts`. Only then is their fast path checked and turned on."""
        return False

    @property
    def balance_alpha(self) -> float:
        """The weight of an expert model's balance loss. While it is on, no token may skip a layer or be shared."""
        return 0.0

    def is_extra(self, name: str) -> bool:
        """Whether a checkpoint's tensor is known to be no part of the model, and harmless to leave out."""
        return name.endswith("rotary_emb.inv_freq")  # old files store RoPE's frequencies

    def export_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """This model's config.json, as today's transformers reads it with no code of the model's own."""
        return {key: value for key, value in config.items() if key != "auto_map"}
