"""DeepSeekMoE, V2 and V3: Llama's block, with experts for its MLP and, from V2 on, latent attention.

(DeepSeek's dense models and the R1 distils are plain Llama or Qwen. The experts are in experts.py.)

Latent attention makes every head's key and value from one narrow vector, which is all that a server caches:

    latent, k_turned = kv_a(x)           k_plain, v = kv_b(rmsnorm(latent))
    q_plain, q_turned = q(x)             or, through a bottleneck of its own, q_b(rmsnorm(q_a(x)))
    score = q_plain k_plain + rope(q_turned) rope(k_turned)

RoPE cannot pass through `kv_b`, so positions ride on a few extra columns, with one key for all heads.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from minitune.layers.linear import Linear, project
from minitune.layers.norm import RMSNorm
from minitune.models.decoder import Context, Decoder
from minitune.models.families.experts import Experts, ExpertSpec
from minitune.models.families.llama import MLP, Attention, Block, LlamaSpec
from minitune.models.rotary import Rotary
from minitune.models.spec import Fields
from minitune.ops.attention import attention
from minitune.ops.backend import Backend
from minitune.ops.rope import rope

LATENT_NORM_EPS = 1e-6  # fixed in DeepSeek's code, whatever rms_norm_eps says


@dataclass(frozen=True)
class LatentSpec:
    q_rank: int  # 0 for no bottleneck
    kv_rank: int
    plain: int  # a head's columns without RoPE,
    turned: int  # and with it
    value: int
    interleaved: bool  # RoPE pairs columns 0 and 1, where Llama pairs 0 and width / 2

    @classmethod
    def read(cls, fields: Fields) -> Self:
        plain, turned, value = (fields.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        if value > plain + turned:
            raise fields.refuse("v_head_dim", "values that are no wider than the keys")
        interleaved = fields.get("rope_interleave", bool, True)
        return cls(fields.count("q_lora_rank"), fields.size("kv_lora_rank"), plain, turned, value, interleaved)


@dataclass(frozen=True, kw_only=True)
class DeepSeekSpec(LlamaSpec):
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
            latent, heads = LatentSpec.read(fields), fields.size("num_attention_heads")
            shape = {"head_dim": latent.plain + latent.turned, "num_key_value_heads": heads}
            spec = super().read(Fields(fields.values | shape, fields.where))
            spec = replace(spec, latent=latent, rotary=Rotary.read(fields, latent.turned))
        if fields.count("n_routed_experts"):
            first, every = fields.count("first_k_dense_replace"), fields.size("moe_layer_freq", 1)
            layers = frozenset(i for i in range(first, spec.layers) if i % every == 0)
            spec = replace(spec, experts=ExpertSpec.read(fields), expert_layers=layers)
        return replace(spec, prediction_layers=fields.count("num_nextn_predict_layers"))

    @property
    def balance_alpha(self) -> float:
        return self.experts.balance_alpha if self.experts and self.expert_layers else 0.0

    def is_extra(self, name: str) -> bool:
        layer = re.match(r"model\.layers\.([0-9]+)\.", name)
        return super().is_extra(name) or bool(layer and 0 <= int(layer[1]) - self.layers < self.prediction_layers)

    def export_config(self, config: dict[str, Any]) -> dict[str, Any]:
        config = config | ({"num_nextn_predict_layers": 0} if self.prediction_layers else {})  # they were not loaded
        return super().export_config(config) if self.latent else config  # transformers has no DeepSeekMoE

    def assemble(self, dtype: torch.dtype, backend: Backend) -> Decoder:
        blocks: list[Block] = []
        for i in range(self.layers):
            attend = LatentAttention(self, self.latent, backend) if self.latent else Attention(self, None, backend)
            if self.experts and i in self.expert_layers:
                blocks.append(ExpertBlock(self, attend, Experts(self.hidden, self.experts, backend), backend))
            else:
                blocks.append(Block(self, attend, MLP(self.hidden, self.ffn, False, backend), backend))
        return Decoder(self, blocks, RMSNorm(self.hidden, self.norm_eps, backend), dtype, backend)


class LatentAttention(nn.Module):
    def __init__(self, spec: DeepSeekSpec, latent: LatentSpec, backend: Backend) -> None:
        super().__init__()
        assert spec.rotary is not None
        self.latent, self.heads, self.backend = latent, spec.heads, backend
        self.scale = spec.head_dim**-0.5 * spec.rotary.latent_gain**2  # once for the query and once for the key
        if latent.q_rank:
            self.q_a_proj = Linear(spec.hidden, latent.q_rank, spec.qkv_bias, backend)
            self.q_a_layernorm = RMSNorm(latent.q_rank, LATENT_NORM_EPS, backend)
            self.q_b_proj = Linear(latent.q_rank, spec.heads * spec.head_dim, False, backend)
        else:
            self.q_proj = Linear(spec.hidden, spec.heads * spec.head_dim, False, backend)
        self.kv_a_proj_with_mqa = Linear(spec.hidden, latent.kv_rank + latent.turned, spec.qkv_bias, backend)
        self.kv_a_layernorm = RMSNorm(latent.kv_rank, LATENT_NORM_EPS, backend)
        self.kv_b_proj = Linear(latent.kv_rank, spec.heads * (latent.plain + latent.value), False, backend)
        self.o_proj = Linear(spec.heads * latent.value, spec.hidden, spec.output_bias, backend)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        size = self.latent
        q, compressed = project(x, [self.q_a_proj if size.q_rank else self.q_proj, self.kv_a_proj_with_mqa])
        if size.q_rank:
            (q,) = project(self.q_a_layernorm(q), [self.q_b_proj])
        q_plain, q_turned = q.unflatten(1, (self.heads, -1)).split([size.plain, size.turned], dim=2)
        latent, k_turned = compressed.split([size.kv_rank, size.turned], dim=1)
        (kv,) = project(self.kv_a_layernorm(latent), [self.kv_b_proj])
        k_plain, v = kv.unflatten(1, (self.heads, -1)).split([size.plain, size.value], dim=2)

        q = torch.cat([q_plain, self._turn(q_turned, context)], dim=2)  # [tokens, heads, plain + turned]
        k = torch.cat([k_plain, self._turn(k_turned[:, None], context).expand(-1, self.heads, -1)], dim=2)
        k, v = context.update_kv_cache(self, k, v)
        mixed = attention(q, k, v, context.segments, self.scale, self.backend)
        return project(mixed.flatten(1), [self.o_proj])[0]

    def _turn(self, x: Tensor, context: Context) -> Tensor:
        if self.latent.interleaved:  # evens, then odds. q and k are reordered alike, so their product is not changed.
            x = x.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        cos, sin = context.angles
        return rope(x, cos, sin, self.backend)


class ExpertBlock(Block):
    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        x = context.query_rows(x) + self.self_attn(self.input_layernorm(x), context)
        y, balance_loss = self.mlp(self.post_attention_layernorm(x), context)
        return x + y, balance_loss
