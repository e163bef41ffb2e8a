"""DeepSeekMoE, V2 and V3: Llama's block, with experts for its MLP and, from V2 on, latent attention.

(DeepSeek's dense models and the R1 distils are plain Llama or Qwen. The experts are in experts.py.)

Latent attention makes every head's key and value from one narrow vector, which is all that a server caches:

    latent, k_rope = kv_a(x)           k_nope, v = kv_b(rmsnorm(latent))
    q_nope, q_rope = q(x)              or, through a bottleneck of its own, q_b(rmsnorm(q_a(x)))
    score = q_nope k_nope + rope(q_rope) rope(k_rope)

RoPE cannot pass through `kv_b`, so positions ride on a few extra columns, with one key for all heads. The other
columns have no position embedding: NoPE.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.layers.linear import Linear, project
from minitune.models.context import Context
from minitune.models.families.experts import Experts, ExpertSpec
from minitune.models.families.llama import LlamaSpec
from minitune.models.families.routing import ExpertBlock
from minitune.models.fields import Fields
from minitune.models.rotary import Rotary
from minitune.ops.attention import attention
from minitune.ops.backend import Backend
from minitune.ops.rmsnorm import RMSNorm
from minitune.ops.rope import rope

LATENT_NORM_EPS = 1e-6  # fixed in DeepSeek's code, whatever rms_norm_eps says


@dataclass(frozen=True)
class LatentSpec:
    """The sizes of latent attention."""

    q_rank: int  # 0 for no bottleneck
    kv_rank: int
    nope_dim: int  # a head's columns without RoPE,
    rope_dim: int  # and with it
    value_dim: int
    interleaved: bool  # RoPE pairs columns 0 and 1, where Llama pairs 0 and width / 2

    @classmethod
    def read(cls, fields: Fields) -> Self:
        nope_dim = fields.size("qk_nope_head_dim")
        rope_dim = fields.size("qk_rope_head_dim")
        value_dim = fields.size("v_head_dim")
        if value_dim > nope_dim + rope_dim:
            raise fields.refuse("v_head_dim", "values that are no wider than the keys")
        return cls(
            q_rank=fields.count("q_lora_rank"),
            kv_rank=fields.size("kv_lora_rank"),
            nope_dim=nope_dim,
            rope_dim=rope_dim,
            value_dim=value_dim,
            interleaved=fields.get("rope_interleave", bool, True),
        )


@dataclass(frozen=True, kw_only=True)
class DeepSeekSpec(LlamaSpec):
    """A Llama in which attention may be latent, and some layers' MLPs are experts."""

    keeps_dense_experts = True  # stored adapters were trained on them so
    latent: LatentSpec | None = None
    experts: ExpertSpec | None = None
    expert_layers: frozenset[int] = frozenset()
    prediction_layers: int = 0  # V3's checkpoint has a further block, which guesses ahead to speed up serving

    @classmethod
    def read(cls, fields: Fields) -> Self:
        fields.require("mlp_bias", False)
        if fields.get("model_type", str) == "deepseek":
            spec = super().read(fields)
        else:
            latent = LatentSpec.read(fields)
            heads = fields.size("num_attention_heads")
            spec = super().read(fields.replacing(head_dim=latent.nope_dim + latent.rope_dim, num_key_value_heads=heads))
            spec = replace(spec, latent=latent, rotary=Rotary.read(fields, latent.rope_dim))
        if fields.count("n_routed_experts"):
            first = fields.count("first_k_dense_replace")
            every = fields.size("moe_layer_freq", 1)
            layers = frozenset(i for i in range(first, spec.layers) if i % every == 0)
            spec = replace(spec, experts=ExpertSpec.read(fields), expert_layers=layers)
        return replace(spec, prediction_layers=fields.count("num_nextn_predict_layers"))

    def make_block(self, index: int, backend: Backend) -> nn.Module:
        if self.experts is None or index not in self.expert_layers:
            return super().make_block(index, backend)
        experts = Experts(self.hidden, self.experts, backend)
        return ExpertBlock(self, self.make_attention(index, backend), experts, backend)

    def make_attention(self, index: int, backend: Backend) -> nn.Module:
        if self.latent is None:
            return super().make_attention(index, backend)
        return LatentAttention(self, self.latent, backend)

    @property
    def has_experts(self) -> bool:
        return bool(self.expert_layers)

    @property
    def balance_alpha(self) -> float:
        return self.experts.balance_alpha if self.experts and self.expert_layers else 0.0

    def is_extra(self, name: str) -> bool:
        layer = re.match(r"model\.layers\.([0-9]+)\.", name)
        if layer and self.layers <= int(layer[1]) < self.layers + self.prediction_layers:
            return True
        return super().is_extra(name)

    def export_config(self, config: dict[str, Any]) -> dict[str, Any]:
        if self.prediction_layers:  # they were not loaded
            config = config | {"num_nextn_predict_layers": 0}
        if self.latent is None:  # transformers has no DeepSeekMoE, so it keeps its own code
            return config
        return super().export_config(config)


