"""Gemma 3. Its block has a norm after attention and after the MLP, as well as before each:

    x = x + rmsnorm(attention(rmsnorm(x)))
    x = x + rmsnorm(down(gelu(gate(n)) * up(n)))        n = rmsnorm(x)

Five layers in six see only a window of tokens, and their RoPE turns faster than that of the sixth, which sees them all.
The embeddings are multiplied by sqrt(hidden), and every norm scales by 1 + weight.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.linear import project
from minitune.layers.norm import OffsetRMSNorm
from minitune.models.block import MLP, Attention
from minitune.models.context import Context
from minitune.models.families.llama import FULL, SLIDING, LlamaSpec, read_layer_windows
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.ops.backend import Backend
from minitune.ops.rope import rope


@dataclass(frozen=True, kw_only=True)
class GemmaSpec(LlamaSpec):
    """What Gemma 3 and 4 have in common. `rotary` is that of the layers with a window."""

    overflows_fp16 = True
    rewrites_rope_keys = False  # there are two of them
    full_rotary: Rotary | None = None  # that of the layers without one

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields.require("hidden_activation", "gelu_pytorch_tanh")
        fields.require("attn_logit_softcapping", None)
        fields.require("use_bidirectional_attention", False, "vision")
        fields = fields.with_defaults(
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=256,
            tie_word_embeddings=True,
            max_position_embeddings=131072,
        )
        spec = super().read(fields.replacing(hidden_act=None, mlp_bias=None))
        period = fields.size("sliding_window_pattern", 6)
        windows = read_layer_windows(fields, [(i + 1) % period != 0 for i in range(spec.layers)])
        has_cap = fields.values.get("final_logit_softcapping") is not None
        return replace(spec, windows=windows, logit_cap=fields.positive("final_logit_softcapping") if has_cap else None)

    @classmethod
    def read_rotary(cls, fields: Fields, head_dim: int) -> Rotary:
        theta = fields.positive("rope_local_base_freq", 1e4)
        return Rotary.read(rope_of(fields, SLIDING).replacing(rope_theta=theta), head_dim)

    def scale_embeddings(self, x: Tensor) -> Tensor:
        return x * rounded(self.hidden**0.5, x.dtype)

    def prepare(self, context: Context, x: Tensor, trunk: nn.Module) -> Context:
        assert self.full_rotary is not None
        return replace(context, shared={"full angles": self.full_rotary.tables(context.batch.positions)})

    @property
    def unused_paths(self) -> set[str]:
        return {"swiglu"}


def rope_of(fields: Fields, layer_type: str) -> Fields:
    """The config as it would be if the model had only this type of layer."""
    own = fields.section("rope_parameters").section(layer_type)
    return fields.replacing(rope_parameters=own.values, rope_scaling=None)


def rounded(factor: float, dtype: torch.dtype) -> float:
    """Gemma was trained with its factors in the activations' type: in bf16, sqrt(5,376) is 73.5, and not 73.32."""
    fraction, exponent = math.frexp(factor)
    step = torch.finfo(dtype).eps / 2
    return math.ldexp(round(fraction / step) * step, exponent)


def angles_for(window: int | None, context: Context) -> tuple[Tensor, Tensor]:
    cos, sin = context.angles if window else context.shared["full angles"]
    return cos, sin


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


class GeluMLP(MLP):
    """The gated MLP, with GELU in place of SiLU."""

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, [self.gate_proj, self.up_proj])
        (output,) = project(geglu(gate, up), [self.down_proj])
        return output


@dataclass(frozen=True, kw_only=True)
class Gemma3Spec(GemmaSpec):
    """Gemma 3, whose multimodal configs leave most of these settings out."""

    score_scale: float = 1.0

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields = fields.with_defaults(
            vocab_size=262208, hidden_size=2304, intermediate_size=9216, num_hidden_layers=26, sliding_window=4096
        )
        spec = super().read(fields)
        full = rope_of(fields, FULL).with_defaults(rope_theta=1e6, max_position_embeddings=spec.max_positions)
        if fields.values.get("rope_scaling"):  # the old format, which is for the full layers alone
            full = full.replacing(rope_scaling=full.values["rope_parameters"] | fields.section("rope_scaling").values)
        score_scale = fields.positive("query_pre_attn_scalar", 256.0) ** -0.5
        return replace(spec, full_rotary=Rotary.read(full, spec.head_dim), score_scale=score_scale)

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        return Gemma3Block(self, index, backend)

    def make_final_norm(self, backend: Backend) -> nn.Module:
        return OffsetRMSNorm(self.hidden, self.norm_eps, backend)


class Gemma3Block(nn.Module):
    """One layer, with its four norms."""

    def __init__(self, spec: Gemma3Spec, index: int, backend: Backend) -> None:
        super().__init__()
        self.input_layernorm = OffsetRMSNorm(spec.hidden, spec.norm_eps, backend)
        self.self_attn = Gemma3Attention(spec, spec.windows[index], backend)
        self.post_attention_layernorm = OffsetRMSNorm(spec.hidden, spec.norm_eps, backend)
        self.pre_feedforward_layernorm = OffsetRMSNorm(spec.hidden, spec.norm_eps, backend)
        self.mlp = GeluMLP(spec.hidden, spec.ffn, False, backend)
        self.post_feedforward_layernorm = OffsetRMSNorm(spec.hidden, spec.norm_eps, backend)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), context)
        x = context.query_rows(x) + self.post_attention_layernorm(attended)
        return x + context.chunked(self._feed_forward, x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma3Attention(Attention):
    """Qwen3's attention, with Gemma's norms, its own scale, and the RoPE of its type of layer."""

    def __init__(self, spec: Gemma3Spec, window: int | None, backend: Backend) -> None:
        super().__init__(spec, backend, spec.qkv_bias, spec.output_bias, window=window)
        self.scale = spec.score_scale
        self.q_norm = OffsetRMSNorm(spec.head_dim, spec.norm_eps, backend)
        self.k_norm = OffsetRMSNorm(spec.head_dim, spec.norm_eps, backend)

    def score_scale(self) -> float:
        return self.scale

    def add_positions(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        cos, sin = angles_for(self.window, context)
        return rope(q, cos, sin, self.backend), rope(k, cos, sin, self.backend)
