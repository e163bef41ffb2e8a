"""Qwen2, Qwen3 and Qwen3.5, and their forms with experts."""

import torch
from torch import Tensor

from minitune.export.gguf.architectures.base import Rule, Settings, Table, expert_settings, plus_one
from minitune.export.gguf.architectures.llama import EXPERTS, LlamaLike, StandardBlocks
from minitune.models.families.llama import FULL, LlamaSpec
from minitune.models.families.qwen3_5 import Qwen35Spec
from minitune.models.families.qwen3_moe import Qwen3MoeSpec
from minitune.models.rotary import Rotary
from minitune.models.vision import can_see
from minitune.models.vision.qwen import QwenVision


class Qwen3(StandardBlocks[LlamaLike]):
    """Llama's table, with no rows moved."""

    name = "qwen3"

    def check(self) -> None:
        self.require_no_late_biases()
        self.require_rope("default", "linear", "yarn")
        self.end_context_at(self.spec.windows)


class Qwen2(Qwen3[LlamaSpec]):
    """The same table. It has biases where Qwen3 has norms."""

    name = "qwen2"

    def check(self) -> None:
        self.require_heads_fill_hidden()
        super().check()


class Qwen3Moe(Qwen3[Qwen3MoeSpec]):
    """Qwen3 with experts in every layer."""

    name = "qwen3moe"

    def check(self) -> None:
        self.require(len(self.spec.expert_layers) == self.spec.layers, "dense layers among those with experts")
        self.require(self.spec.routing.normalize, "norm_topk_prob off")
        super().check()

    def table(self) -> Table:
        return super().table() | EXPERTS

    def settings(self) -> Settings:
        routing = self.spec.routing
        return super().settings() | expert_settings(routing.experts, routing.per_token, self.spec.expert_ffn)


class Qwen3VL(Qwen3[LlamaSpec]):
    """Qwen3 with M-RoPE and deepstack."""

    name = "qwen3vl"

    def settings(self) -> Settings:
        return super().settings() | _image_settings(self.spec, self.rotary)


class Qwen3VLMoe(Qwen3Moe):
    """Likewise, with experts."""

    name = "qwen3vlmoe"

    def table(self) -> Table:
        return super().table() | _gate_and_up(self.spec.expert_ffn)

    def settings(self) -> Settings:
        return super().settings() | _image_settings(self.spec, self.rotary)


def _image_settings(spec: LlamaSpec, rotary: Rotary) -> Settings:
    """RoPE's pairs take turns among time, height and width. In text, the three positions are one."""
    pairs = rotary.width // 2
    vision = QwenVision(spec.wrapper, spec.hidden) if spec.wrapper and can_see(spec.wrapper) else None
    axes = vision.rope_axes(pairs) if vision else torch.arange(pairs) % 3
    settings: Settings = {"rope.dimension_sections": axes.bincount(minlength=4).tolist()}
    return settings | {"n_deepstack_layers": vision.n_deepstack} if vision and vision.is_vl else settings


def _gate_and_up(expert_ffn: int) -> Table:
    gate, up = torch.arange(2 * expert_ffn).chunk(2)
    return {"mlp.experts.gate_up_proj": [Rule("ffn_gate_exps", gate), Rule("ffn_up_exps", up)]}


class Qwen35(Qwen3[Qwen35Spec]):
    """Gated DeltaNets, which llama.cpp names as it does a state-space model's parts, and gated attention."""

    name = "qwen35"

    def check(self) -> None:
        self.period = self.require_period([kind == FULL for kind in self.spec.layer_types])
        self.require(self.spec.delta.key_dim == self.spec.delta.value_dim, "DeltaNet keys and values of two widths")
        super().check()

    def table(self) -> Table:
        delta = self.spec.delta
        heads = self._value_rows(1)
        values = self._value_rows(delta.value_dim)
        q_and_k = 2 * delta.key_heads * delta.key_dim
        channels = torch.cat([torch.arange(q_and_k), q_and_k + values])
        return super().table() | {
            "norm": plus_one("output_norm"),
            "input_layernorm": plus_one("attn_norm"),
            "post_attention_layernorm": plus_one("post_attention_norm"),
            "self_attn.q_norm": plus_one("attn_q_norm"),
            "self_attn.k_norm": plus_one("attn_k_norm"),
            "linear_attn.in_proj_qkv": Rule("attn_qkv", channels),
            "linear_attn.in_proj_z": Rule("attn_gate", values),
            "linear_attn.in_proj_a": Rule("ssm_alpha", heads),
            "linear_attn.in_proj_b": Rule("ssm_beta", heads),
            "linear_attn.conv1d": Rule("ssm_conv1d", channels, change=lambda weight: weight.squeeze(1)),
            "linear_attn.A_log": Rule("ssm_a", heads, change=lambda a_log: -a_log.exp()),
            "linear_attn.dt_bias": Rule("ssm_dt.bias", heads),
            "linear_attn.norm": "ssm_norm",
            "linear_attn.out_proj": Rule("ssm_out", columns=values),
        }

    def _value_rows(self, width: int) -> Tensor:
        """A key head serves several value heads. Ours go [key head, copy], and llama.cpp's [copy, key head]."""
        delta = self.spec.delta
        return torch.arange(delta.heads * width).view(delta.key_heads, -1, width).transpose(0, 1).flatten()

    def settings(self) -> Settings:
        delta = self.spec.delta
        return super().settings() | {
            "full_attention_interval": self.period,
            **_image_settings(self.spec, self.rotary),
            "ssm.conv_kernel": delta.taps,
            "ssm.state_size": delta.key_dim,
            "ssm.group_count": delta.key_heads,
            "ssm.time_step_rank": delta.heads,
            "ssm.inner_size": delta.heads * delta.value_dim,
        }


class Qwen35Moe(Qwen35):
    """Qwen3.5 with routed experts and a shared one."""

    name = "qwen35moe"

    def table(self) -> Table:
        own: Table = {
            "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
            "mlp.shared_expert.up_proj": "ffn_up_shexp",
            "mlp.shared_expert.down_proj": "ffn_down_shexp",
            "mlp.shared_expert_gate": Rule("ffn_gate_inp_shexp", change=torch.flatten),
        }
        return super().table() | EXPERTS | _gate_and_up(self.spec.expert_ffn) | own

    def settings(self) -> Settings:
        spec = self.spec
        assert spec.routing is not None
        experts = expert_settings(spec.routing.experts, spec.routing.per_token, spec.expert_ffn)
        return super().settings() | experts | {"expert_shared_feed_forward_length": spec.ffn}