class LatentAttention(nn.Module):
    """Multi-head latent attention (MLA)."""

    def __init__(self, spec: DeepSeekSpec, latent: LatentSpec, backend: Backend) -> None:
        super().__init__()
        assert spec.rotary is not None
        self.sizes = latent
        self.heads = spec.heads
        self.backend = backend
        self.scale = spec.head_dim**-0.5 * spec.rotary.latent_gain**2  # once for the query and once for the key
        if latent.q_rank:
            self.q_a_proj = Linear(spec.hidden, latent.q_rank, spec.qkv_bias, backend)
            self.q_a_layernorm = RMSNorm(latent.q_rank, LATENT_NORM_EPS, backend)
            self.q_b_proj = Linear(latent.q_rank, spec.heads * spec.head_dim, False, backend)
        else:
            self.q_proj = Linear(spec.hidden, spec.heads * spec.head_dim, False, backend)
        self.kv_a_proj_with_mqa = Linear(spec.hidden, latent.kv_rank + latent.rope_dim, spec.qkv_bias, backend)
        self.kv_a_layernorm = RMSNorm(latent.kv_rank, LATENT_NORM_EPS, backend)
        self.kv_b_proj = Linear(latent.kv_rank, spec.heads * (latent.nope_dim + latent.value_dim), False, backend)
        self.o_proj = Linear(spec.heads * latent.value_dim, spec.hidden, spec.output_bias, backend)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        sizes = self.sizes
        if sizes.q_rank:
            q, compressed = project(x, [self.q_a_proj, self.kv_a_proj_with_mqa])
            (q,) = project(self.q_a_layernorm(q), [self.q_b_proj])
        else:
            q, compressed = project(x, [self.q_proj, self.kv_a_proj_with_mqa])
        q_nope, q_rope = q.unflatten(1, (self.heads, -1)).split([sizes.nope_dim, sizes.rope_dim], dim=2)

        # Expand the latent vector into every head's key and value.
        latent, k_rope = compressed.split([sizes.kv_rank, sizes.rope_dim], dim=1)
        (kv,) = project(self.kv_a_layernorm(latent), [self.kv_b_proj])
        k_nope, v = kv.unflatten(1, (self.heads, -1)).split([sizes.nope_dim, sizes.value_dim], dim=2)

        # Add the columns that carry the position.
        q = torch.cat([q_nope, self._rope(q_rope, context)], dim=2)  # [tokens, heads, nope_dim + rope_dim]
        k = torch.cat([k_nope, self._rope(k_rope[:, None], context).expand(-1, self.heads, -1)], dim=2)
        if context.kv_cache is not None:  # the cache is read in place only if its values are as wide as its keys
            k, v = context.update_kv_cache(self, k, F.pad(v, (0, k.shape[2] - sizes.value_dim)))

        heads = attention(q, k, v, context.segments, self.scale, self.backend)
        if heads.shape[2] > sizes.value_dim:
            heads = heads[..., : sizes.value_dim]
        (output,) = project(heads.flatten(1), [self.o_proj])
        return output

    def _rope(self, x: Tensor, context: Context) -> Tensor:
        if self.sizes.interleaved:  # evens, then odds. q and k are reordered alike, so their product is not changed.
            x = x.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        cos, sin = context.angles
        return rope(x, cos, sin, self.backend)
