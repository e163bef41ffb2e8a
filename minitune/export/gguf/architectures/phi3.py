"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini."""

import torch
from torch import Tensor

from minitune.errors import logger
from minitune.export.gguf.architectures.base import Settings, Table
from minitune.export.gguf.architectures.llama import StandardBlocks
from minitune.models.families.phi3 import LongRotary, Phi3Spec


class Phi3(StandardBlocks[Phi3Spec]):
    """Its joined matrices stay joined."""

    name = "phi3"

    def check(self) -> None:
        self.require_heads_fill_hidden()
        self.end_context_at(self.spec.windows)
        if self.spec.long_after:
            logger.warning(
                "llama.cpp picks LongRoPE's factors by the size of its context, and training picked them by each "
                f"example's length. For texts of up to {self.spec.long_after:,} tokens, give it no larger a context."
            )

    @property
    def longest_check(self) -> int:
        return min(self.context, self.spec.long_after or self.context)

    def table(self) -> Table:
        return super().table() | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}

    def settings(self) -> Settings:
        settings = super().settings() | {"attention.sliding_window": 0}
        if isinstance(self.rotary, LongRotary):
            settings["rope.scaling.original_context_length"] = self.rotary.trained_length
            settings["rope.scaling.attn_factor"] = float(self.rotary.gain)
        return settings

    def other_tensors(self) -> dict[str, Tensor]:
        if not isinstance(self.rotary, LongRotary):
            return {}
        return {
            "rope_factors_short.weight": torch.tensor(self.rotary.short_factors),
            "rope_factors_long.weight": torch.tensor(self.rotary.long_factors),
        }
