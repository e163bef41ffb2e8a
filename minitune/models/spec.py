"""What `config.json` says about a model, checked. A setting that we do not implement is refused by name."""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar, cast

import torch

from minitune.errors import UserError, notice
from minitune.ops.backend import Backend

if TYPE_CHECKING:
    from minitune.models.decoder import Decoder
    from minitune.models.rotary import Rotary

T = TypeVar("T")
KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}


@dataclass(frozen=True)
class Fields:
    """A JSON object from a model's files. A null counts as a missing key."""

    values: dict[str, Any]
    where: str

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key)
        if value is None and default is None:
            raise UserError(f"{self.where}: {key} is missing. Mend the file, or download it again.")
        if value is None:
            return cast(T, default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (kind is float and not math.isfinite(cast(float, value))):
            raise self.refuse(key, KINDS.get(kind, "an object"))
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise self.refuse(key, "a whole number from 1 up")
        return value

    def count(self, key: str) -> int:
        if (value := self.get(key, int, 0)) < 0:
            raise self.refuse(key, "a whole number from 0 up")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.get(key, float, default)) <= 0:
            raise self.refuse(key, "a number above 0")
        return value

    def require(self, key: str, *supported: object) -> None:
        """The key must be absent, or have one of these values."""
        if self.values.get(key) not in (None, *supported):
            raise self.refuse(key, " or ".join(map(json.dumps, supported)))

    def say_if_dropout(self, *keys: str) -> None:
        for key in keys:
            if self.get(key, float, 0.0):
                notice(f"{self.where}: {key} is not applied. lora.dropout is the only dropout.")

    def refuse(self, key: str, needed: str) -> UserError:
        return UserError(
            f"{self.where}: {key} is {json.dumps(self.values.get(key))}, and minitune needs {needed}. "
            "Mend the file if it is wrong, or choose another model."
        )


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
    """What every family has. Each family's file adds its own fields."""

    names: ClassVar[ModuleNames] = ModuleNames()
    vocab: int
    hidden: int
    layers: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool  # the head is the embedding's matrix
    max_positions: int
    rotary: "Rotary | None"  # None where positions come from ALiBi
    extra_tokens: int = 0  # rows that the embedding and the head have beyond the checkpoint's `vocab`

    @property
    def unused_paths(self) -> set[str]:
        """The fast paths that this model has no use for."""
        return set()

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

    @classmethod
    @abstractmethod
    def read(cls, fields: Fields) -> Self: ...

    @abstractmethod
    def assemble(self, dtype: torch.dtype, backend: Backend) -> "Decoder": ...

    def build(self, dtype: torch.dtype, backend: Backend) -> "Decoder":
        """The model on the meta device: every name and shape, and no memory. `dtype` is the activations'."""
        with torch.device("meta"):
            return self.assemble(dtype, backend)
