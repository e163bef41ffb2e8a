"""gpt-oss. Its experts are written in the file's type, since MXFP4 would round away what an adapter added to them."""

import torch

from minitune.export.gguf.architectures.base import Rule, Settings, Table, expert_settings
from minitune.export.gguf.architectures.llama import StandardBlocks
from minitune.models.families.gpt_oss import ClampedSwiGLU, GptOssSpec

BUILT_IN_ACTIVATION = ClampedSwiGLU(slope=1.702, limit=7.0)


class GptOss(StandardBlocks[GptOssSpec]):
    """Attention with sinks, and experts with biases."""

    name = "gpt-oss"

    def check(self) -> None:
        spec = self.spec
        self.require(spec.activation == BUILT_IN_ACTIVATION, "its own swiglu_alpha or swiglu_limit")
        self.period = self.require_period([window is None for window in self.spec.windows])
        self.require(spec.output_bias, "attention without biases")
        self.require(not spec.tied, "one matrix for its embedding and its head")
        self.require_rope("default", "linear", "yarn")

    def table(self) -> Table:
        gate, up = torch.arange(2 * self.spec.ffn).view(-1, 2).unbind(dim=1)
        return super().table() | {
            "self_attn.sinks": "attn_sinks.weight",
            "post_attention_layernorm": "post_attention_norm",
            "mlp.router": "ffn_gate_inp",
            "mlp.experts.gate_up_proj": [Rule("ffn_gate_exps", gate), Rule("ffn_up_exps", up)],
            "mlp.experts.down_proj": "ffn_down_exps",
        }

    def settings(self) -> Settings:
        spec = self.spec
        windows: Settings = {
            "attention.sliding_window": max(window or 1 for window in spec.windows),
            "attention.sliding_window_pattern": self.period,
        }
        return super().settings() | windows | expert_settings(spec.routing.experts, spec.routing.per_token, spec.ffn)
