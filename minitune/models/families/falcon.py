"""Falcon. Most of its models run attention and the MLP side by side, on the same input.

    7B    x + attention(n) + mlp(n)         one LayerNorm; all heads share one key and one value
    40B   x + attention(n1) + mlp(n2)       two LayerNorms; grouped heads
    11B   x + attention(n) + mlp(n)         one LayerNorm; grouped heads
    RW    attention, then the MLP           a key for each head; biases; ALiBi in place of RoPE

q, k and v come from one matrix, whose rows go group by group: a group's queries, its key, its value.
That one layout covers all four, since 7B has a single group and RW has a group for each head.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.linear import Linear, project
from minitune.layers.norm import LayerNorm
from minitune.models.context import Context
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.models.spec import ModuleNames, Spec
from minitune.ops.attention import attention
from minitune.ops.backend import FLASH, Backend
from minitune.ops.rope import rope

OLD_KEYS = {  # from when the models were called RefinedWeb
    "n_embed": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_head_kv": "num_kv_heads",
}


@dataclass(frozen=True, kw_only=True)
class FalconSpec(Spec):
    """Any of the four Falcons, from a config.json in its present or its old format."""

    names = ModuleNames(trunk="transformer", embedding="word_embeddings", blocks="h", norm="ln_f")
    bias: bool
    parallel: bool
    two_norms: bool

    @classmethod
    def read(cls, fields: Fields) -> Self:
        renamed = {new: fields.values[old] for old, new in OLD_KEYS.items() if fields.values.get(old) is not None}
        fields = Fields(fields.values | renamed, fields.where)
        fields.require("activation", "gelu")
        fields.require("apply_residual_connection_post_layernorm", False)
        fields.require("num_ln_in_parallel_attn", 1, 2)
        fields.warn_if_dropout("attention_dropout", "hidden_dropout")
        kind = fields.get("model_type", str)
        hidden = fields.size("hidden_size")
        heads = fields.size("num_attention_heads")
        if hidden % heads:
            raise fields.refuse("num_attention_heads", "a divisor of hidden_size")

        grouped = kind == "RefinedWeb" or fields.get("new_decoder_architecture", bool, False)
        if grouped:  # this overrides multi_query
            kv_heads = fields.size("num_kv_heads", heads)
            fields.require("parallel_attn", True)
        else:
            kv_heads = 1 if fields.get("multi_query", bool, kind == "falcon") else heads
        if heads % kv_heads:
            raise fields.refuse("num_kv_heads", f"a divisor of the {heads} attention heads")
        return cls(
            vocab=fields.size("vocab_size"),
            hidden=hidden,
            layers=fields.size("num_hidden_layers"),
            ffn=fields.size("ffn_hidden_size", 4 * hidden),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=hidden // heads,
            norm_eps=fields.positive("layer_norm_epsilon", 1e-5),
            tied=fields.get("tie_word_embeddings", bool, True),
            max_positions=fields.size("max_position_embeddings", 2048),
            rotary=None if fields.get("alibi", bool, False) else Rotary.read(fields, hidden // heads),
            bias=fields.get("bias", bool, False),
            parallel=grouped or fields.get("parallel_attn", bool, kind == "falcon"),
            two_norms=grouped and fields.size("num_ln_in_parallel_attn", 2) == 2,
        )

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        return Block(self, backend)

    def make_final_norm(self, backend: Backend) -> nn.Module:
        return LayerNorm(self.hidden, self.norm_eps)

    @property
    def unused_paths(self) -> set[str]:
        unused = {"rmsnorm", "swiglu"}
        if self.rotary is None:
            unused |= {"rope", FLASH}  # flash has no ALiBi
        return unused

    def export_config(self, config: dict[str, Any]) -> dict[str, Any]:
        kind = config["model_type"]
        config = {OLD_KEYS.get(key, key): value for key, value in super().export_config(config).items()}
        if kind != "falcon":
            config["new_decoder_architecture"] = kind == "RefinedWeb"
            config["parallel_attn"] = self.parallel
            config["multi_query"] = self.kv_heads == 1
            config["num_kv_heads"] = self.kv_heads
        return config | {"model_type": "falcon", "architectures": ["FalconForCausalLM"]}


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """2^(-8/n), 2^(-16/n), ... for the largest power of two n. Further heads fall halfway between those."""
    n = 2 ** (heads.bit_length() - 1)
    number = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    return 2 ** (-8 / n * torch.where(number <= n, number, number - n - 0.5))


class Attention(nn.Module):
    """Attention whose q, k and v come from one matrix, with RoPE or with ALiBi."""

    def __init__(self, spec: FalconSpec, backend: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.backend = backend
        qkv_width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        self.query_key_value = Linear(spec.hidden, qkv_width, spec.bias, backend)
        self.dense = Linear(spec.hidden, spec.hidden, spec.bias, backend)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        spec = self.spec
        (qkv,) = project(x, [self.query_key_value])
        groups = qkv.unflatten(1, (spec.kv_heads, -1, spec.head_dim))  # [tokens, groups, its queries + 2, head_dim]
        q, k, v = (y.flatten(1, 2) for y in groups.split([spec.heads // spec.kv_heads, 1, 1], dim=2))

        scale = spec.head_dim**-0.5
        slopes = None
        if spec.rotary:
            cos, sin = context.angles
            q = rope(q, cos, sin, self.backend)
            k = rope(k, cos, sin, self.backend)
        else:  # unlike the ALiBi paper, Falcon adds the penalty first and scales the scores after
            slopes = scale * alibi_slopes(spec.heads, x.device)
        k, v = context.update_kv_cache(self, k, v)

        heads = attention(q, k, v, context.segments, scale, self.backend, slopes=slopes)
        (output,) = project(heads.flatten(1), [self.dense])
        return output


class MLP(nn.Module):
    """An MLP with GELU, and no gate."""

    def __init__(self, spec: FalconSpec, backend: Backend) -> None:
        super().__init__()
        self.dense_h_to_4h = Linear(spec.hidden, spec.ffn, spec.bias, backend)
        self.dense_4h_to_h = Linear(spec.ffn, spec.hidden, spec.bias, backend)

    def forward(self, x: Tensor) -> Tensor:
        (wide,) = project(x, [self.dense_h_to_4h])
        wide = F.gelu(wide)
        (output,) = project(wide, [self.dense_4h_to_h])
        return output


class Block(nn.Module):
    """One layer, in any of the four arrangements above."""

    def __init__(self, spec: FalconSpec, backend: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.self_attention = Attention(spec, backend)
        self.mlp = MLP(spec, backend)
        if spec.two_norms:
            self.ln_attn = LayerNorm(spec.hidden, spec.norm_eps)
            self.ln_mlp = LayerNorm(spec.hidden, spec.norm_eps)
        else:
            self.input_layernorm = LayerNorm(spec.hidden, spec.norm_eps)
        if not spec.parallel:
            self.post_attention_layernorm = LayerNorm(spec.hidden, spec.norm_eps)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        normed = self.ln_attn(x) if self.spec.two_norms else self.input_layernorm(x)
        attended = context.query_rows(x) + self.self_attention(normed, context)
        if self.spec.two_norms:
            normed = self.ln_mlp(context.query_rows(x))
        elif self.spec.parallel:
            normed = context.query_rows(normed)
        else:
            normed = self.post_attention_layernorm(attended)
        return attended + context.chunked(self.mlp, normed)
