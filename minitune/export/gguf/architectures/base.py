"""What a family must say to be written as GGUF: llama.cpp's name for each weight, and for each size.

llama.cpp has its own code for each architecture, with some choices built in. A model that chose otherwise would load
and give other answers, so each family `require`s those choices of its spec.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from minitune.errors import UserError, logger
from minitune.models.rotary import Rotary
from minitune.models.spec import Spec

Setting = bool | int | float | str | list[int] | list[bool] | list[float] | list[str]
Settings = dict[str, Setting]
AnySpec = TypeVar("AnySpec", bound=Spec)
SHORTEST_CONTEXT = 1024  # that is worth writing
USUAL_YARN_TURNS = (1.0, 32.0)  # slow and fast


@dataclass(frozen=True)
class Rule:
    """How one of llama.cpp's tensors is made from one of ours."""

    name: str
    rows: Tensor | None = None  # which of ours it has, in its order
    columns: Tensor | None = None
    change: Callable[[Tensor], Tensor] | None = None  # anything else that is done to it
    takes_lora: bool = True  # llama.cpp passes over an adapter on some matrices, without a word

    def apply(self, x: Tensor) -> Tensor:
        if self.rows is not None:
            x = x[self.rows]
        if self.columns is not None:
            x = x[:, self.columns]
        return self.change(x) if self.change else x


# Our module's name within its block, less any expert's number -> a new name, a rule, or several if it is split.
Table = dict[str, str | Rule | list[Rule]]


class Architecture(Generic[AnySpec]):
    """One model, as llama.cpp knows it. A family overrides `check`, `table` and `settings`."""

    name: str

    def __init__(self, spec: AnySpec, model_name: str) -> None:
        self.spec = spec
        self.model_name = model_name
        self.context = spec.max_positions  # llama.cpp computes what training did for texts up to this long
        self.check()

    def check(self) -> None:
        """Refuses what llama.cpp's code for this architecture cannot do."""

    def table(self) -> Table:
        names = self.spec.names
        return {names.embedding: "token_embd", names.norm: "output_norm", "lm_head": "output"}

    def settings(self) -> Settings:
        """Each key follows the architecture's name in the file."""
        spec = self.spec
        return {
            "block_count": spec.layers,
            "context_length": self.context,
            "embedding_length": spec.hidden,
            "feed_forward_length": spec.ffn,
            "vocab_size": spec.vocab + spec.extra_tokens,
            "attention.head_count": spec.heads,
            "attention.head_count_kv": spec.kv_heads,
            "attention.key_length": spec.head_dim,
            "attention.value_length": spec.head_dim,
            "attention.layer_norm_rms_epsilon": spec.norm_eps,
            **rope_settings(self.rotary),
        }

    def other_tensors(self) -> dict[str, Tensor]:
        """Those that llama.cpp stores, and that we compute from the config."""
        return {}

    @property
    def rotary(self) -> Rotary:
        assert self.spec.rotary is not None
        return self.spec.rotary

    @property
    def longest_check(self) -> int:
        """The largest context in which llama.cpp can be compared with us."""
        return self.context

    # For `check`.

    def require(self, holds: bool, this_model_has: str) -> None:
        if not holds:
            raise UserError(
                f"{self.model_name} cannot be written as GGUF: it has {this_model_has}, and llama.cpp's "
                f"{self.name} does not. Export it to a folder, and serve that with transformers or vLLM."
            )

    def require_rope(self, *kinds: str) -> None:
        """YaRN counts only with the usual ends to its blend, which most architectures have built in."""
        rotary = self.rotary
        self.require(rotary.kind in kinds, f"RoPE of the type {rotary.kind}")
        if rotary.kind != "yarn":
            return
        self.require((rotary.slow_turns, rotary.fast_turns) == USUAL_YARN_TURNS, "its own beta_fast and beta_slow")
        self.say_if_yarn_is_rounded()

    def say_if_yarn_is_rounded(self) -> None:
        if not self.rotary.whole_pairs:
            logger.warning(
                "llama.cpp begins and ends YaRN's blend at whole pairs of columns, and this model does not. "
                "Its probabilities there differ a little, as do the base model's."
            )

    def require_heads_fill_hidden(self) -> None:
        spec = self.spec
        self.require(spec.heads * spec.head_dim == spec.hidden, "a head_dim that is not hidden_size / heads")

    def require_period(self, is_full: list[bool]) -> int:
        """n, where it is every nth layer that has full attention. llama.cpp can be told no other pattern."""
        period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
        is_even = is_full == [(i + 1) % period == 0 for i in range(len(is_full))]
        self.require(is_even, "full attention at uneven intervals")
        return period

    def end_context_at(self, windows: tuple[int | None, ...]) -> None:
        """For an architecture that ignores sliding windows. A text that fits in the window is computed rightly."""
        window = min(window or self.context for window in windows)
        if window >= self.context:
            return
        self.require(window >= SHORTEST_CONTEXT, f"a sliding window of {window:,} tokens")
        self.context = window
        logger.warning(
            f"llama.cpp's {self.name} has no sliding window, so the file's context is the window's {window:,}."
        )


def rope_settings(rotary: Rotary) -> Settings:
    settings: Settings = {"rope.dimension_count": rotary.width, "rope.freq_base": float(rotary.theta)}
    if rotary.kind in ("linear", "yarn"):
        settings["rope.scaling.type"] = rotary.kind
        settings["rope.scaling.factor"] = float(rotary.factor)
    if rotary.kind == "yarn":
        settings["rope.scaling.original_context_length"] = rotary.trained_length
        usual_gain = 1 + 0.1 * math.log(max(rotary.factor, 1))  # llama.cpp applies this by itself
        settings["rope.scaling.attn_factor"] = rotary.gain / usual_gain
    return settings


def rope_divisors(rotary: Rotary) -> Tensor:
    """How many times slower each pair turns than plain RoPE's. A huge number stops it."""
    cpu = torch.device("cpu")
    plain = Rotary(rotary.width, rotary.theta).frequencies(cpu)
    return (plain / rotary.frequencies(cpu)).clamp(max=1e30)


def expert_settings(experts: int, per_token: int, ffn: int) -> Settings:
    return {"expert_count": experts, "expert_used_count": per_token, "expert_feed_forward_length": ffn}


def plus_one(name: str) -> Rule:
    """For a norm that scales by 1 + weight. llama.cpp's all scale by the weight."""
    return Rule(name, change=lambda weight: weight + 1)
