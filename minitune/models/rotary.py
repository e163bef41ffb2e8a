"""RoPE's angles: how fast each pair of a head's columns turns. minitune/ops/rope.py does the turning.

Pair i turns by theta^(-2i / width) radians a token. A model stretched to longer texts slows its pairs:

    linear   all of them, by `factor`
    llama3   the slow ones by `factor`, the fast ones not at all, and a blend in between
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from minitune.models.spec import Fields


@dataclass(frozen=True)
class Rotary:
    width: int
    theta: float
    kind: str = "default"
    factor: float = 1.0
    trained_length: int = 0  # the context before it was stretched
    slow_turns: float = 0.0  # a pair that turned fewer times than this in that context is slowed in full,
    fast_turns: float = 0.0  # and one that turned more often than this is left alone

    @classmethod
    def read(cls, fields: Fields, width: int) -> Self:
        # transformers 5 writes `rope_parameters`, with theta inside. Earlier versions wrote `rope_scaling`.
        key = "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
        rope = Fields(fields.get(key, dict, {}), f"{fields.where}: {key}")
        for holder in (fields, rope):
            holder.require("partial_rotary_factor", 1)
        if width % 2:
            raise fields.refuse("head_dim", "an even head size")
        kind_key = "rope_type" if "rope_type" in rope.values else "type"
        rope.require(kind_key, "default", "linear", "llama3")
        kind = rope.get(kind_key, str, None if "factor" in rope.values else "default")

        rotary = cls(width, rope.positive("rope_theta", fields.positive("rope_theta", 10000.0)), kind)
        if kind == "linear":
            return replace(rotary, factor=rope.positive("factor"))
        if kind == "llama3":
            slow, fast = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
            if fast <= slow:
                raise rope.refuse("high_freq_factor", "a number above low_freq_factor")
            length = rope.size("original_max_position_embeddings")
            return replace(
                rotary, factor=rope.positive("factor"), trained_length=length, slow_turns=slow, fast_turns=fast
            )
        return rotary

    def frequencies(self, device: torch.device) -> Tensor:
        exponents = torch.arange(0, self.width, 2, dtype=torch.float32, device=device) / self.width
        base = 1.0 / self.theta**exponents
        if self.kind != "llama3":
            return base / self.factor
        turns = base * self.trained_length / (2 * math.pi)
        kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
        return kept * base + (1 - kept) * base / self.factor

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, width / 2]. Always fp32: in bf16, positions 256 and 257 are one number."""
        angles = positions.float()[:, None] * self.frequencies(positions.device)
        return angles.cos(), angles.sin()
