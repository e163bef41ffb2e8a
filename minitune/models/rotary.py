"""RoPE's angles: how fast each pair of a head's columns turns. minitune/ops/rope.py does the turning.

Pair i turns by theta^(-2i / width) radians a token. A model stretched to longer texts slows its pairs:

    linear   all of them, by `factor`
    llama3   the slow ones by `factor`, the fast ones not at all, and a blend in between
    yarn     the same with another blend, and it sharpens attention to make up for the longer text
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from minitune.errors import logger
from minitune.models.fields import Fields


@dataclass(frozen=True)
class Rotary:
    """A model's RoPE settings, and the table of angles that follows from them."""

    width: int
    theta: float
    kind: str = "default"
    factor: float = 1.0
    trained_length: int = 0  # the context before it was stretched
    slow_turns: float = 0.0  # a pair that turned fewer times than this in that context is slowed in full,
    fast_turns: float = 0.0  # and one that turned more often than this is left alone
    whole_pairs: bool = True  # YaRN's blend begins and ends at a whole pair
    gain: float = 1.0  # YaRN's sharpening of the turned columns
    latent_gain: float = 1.0  # and, in latent attention, of all columns

    @classmethod
    def read(cls, fields: Fields, width: int) -> Self:
        rope = fields.section(rope_key(fields))
        kind_key = "rope_type" if "rope_type" in rope.values else "type"
        rope.require(kind_key, "default", "linear", "llama3", "yarn")
        for holder in (fields, rope):
            holder.require("partial_rotary_factor", 1)
        if width % 2:
            raise fields.refuse("head_dim", "an even head size")
        kind = rope.get(kind_key, str, None if "factor" in rope.values else "default")

        rotary = cls(width, rope.positive("rope_theta", fields.positive("rope_theta", 10000.0)), kind)
        if kind != "default":
            rotary = replace(rotary, factor=rope.positive("factor"))
        if kind == "llama3":
            slow = rope.positive("low_freq_factor")
            fast = rope.positive("high_freq_factor")
            if fast <= slow:
                raise rope.refuse("high_freq_factor", "a number above low_freq_factor")
            length = rope.size("original_max_position_embeddings")
            rotary = replace(rotary, trained_length=length, slow_turns=slow, fast_turns=fast)
        if kind == "yarn":
            rotary = rotary._with_yarn(rope, fields.size("max_position_embeddings", 2048))
        return rotary

    @classmethod
    def read_partial(cls, fields: Fields, head_dim: int, usual_share: float) -> Self:
        """For a family whose attention can turn only the first columns of each head, with `partial_rope`."""
        key = rope_key(fields)
        rope = fields.section(key)
        share = rope.positive("partial_rotary_factor", fields.positive("partial_rotary_factor", usual_share))
        width = int(head_dim * share)
        if share > 1 or not width or width % 2:
            holder = rope if "partial_rotary_factor" in rope.values else fields
            raise holder.refuse("partial_rotary_factor", f"a share of the {head_dim} columns that is an even number")
        whole = rope.replacing(partial_rotary_factor=1).values
        return cls.read(fields.replacing(partial_rotary_factor=1, **{key: whole}), width)

    def _with_yarn(self, rope: Fields, max_positions: int) -> Self:
        def gain(strength: float) -> float:
            return 1 + 0.1 * strength * math.log(max(self.factor, 1))

        if rope.values.get("attn_factor") not in (None, 1):
            logger.warning(f"{rope.where}: attn_factor is not applied. transformers ignores it too.")
        mscale = rope.get("mscale", float, 0.0)
        mscale_all_dim = rope.get("mscale_all_dim", float, 0.0)
        usual = gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)
        return replace(
            self,
            trained_length=rope.size("original_max_position_embeddings", max_positions),
            slow_turns=rope.positive("beta_slow", 1.0),
            fast_turns=rope.positive("beta_fast", 32.0),
            whole_pairs=rope.get("truncate", bool, True),
            gain=rope.positive("attention_factor", usual),
            latent_gain=gain(mscale_all_dim),
        )

    def frequencies(self, device: torch.device) -> Tensor:
        pairs = torch.arange(self.width // 2, dtype=torch.float32, device=device)
        base = 1.0 / self.theta ** (2 * pairs / self.width)
        if self.kind == "llama3":  # the blend is a straight line in the number of turns
            turns = base * self.trained_length / (2 * math.pi)
            slowed = (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        elif self.kind == "yarn":  # a straight line in the pair's number
            first = max(self._pair_that_turns(self.fast_turns), 0)
            last = min(self._pair_that_turns(self.slow_turns), self.width - 1)
            if self.whole_pairs:
                first, last = math.floor(first), math.ceil(last)
            slowed = (pairs - first) / (last - first or 0.001)
        else:
            return base / self.factor
        return torch.lerp(base, base / self.factor, slowed.clamp(0, 1))

    def _pair_that_turns(self, turns: float) -> float:
        return self.width / 2 * math.log(self.trained_length / (2 * math.pi * turns), self.theta)

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, width / 2]. Always fp32: in bf16, positions 256 and 257 are one number.

        Under M-RoPE, a token has a position for each pair.
        """
        angles = positions.float().view(len(positions), -1) * self.frequencies(positions.device)
        return self.gain * angles.cos(), self.gain * angles.sin()


def rope_key(fields: Fields) -> str:
    """transformers 5 writes `rope_parameters`, with theta inside. Earlier versions wrote `rope_scaling`."""
    return "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
