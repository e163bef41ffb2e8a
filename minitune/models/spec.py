"""A spec describes an architecture: its sizes, read from `config.json`, and how to make its blocks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from minitune.models.context import Context
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.ops.backend import Backend
from minitune.ops.rmsnorm import RMSNorm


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


class RewardHead(NamedTuple):
    """See reward_model.py."""

    is_stored: bool  # in the checkpoint. A new one starts at zero.
    pad_token: int | None


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """What every family has. A family is a subclass, with its own fields, `read` and `make_block`."""

    names: ClassVar[ModuleNames] = ModuleNames()
    overflows_fp16: ClassVar[bool] = False  # its activations pass 65,504
    has_sinks: ClassVar[bool] = False  # in its attention
    joins_gate_and_up: ClassVar[bool] = False  # an expert has one matrix and one adapter for the two, `gate_up_proj`
    stacks_inputs_first: ClassVar[bool] = False  # its files have experts as [experts, inputs, outputs]
    keeps_dense_experts: ClassVar[bool] = False  # those of a 4-bit checkpoint that has no others
    rewrites_rope_keys: ClassVar[bool] = True  # an export's config.json gets RoPE in transformers' old and new formats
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
    logit_cap: float | None = None  # see `soft_cap` in minitune/ops/loss.py
    wrapper: Fields | None = field(default=None, compare=False, repr=False)  # a multimodal checkpoint's config.json
    has_tower: bool = False  # its vision tower is a part of the model, since that is trained
    extra_tokens: int = 0  # rows that the embedding and the head have beyond the checkpoint's `vocab`, or lack
    untied: bool = False  # the checkpoint has one matrix for both, and an adapter makes two of it
    reward_head: RewardHead | None = None  # in place of the head for tokens

    @classmethod
    @abstractmethod
    def read(cls, fields: Fields) -> Self:
        """From `config.json`. It must refuse any setting that the family does not implement."""

    @abstractmethod
    def make_block(self, index: int, backend: Backend) -> nn.Module:
        """A module whose `forward(x, context)` returns the new hidden states. See block.py."""

    def make_final_norm(self, backend: Backend) -> nn.Module:
        return RMSNorm(self.hidden, self.norm_eps, backend)

    # Most families need none of the rest.

    def make_other_modules(self, backend: Backend) -> dict[str, nn.Module]:
        """Any that sit beside the embedding and the blocks, by name."""
        return {}

    def scale_embeddings(self, x: Tensor) -> Tensor:
        return x

    def prepare(self, context: Context, x: Tensor, trunk: nn.Module) -> Context:
        """Once a pass, before the blocks: the context, with whatever else they need. x is the embeddings."""
        return context

    @property
    def multimodal(self) -> bool:
        """Whether this is the text model of a checkpoint that has others too."""
        return self.wrapper is not None

    @property
    def long_after(self) -> int | None:
        """The length past which every token of an example is computed otherwise, as under LongRoPE."""
        return None

    @property
    def state_shape(self) -> tuple[int, int] | None:
        """Of one head's state, if any block has the gated delta rule. Only then is its kernel checked and turned on."""
        return None

    @property
    def attention_layers(self) -> int:
        return self.layers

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

    def is_carried(self, name: str) -> bool:
        """Whether a checkpoint's tensor is no part of the model, and yet belongs in an export of it."""
        return False

    def export_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """This model's config.json, as today's transformers reads it with no code of the model's own."""
        return {key: value for key, value in config.items() if key != "auto_map"}
