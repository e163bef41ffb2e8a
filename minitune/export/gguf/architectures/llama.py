"""Llama, Mistral, Ministral 3 and SmolLM3, and the table that most other families start from."""

from typing import TypeVar

import torch
from torch import Tensor

from minitune.export.gguf.architectures.base import Architecture, Rule, Settings, Table, rope_divisors
from minitune.models.families.llama import LlamaSpec
from minitune.models.families.ministral3 import Ministral3Spec
from minitune.models.families.smollm3 import SmolLM3Spec

LlamaLike = TypeVar("LlamaLike", bound=LlamaSpec)
BLOCK: Table = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
EXPERTS: Table = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}


class StandardBlocks(Architecture[LlamaLike]):
    """A model whose blocks have Llama's names."""

    def table(self) -> Table:
        return super().table() | BLOCK

    def require_no_late_biases(self) -> None:
        """Most of llama.cpp's architectures read those of q, k and v, and no others."""
        self.require(not self.spec.output_bias, "a bias on attention's output")
        self.require(not self.spec.mlp_bias, "biases in its MLP")


class Llama(StandardBlocks[LlamaLike]):
    """Llama and Mistral."""

    name = "llama"

    def check(self) -> None:
        self.require_rope("default", "linear", "llama3", "yarn")
        self.end_context_at(self.spec.windows)

    def table(self) -> Table:
        spec = self.spec
        return super().table() | {
            "self_attn.q_proj": Rule("attn_q", rows=paired_rows(spec.heads, spec.head_dim)),
            "self_attn.k_proj": Rule("attn_k", rows=paired_rows(spec.kv_heads, spec.head_dim)),
        }

    def other_tensors(self) -> dict[str, Tensor]:
        return {"rope_freqs.weight": rope_divisors(self.rotary)} if self.rotary.kind == "llama3" else {}


def paired_rows(heads: int, head_dim: int) -> Tensor:
    """Our RoPE turns column i with column i + head_dim / 2. For these families, llama.cpp's turns neighbours."""
    return torch.arange(heads * head_dim).view(heads, 2, -1).transpose(1, 2).flatten()


class Ministral3(Llama[Ministral3Spec]):
    """A Llama whose queries grow with their position."""

    name = "mistral3"

    def check(self) -> None:
        self.say_if_yarn_is_rounded()
        self.end_context_at(self.spec.windows)

    def settings(self) -> Settings:
        """Ollama has its own code for this family, which reads the second key of each pair."""
        rotary = self.rotary
        settings = super().settings()
        settings["attention.temperature_scale"] = settings["rope.scaling_beta"] = float(self.spec.beta)
        settings["rope.scaling.original_context_length"] = self.spec.original_length
        if rotary.kind == "yarn":
            settings["rope.scaling.yarn_beta_fast"] = settings["rope.scaling.beta_fast"] = float(rotary.fast_turns)
            settings["rope.scaling.yarn_beta_slow"] = settings["rope.scaling.beta_slow"] = float(rotary.slow_turns)
        if rotary.kind == "yarn" and rotary.gain == 1:  # this is how Ollama is told not to sharpen attention
            settings["rope.scaling.mscale"] = settings["rope.scaling.mscale_all_dim"] = 1.0
        return settings


class SmolLM3(Llama[SmolLM3Spec]):
    """A Llama with no RoPE in every fourth layer."""

    name = "smollm3"

    def check(self) -> None:
        spec = self.spec
        usual = tuple((i + 1) % 4 != 0 for i in range(spec.layers))
        self.require(spec.has_rope == usual, "other layers without RoPE than every fourth")
        self.require_no_late_biases()
        self.require_rope("default", "linear", "yarn")
        self.end_context_at(spec.windows)
