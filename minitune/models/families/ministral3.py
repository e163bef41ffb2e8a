"""Ministral 3 and Devstral 2: Mistral with YaRN, whose queries grow once the text is longer than it was trained on.

q = rope(q) * (1 + beta ln(1 + floor(position / the original length)))
"""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from minitune.models.block import Attention
from minitune.models.context import Context
from minitune.models.families.llama import LlamaSpec
from minitune.models.fields import Fields
from minitune.models.rotary import rope_key
from minitune.ops.backend import Backend
from minitune.ops.rope import rope

USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Ministral3Spec(LlamaSpec):
    """A Mistral whose queries are scaled by their position."""

    beta: float
    original_length: int

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields = fields.with_defaults(
            head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5, sliding_window=None, max_position_embeddings=262144
        )
        if not fields.values.get(rope_key(fields)):
            fields = fields.replacing(rope_parameters=USUAL_ROPE)
        settings = fields.section(rope_key(fields))
        return cls.read_with(
            fields.replacing(model_type="mistral"),
            beta=settings.get("llama_4_scaling_beta", float),
            original_length=settings.size("original_max_position_embeddings"),
        )

    def make_attention(self, index: int, backend: Backend) -> nn.Module:
        return ScaledAttention(self, backend, window=self.windows[index])

    def prepare(self, context: Context, x: Tensor, trunk: nn.Module) -> Context:
        """RoPE is linear, so the queries' factor goes into their angles, and costs the blocks nothing."""
        lengths_passed = context.batch.positions // self.original_length
        factor = 1 + self.beta * lengths_passed.float().log1p()[:, None]
        cos, sin = context.angles
        return replace(context, shared={"query angles": (factor * cos, factor * sin)})


class ScaledAttention(Attention):
    """Attention whose queries have angles of their own."""

    def add_positions(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        cos, sin = context.angles
        query_cos, query_sin = context.shared["query angles"]
        return rope(q, query_cos, query_sin, self.backend), rope(k, cos, sin, self.backend)
