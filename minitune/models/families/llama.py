"""Llama 1 to 3.x, and its near relations. A block normalises, attends and adds; then normalises, runs an MLP and adds.

    x = x + o(attention(rope(q(n)), rope(k(n)), v(n)))        n = rmsnorm(x)
    x = x + down(silu(gate(n)) * up(n))                       n = rmsnorm(x)

With grouped-query attention there are fewer key and value heads than query heads, and each serves a group.

    Mistral   a token sees only a window of the tokens before it
    Qwen2     q, k and v have biases; the upper layers may have a window
    Qwen3     no biases, but each head's q and k are normalised before RoPE
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from minitune.layers.linear import Linear, project
from minitune.layers.norm import RMSNorm
from minitune.models.decoder import Context, Decoder
from minitune.models.rotary import Rotary
from minitune.models.spec import Fields, Spec
from minitune.ops.attention import attention
from minitune.ops.backend import Backend
from minitune.ops.rope import rope
from minitune.ops.swiglu import swiglu


@dataclass(frozen=True, kw_only=True)
class LlamaSpec(Spec):
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]  # for each layer

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields.require("hidden_act", "silu", "swish")
        fields.say_if_dropout("attention_dropout")
        kind, layers = fields.get("model_type", str), fields.size("num_hidden_layers")
        hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
        head_dim = fields.size("head_dim", 128 if kind == "qwen3" else hidden // heads)
        if heads % (kv_heads := fields.size("num_key_value_heads", heads)):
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
            rotary=Rotary.read(fields, head_dim),
            qkv_bias=attention_bias or kind == "qwen2",
            output_bias=attention_bias,
            mlp_bias=kind == "llama" and fields.get("mlp_bias", bool, False),
            qk_norm=kind == "qwen3",
            windows=_read_windows(fields, kind, layers),
        )

    def assemble(self, dtype: torch.dtype, backend: Backend) -> Decoder:
        blocks = [
            Block(self, Attention(self, window, backend), MLP(self.hidden, self.ffn, self.mlp_bias, backend), backend)
            for window in self.windows
        ]
        return Decoder(self, blocks, RMSNorm(self.hidden, self.norm_eps, backend), dtype, backend)


def _read_windows(fields: Fields, kind: str, layers: int) -> tuple[int | None, ...]:
    # Qwen's configs name a window even when it is off. A null means none, and no key at all means 4,096.
    switched_on = kind == "mistral" or (kind.startswith("qwen") and fields.get("use_sliding_window", bool, False))
    if not switched_on or fields.values.get("sliding_window", 4096) is None:
        return (None,) * layers
    window = fields.size("sliding_window", 4096)
    first = 0 if kind == "mistral" else fields.get("max_window_layers", int, 28)
    types = fields.get(
        "layer_types", list, ["full_attention" if i < first else "sliding_attention" for i in range(layers)]
    )
    if len(types) != layers or any(name not in ("full_attention", "sliding_attention") for name in types):
        raise fields.refuse("layer_types", "full_attention or sliding_attention for each layer")
    return tuple(window if name == "sliding_attention" else None for name in types)


class Attention(nn.Module):
    def __init__(self, spec: LlamaSpec, window: int | None, backend: Backend) -> None:
        super().__init__()
        self.head_dim, self.window, self.backend = spec.head_dim, window, backend
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear(spec.hidden, queries, spec.qkv_bias, backend)
        self.k_proj = Linear(spec.hidden, keys, spec.qkv_bias, backend)
        self.v_proj = Linear(spec.hidden, keys, spec.qkv_bias, backend)
        self.o_proj = Linear(queries, spec.hidden, spec.output_bias, backend)
        self.q_norm = RMSNorm(spec.head_dim, spec.norm_eps, backend) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, spec.norm_eps, backend) if spec.qk_norm else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected = project(x, [self.q_proj, self.k_proj, self.v_proj])
        q, k, v = (y.unflatten(1, (-1, self.head_dim)) for y in projected)  # [tokens, heads, head_dim]
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q.flatten(0, 1)).view_as(q), self.k_norm(k.flatten(0, 1)).view_as(k)
        cos, sin = context.angles
        q, k = (rope(y, cos, sin, self.backend) for y in (q, k))
        k, v = context.update_kv_cache(self, k, v)
        mixed = attention(q, k, v, context.segments, self.head_dim**-0.5, self.backend, self.window)
        return project(mixed.flatten(1), [self.o_proj])[0]


class MLP(nn.Module):
    def __init__(self, hidden: int, ffn: int, bias: bool, backend: Backend) -> None:
        super().__init__()
        self.backend = backend
        self.gate_proj = Linear(hidden, ffn, bias, backend)
        self.up_proj = Linear(hidden, ffn, bias, backend)
        self.down_proj = Linear(ffn, hidden, bias, backend)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, [self.gate_proj, self.up_proj])  # [tokens, ffn]
        return project(swiglu(gate, up, self.backend), [self.down_proj])[0]


class Block(nn.Module):
    def __init__(self, spec: Spec, self_attn: nn.Module, mlp: nn.Module, backend: Backend) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden, spec.norm_eps, backend)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(spec.hidden, spec.norm_eps, backend)
        self.mlp = mlp

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """The new hidden states, and the balance loss that only a block of experts has."""
        x = context.query_rows(x) + self.self_attn(self.input_layernorm(x), context)
        return x + context.rowwise(lambda rows: self.mlp(self.post_attention_layernorm(rows)), x), None
