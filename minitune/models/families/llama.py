"""Llama 1 to 3.x, and its near relations. All use the standard block of minitune/models/block.py.

Mistral   a token sees only a window of the tokens before it
Qwen2     q, k and v have biases; the upper layers may have a window
Qwen3     no biases, but each head's q and k are normalised before RoPE
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import nn

from minitune.models.block import MLP, Attention, Block
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.models.spec import Spec
from minitune.ops.backend import Backend

FULL = "full_attention"
SLIDING = "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class LlamaSpec(Spec):
    """A model made of standard blocks. A family that differs in one part overrides the method that makes it."""

    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")  # what config.json may call that of `make_mlp`
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]  # for each layer

    @classmethod
    def read(cls, fields: Fields) -> Self:
        return cls.read_with(fields)

    @classmethod
    def read_with(cls, fields: Fields, **own: Any) -> Self:
        """`own` are the values of the fields that a subclass adds."""
        fields.require("hidden_act", *cls.activations)
        fields.warn_if_dropout("attention_dropout")
        kind = fields.get("model_type", str)
        layers = fields.size("num_hidden_layers")
        hidden = fields.size("hidden_size")
        heads = fields.size("num_attention_heads")
        head_dim = fields.size("head_dim", 128 if kind == "qwen3" else hidden // heads)
        kv_heads = fields.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise fields.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        attention_bias = kind not in ("mistral", "qwen2") and fields.get("attention_bias", bool, False)
        return cls(
            vocab=fields.size("vocab_size"),
            hidden=hidden,
            layers=layers,
            ffn=fields.size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=fields.positive("rms_norm_eps", 1e-6),
            tied=fields.get("tie_word_embeddings", bool, False),
            max_positions=fields.size("max_position_embeddings", 2048),
            rotary=cls.read_rotary(fields, head_dim),
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias,
            mlp_bias=kind not in ("mistral", "qwen2", "qwen3") and fields.get("mlp_bias", bool, False),
            qk_norm=kind == "qwen3",
            windows=_read_windows(fields, kind, layers),
            **own,
        )

    @classmethod
    def read_rotary(cls, fields: Fields, head_dim: int) -> Rotary:
        return Rotary.read(fields, head_dim)

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        return Block(self, self.make_attention(index, backend), self.make_mlp(index, backend), backend)

    def make_attention(self, index: int, backend: Backend) -> nn.Module:
        return Attention(self, backend, self.qkv_bias, self.output_bias, self.qk_norm, self.windows[index])

    def make_mlp(self, index: int, backend: Backend) -> nn.Module:
        return MLP(self.hidden, self.ffn, self.mlp_bias, backend)


def _read_windows(fields: Fields, kind: str, layers: int) -> tuple[int | None, ...]:
    # Qwen's configs name a window even when it is off. A null means none, and no key at all means 4,096.
    switched_on = kind == "mistral" or (kind.startswith("qwen") and fields.get("use_sliding_window", bool, False))
    if not switched_on or fields.values.get("sliding_window", 4096) is None:
        return (None,) * layers
    first_sliding = 0 if kind == "mistral" else fields.get("max_window_layers", int, 28)
    return read_layer_windows(fields.with_defaults(sliding_window=4096), [i >= first_sliding for i in range(layers)])


def read_layer_windows(fields: Fields, usually_slides: list[bool]) -> tuple[int | None, ...]:
    """Each layer's window, from `layer_types` if the config has that."""
    usual_types = [SLIDING if slides else FULL for slides in usually_slides]
    types = fields.per_layer("layer_types", usual_types, FULL, SLIDING)
    return tuple(fields.size("sliding_window") if name == SLIDING else None for name in types)
