"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: a Llama with q, k and v in one matrix, and gate and up in another.

The long-context ones have LongRoPE, which slows each pair of columns by a factor of its own. There are two lists of
factors. An example that is longer than the model's original context takes the long ones, for all of its tokens.
Phi-4-mini turns only three quarters of each head.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from minitune.device import constant
from minitune.layers.gate_up_mlp import GateUpMLP
from minitune.layers.linear import Linear, project
from minitune.models.context import Context
from minitune.models.families.llama import LlamaSpec
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary, rope_key
from minitune.ops.attention import attention
from minitune.ops.backend import Backend
from minitune.ops.rope import partial_rope

LONGROPE = ("longrope", "su", "yarn")  # the first configs had other names for it


@dataclass(frozen=True, kw_only=True)
class LongRotary(Rotary):
    """LongRoPE's settings. `trained_length` is where the long factors begin."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]

    @classmethod
    def of(cls, plain: Rotary, fields: Fields) -> Self:
        rope = fields.section(rope_key(fields))
        key = "original_max_position_embeddings"
        length = fields.size(key, rope.size(key, 4096))
        stretch = rope.positive("factor", fields.size("max_position_embeddings") / length)
        usual_gain = math.sqrt(1 + math.log(stretch, length)) if stretch > 1 and length > 1 else 1.0
        return cls(
            plain.width,
            plain.theta,
            trained_length=length,
            gain=rope.positive("attention_factor", usual_gain),
            short_factors=_read_factors(rope, "short_factor", plain.width // 2),
            long_factors=_read_factors(rope, "long_factor", plain.width // 2),
        )

    def tables_for(self, positions: Tensor, is_long: Tensor) -> tuple[Tensor, Tensor]:
        """As `tables`. `is_long` says for each token whether its example is."""
        factors = constant((self.short_factors, self.long_factors), positions.device)
        frequencies = self.frequencies(positions.device) / factors  # [2, width / 2]
        angles = positions.float()[:, None] * frequencies[is_long.long()]
        return self.gain * angles.cos(), self.gain * angles.sin()


def _read_factors(rope: Fields, key: str, n_pairs: int) -> tuple[float, ...]:
    factors = rope.get(key, list)
    if len(factors) != n_pairs or not all(type(x) in (int, float) and 0 < x < math.inf for x in factors):
        raise rope.refuse(key, f"{n_pairs} numbers above 0")
    return tuple(map(float, factors))


@dataclass(frozen=True, kw_only=True)
class Phi3Spec(LlamaSpec):
    """A Llama with joined projections, and perhaps LongRoPE."""

    rewrites_rope_keys = False  # transformers 4 refuses any further key beside the factors

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields.require("attention_bias", False)
        fields.warn_if_dropout("resid_pdrop", "embd_pdrop")
        fields = fields.with_defaults(rms_norm_eps=1e-5, sliding_window=None, max_position_embeddings=4096)
        return super().read(fields.replacing(model_type="mistral"))  # which has one window for all its layers too

    @classmethod
    def read_rotary(cls, fields: Fields, head_dim: int) -> Rotary:
        key = rope_key(fields)
        rope = fields.section(key)
        kind_key = "rope_type" if "rope_type" in rope.values else "type"
        rope.require(kind_key, "default", *LONGROPE)
        unstretched = fields.replacing(**{key: rope.replacing(rope_type="default").values})
        plain = Rotary.read_partial(unstretched, head_dim, usual_share=1.0)
        return LongRotary.of(plain, fields) if rope.values.get(kind_key) in LONGROPE else plain

    def make_attention(self, index: int, backend: Backend) -> nn.Module:
        return JoinedAttention(self, backend, self.windows[index])

    def make_mlp(self, index: int, backend: Backend) -> nn.Module:
        return GateUpMLP(self.hidden, self.ffn, False, backend)

    @property
    def long_after(self) -> int | None:
        return self.rotary.trained_length if isinstance(self.rotary, LongRotary) else None

    def prepare(self, context: Context, x: Tensor, trunk: nn.Module) -> Context:
        if not isinstance(self.rotary, LongRotary):
            return context
        positions = context.batch.positions
        if context.kv_cache is not None:  # a segment may then be only the start of its text
            row_is_long = torch.full_like(positions, context.kv_cache.is_long)
        else:
            segments = context.segments
            n_rows = sum(segments.query_lengths)
            is_long = segments.cu_seqlens_k.diff() > self.rotary.trained_length
            for_all_rows = is_long.repeat_interleave(segments.cu_seqlens_q.diff(), output_size=n_rows)
            row_is_long = segments.own_tokens(for_all_rows)
        return replace(context, angles=self.rotary.tables_for(positions, row_is_long))


class JoinedAttention(nn.Module):
    """Grouped-query attention whose one matrix gives all the queries, then the keys, then the values."""

    def __init__(self, spec: Phi3Spec, backend: Backend, window: int | None) -> None:
        super().__init__()
        self.heads = [spec.heads, spec.kv_heads, spec.kv_heads]
        self.head_dim = spec.head_dim
        self.window = window
        self.backend = backend
        self.qkv_proj = Linear(spec.hidden, sum(self.heads) * spec.head_dim, False, backend)
        self.o_proj = Linear(spec.heads * spec.head_dim, spec.hidden, False, backend)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        (qkv,) = project(x, [self.qkv_proj])
        q, k, v = qkv.unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)

        cos, sin = context.angles
        q = partial_rope(q, cos, sin, self.backend)
        k = partial_rope(k, cos, sin, self.backend)
        k, v = context.update_kv_cache(self, k, v)

        heads = attention(q, k, v, context.segments, self.head_dim**-0.5, self.backend, self.window)
        (output,) = project(heads.flatten(1), [self.o_proj])
        return output
