"""Llama 1 to 3.x. A block normalises, attends and adds; then normalises, runs an MLP and adds.

    x = x + o(attention(rope(q(n)), rope(k(n)), v(n)))        n = rmsnorm(x)
    x = x + down(silu(gate(n)) * up(n))                       n = rmsnorm(x)

With grouped-query attention there are fewer key and value heads than query heads, and each serves a group.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from minitune.errors import notice
from minitune.layers.linear import Linear, project
from minitune.layers.norm import RMSNorm
from minitune.models.decoder import Context, Decoder, Names
from minitune.models.rotary import Rotary
from minitune.models.spec import Fields, Spec
from minitune.ops.attention import attention
from minitune.ops.paths import Paths
from minitune.ops.rope import rope
from minitune.ops.swiglu import swiglu


@dataclass(frozen=True, kw_only=True)
class LlamaSpec(Spec):
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields.require("hidden_act", "silu", "swish")
        if fields.get("attention_dropout", float, 0.0):
            notice(f"{fields.where}: attention_dropout is not applied. lora.dropout is the only dropout.")
        hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
        kv_heads, head_dim = (fields.size("num_key_value_heads", heads), fields.size("head_dim", hidden // heads))
        if heads % kv_heads:
            raise fields.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        return cls(
            vocab=fields.size("vocab_size"),
            hidden=hidden,
            layers=fields.size("num_hidden_layers"),
            ffn=fields.size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=fields.positive("rms_norm_eps", 1e-6),
            tied=fields.get("tie_word_embeddings", bool, False),
            max_positions=fields.size("max_position_embeddings", 2048),
            rotary=Rotary.read(fields, head_dim),
            attention_bias=fields.get("attention_bias", bool, False),
            mlp_bias=fields.get("mlp_bias", bool, False),
        )

    def assemble(self, dtype: torch.dtype, paths: Paths) -> Decoder:
        blocks = [
            Block(self, Attention(self, paths), MLP(self.hidden, self.ffn, self.mlp_bias, paths), paths)
            for _ in range(self.layers)
        ]
        return Decoder(self, Names(), blocks, RMSNorm(self.hidden, self.norm_eps, paths), dtype, paths)


class Attention(nn.Module):
    def __init__(self, spec: LlamaSpec, paths: Paths) -> None:
        super().__init__()
        self.head_dim, self.paths = spec.head_dim, paths
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear(spec.hidden, queries, spec.attention_bias, paths)
        self.k_proj = Linear(spec.hidden, keys, spec.attention_bias, paths)
        self.v_proj = Linear(spec.hidden, keys, spec.attention_bias, paths)
        self.o_proj = Linear(queries, spec.hidden, spec.attention_bias, paths)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected = project(x, [self.q_proj, self.k_proj, self.v_proj])
        q, k, v = (y.unflatten(1, (-1, self.head_dim)) for y in projected)  # [tokens, heads, head_dim]
        q, k = (rope(y, context.cos, context.sin, self.paths) for y in (q, k))
        mixed = attention(q, k, v, context.segments, self.head_dim**-0.5, self.paths)
        return project(mixed.flatten(1), [self.o_proj])[0]


class MLP(nn.Module):
    def __init__(self, hidden: int, ffn: int, bias: bool, paths: Paths) -> None:
        super().__init__()
        self.paths = paths
        self.gate_proj = Linear(hidden, ffn, bias, paths)
        self.up_proj = Linear(hidden, ffn, bias, paths)
        self.down_proj = Linear(ffn, hidden, bias, paths)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, [self.gate_proj, self.up_proj])  # [tokens, ffn]
        return project(swiglu(gate, up, self.paths), [self.down_proj])[0]


class Block(nn.Module):
    def __init__(self, spec: Spec, self_attn: nn.Module, mlp: nn.Module, paths: Paths) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden, spec.norm_eps, paths)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(spec.hidden, spec.norm_eps, paths)
        self.mlp = mlp

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context)
        return x + self.mlp(self.post_attention_layernorm(x))
