"""DeepSeekMoE, and DeepSeek V2 and V3, which llama.cpp calls deepseek2."""

import math

import torch

from minitune.export.gguf.architectures.base import Rule, Settings, Table, expert_settings
from minitune.export.gguf.architectures.llama import EXPERTS, Llama
from minitune.models.families.deepseek import DeepSeekSpec, LatentSpec
from minitune.models.families.experts import ExpertSpec

SHARED_EXPERTS: Table = {
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}
SOFTMAX, SIGMOID = 1, 2  # llama.cpp's numbers for a router's function
LAYERS_OF_LITE = (26, 27)  # by which llama.cpp knows a model whose queries have no bottleneck
LARGEST_EPS = 1e-5  # llama.cpp gives the latent norms the model's eps, where DeepSeek's have 1e-6


class DeepSeek(Llama[DeepSeekSpec]):
    """Llama's attention, with routed and shared experts after the first few layers."""

    name = "deepseek"

    def check(self) -> None:
        self.check_experts()
        self.require(not self.experts.normalize, "norm_topk_prob on")
        self.require_heads_fill_hidden()

    def check_experts(self) -> None:
        spec = self.spec
        self.require(spec.has_experts and self.experts.shared > 0, "no shared experts")
        self.require(len(spec.expert_layers) == spec.layers - min(spec.expert_layers), "experts in alternate layers")
        # llama.cpp judges a group by its best two experts, as V3 does.
        is_grouped = self.experts.chosen_groups < self.experts.groups
        self.require(self.experts.sigmoid or not is_grouped, "groups that are judged by their best expert")
        self.require_no_late_biases()
        self.require_rope("default", "linear", "yarn")

    @property
    def experts(self) -> ExpertSpec:
        assert self.spec.experts is not None
        return self.spec.experts

    def table(self) -> Table:
        return super().table() | EXPERTS | SHARED_EXPERTS

    def settings(self) -> Settings:
        experts = self.experts
        own: Settings = {
            "leading_dense_block_count": min(self.spec.expert_layers),
            "expert_shared_count": experts.shared,
            "expert_weights_scale": float(experts.scale),
        }
        return super().settings() | expert_settings(experts.routed, experts.per_token, experts.ffn) | own


class DeepSeek2(DeepSeek):
    """Latent attention. llama.cpp caches the latent vector alone, as one head that all the queries read."""

    name = "deepseek2"

    def check(self) -> None:
        spec = self.spec
        self.check_experts()
        self.require(self.latent.interleaved, "rope_interleave off")
        self.require(not (self.latent.q_rank and spec.layers in LAYERS_OF_LITE), f"q_lora_rank in {spec.layers} layers")
        self.require(spec.norm_eps <= LARGEST_EPS, "an rms_norm_eps far from that of its latent norms")
        self.require(math.isclose(self.rotary.gain, 1), "an mscale that is not its mscale_all_dim")

    @property
    def latent(self) -> LatentSpec:
        assert self.spec.latent is not None
        return self.spec.latent

    def table(self) -> Table:
        heads = self.spec.heads
        widths = [self.latent.nope_dim, self.latent.value_dim]
        key_rows, value_rows = torch.arange(heads * sum(widths)).view(heads, -1).split(widths, dim=1)
        return super().table() | {
            "self_attn.q_proj": Rule("attn_q", takes_lora=False),
            "self_attn.q_a_proj": Rule("attn_q_a", takes_lora=False),
            "self_attn.q_a_layernorm": "attn_q_a_norm",
            "self_attn.q_b_proj": Rule("attn_q_b", takes_lora=False),
            "self_attn.kv_a_proj_with_mqa": Rule("attn_kv_a_mqa", takes_lora=False),
            "self_attn.kv_a_layernorm": "attn_kv_a_norm",
            "self_attn.kv_b_proj": [  # a matrix for each head. The keys' is turned round, to be applied to the queries.
                Rule("attn_k_b", key_rows, change=lambda weight: weight.mT, takes_lora=False),
                Rule("attn_v_b", value_rows, takes_lora=False),
            ],
            "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        }

    def settings(self) -> Settings:
        latent = self.latent
        experts = self.experts
        settings = super().settings() | {
            "attention.head_count_kv": 1,
            "attention.key_length": latent.kv_rank + latent.rope_dim,
            "attention.value_length": latent.kv_rank,
            "attention.key_length_mla": self.spec.head_dim,
            "attention.value_length_mla": latent.value_dim,
            "attention.q_lora_rank": latent.q_rank,
            "attention.kv_lora_rank": latent.kv_rank,
            "expert_gating_func": SIGMOID if experts.sigmoid else SOFTMAX,
            "expert_weights_norm": experts.normalize,
            "expert_group_count": experts.groups,
            "expert_group_used_count": experts.chosen_groups,
        }
        if self.rotary.latent_gain != 1:  # which is 1 + this * ln(factor)
            settings["rope.scaling.yarn_log_multiplier"] = (self.rotary.latent_gain - 1) / math.log(self.rotary.factor)
            del settings["rope.scaling.attn_factor"]  # given the other, llama.cpp finds it
        return settings
