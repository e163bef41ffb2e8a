"""Falcon 7B, 11B and 40B."""

import torch

from minitune.export.gguf.architectures.base import Architecture, Rule, Settings, Table
from minitune.models.families.falcon import FalconSpec


class Falcon(Architecture[FalconSpec]):
    """Attention and the MLP side by side, after one LayerNorm or two."""

    name = "falcon"

    def check(self) -> None:
        spec = self.spec
        self.require(spec.rotary is not None, "ALiBi")
        self.require(spec.parallel, "its MLP after its attention")
        self.require(not spec.bias, "biases")
        self.require_rope("default", "linear", "yarn")

    def table(self) -> Table:
        # Our rows go group by group. llama.cpp wants all the queries, then the keys, then the values.
        spec = self.spec
        groups = torch.arange((spec.heads + 2 * spec.kv_heads) * spec.head_dim).view(spec.kv_heads, -1, spec.head_dim)
        q_k_v = groups.split([spec.heads // spec.kv_heads, 1, 1], dim=1)
        return super().table() | {
            "input_layernorm": "attn_norm",
            "ln_mlp": "attn_norm",
            "ln_attn": "attn_norm_2",
            "self_attention.query_key_value": Rule("attn_qkv", torch.cat([rows.flatten() for rows in q_k_v])),
            "self_attention.dense": "attn_output",
            "mlp.dense_h_to_4h": "ffn_up",
            "mlp.dense_4h_to_h": "ffn_down",
        }

    def settings(self) -> Settings:
        settings = super().settings()
        settings["attention.layer_norm_epsilon"] = settings.pop("attention.layer_norm_rms_epsilon")
        return settings
