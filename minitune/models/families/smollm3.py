"""SmolLM3: a Llama in which every fourth layer has no RoPE, and so sees only the order of tokens (NoPE)."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from minitune.models.block import Attention
from minitune.models.context import Context
from minitune.models.families.llama import LlamaSpec, read_layer_windows
from minitune.models.fields import Fields
from minitune.ops.backend import Backend


@dataclass(frozen=True, kw_only=True)
class SmolLM3Spec(LlamaSpec):
    """A Llama with RoPE in only some layers."""

    has_rope: tuple[bool, ...] = ()  # for each layer

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields = fields.with_defaults(
            tie_word_embeddings=True, rope_theta=2e6, num_key_value_heads=4, max_position_embeddings=32768
        )
        spec = super().read(fields)
        interval = fields.size("no_rope_layer_interval", 4)
        usual = [int((i + 1) % interval != 0) for i in range(spec.layers)]
        has_rope = tuple(map(bool, fields.per_layer("no_rope_layers", usual, 0, 1)))  # despite the name, 1 is RoPE
        if fields.get("use_sliding_window", bool, False) and fields.values.get("sliding_window"):
            spec = replace(spec, windows=read_layer_windows(fields, [not turns for turns in has_rope]))
        return replace(spec, has_rope=has_rope)

    def make_attention(self, index: int, backend: Backend) -> nn.Module:
        kind = Attention if self.has_rope[index] else NoPEAttention
        return kind(self, backend, self.qkv_bias, self.output_bias, window=self.windows[index])


class NoPEAttention(Attention):
    """Attention whose queries and keys carry no position."""

    def add_positions(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return q, k
