"""Gemma 3 and 4. llama.cpp's plain RoPE keys are the full layers', and those that end in `swa` the sliding ones'."""

from typing import TypeVar

import torch
from torch import Tensor

from minitune.export.gguf.architectures.base import Rule, Settings, Table, expert_settings, plus_one, rope_divisors
from minitune.export.gguf.architectures.llama import StandardBlocks
from minitune.models.families.gemma3 import Gemma3Spec, GemmaSpec
from minitune.models.families.gemma4 import Gemma4Spec
from minitune.models.rotary import Rotary

AnyGemma = TypeVar("AnyGemma", bound=GemmaSpec)
NORMS = {
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
LAYERS_OF_27B = 62  # by which llama.cpp knows that model


class Gemma(StandardBlocks[AnyGemma]):
    """What the two have in common."""

    def check(self) -> None:
        self.require_no_late_biases()
        self.require(self.sliding_rotary.kind == "default", "scaled RoPE in its sliding layers")
        self.require_rope("default", "linear")

    @property
    def rotary(self) -> Rotary:
        assert self.spec.full_rotary is not None
        return self.spec.full_rotary

    @property
    def sliding_rotary(self) -> Rotary:
        return super().rotary

    def settings(self) -> Settings:
        return super().settings() | {
            "attention.sliding_window": max(window or 0 for window in self.spec.windows),
            "rope.freq_base_swa": float(self.sliding_rotary.theta),
            "final_logit_softcapping": float(self.spec.logit_cap or 0),
        }


class Gemma3(Gemma[Gemma3Spec]):
    """Four norms in a block, each of which scales by 1 + weight."""

    name = "gemma3"

    def check(self) -> None:
        self.period = self.require_period([window is None for window in self.spec.windows])
        super().check()

    def table(self) -> Table:
        # llama.cpp has the scores' scale built in. Any other scale goes into the queries' norm.
        spec = self.spec
        width = spec.hidden // spec.heads if spec.layers == LAYERS_OF_27B else spec.head_dim
        gain = spec.score_scale / width**-0.5

        table = super().table() | {ours: plus_one(theirs) for ours, theirs in NORMS.items()}
        table["self_attn.q_norm"] = Rule("attn_q_norm", change=lambda weight: (weight + 1) * gain)
        return table

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window_pattern": self.period}


class Gemma4(Gemma[Gemma4Spec]):
    """Plain norms, heads of two sizes, and perhaps experts, shared keys and an embedding in each layer."""

    name = "gemma4"

    def check(self) -> None:
        spec = self.spec
        if spec.first_borrower < spec.layers:  # llama.cpp borrows from the last two layers that have their own
            lenders = [window is None for window in spec.windows[: spec.first_borrower][-2:]]
            self.require(lenders == [False, True], "shared keys that are not a sliding and then a full layer's")
        super().check()

    def table(self) -> Table:
        tokens = torch.arange(self.spec.vocab + self.spec.extra_tokens)
        has_spare_rows = self.spec.per_layer_vocab > len(tokens)
        own: Table = {
            "layer_scalar": "layer_output_scale.weight",
            # E2B and E4B
            "embed_tokens_per_layer": Rule("per_layer_token_embd", tokens if has_spare_rows else None),
            "per_layer_model_projection": Rule("per_layer_model_proj", takes_lora=False),
            "per_layer_projection_norm": "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            # 26B-A4B
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_up_proj": "ffn_gate_up_exps",
            "experts.down_proj": "ffn_down_exps",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        }
        return super().table() | NORMS | own

    def settings(self) -> Settings:
        spec = self.spec
        full_kv_heads, full_head_dim = spec.full_heads
        ffn_widths = [spec.ffn if i < spec.first_borrower else spec.borrower_ffn for i in range(spec.layers)]
        settings: Settings = super().settings()
        settings |= {
            "feed_forward_length": ffn_widths,
            "embedding_length_per_layer_input": spec.per_layer_width,
            "attention.sliding_window_pattern": [window is not None for window in spec.windows],
            "attention.shared_kv_layers": spec.layers - spec.first_borrower,
            "attention.head_count_kv": [spec.kv_heads if window else full_kv_heads for window in spec.windows],
            "attention.key_length": full_head_dim,
            "attention.value_length": full_head_dim,
            "attention.key_length_swa": spec.head_dim,
            "attention.value_length_swa": spec.head_dim,
            "rope.dimension_count_swa": spec.head_dim,
        }
        for key in ("rope.scaling.type", "rope.scaling.factor"):  # `other_tensors` has any scaling
            settings.pop(key, None)
        if spec.routing:
            settings |= expert_settings(spec.routing.experts, spec.routing.per_token, spec.expert_ffn)
        return settings

    def other_tensors(self) -> dict[str, Tensor]:
        return {"rope_freqs.weight": rope_divisors(self.rotary)}
