"""The settings of the objectives besides SFT, and the learning rate that suits each."""

import json
from dataclasses import dataclass
from typing import Literal

from minitune.config.kinds import Auto, Count, Length, NonNegative, Number, Positive, Smoothing
from minitune.errors import UserError

MOST_SAMPLES = 1024
MOST_GROUP_TOKENS = 2**20  # planning for so many takes a minute
MARKER_TOKENS = 32  # about the most that a template writes around a call and its result
AUTO_LR = {
    "sft": {"lora": 2e-4, "full": 2e-5},
    "dpo": {"lora": 1e-5, "full": 1e-6},
    "orpo": {"lora": 5e-5, "full": 5e-6},  # it teaches the chosen answers too, as SFT does
    "simpo": {"lora": 1e-5, "full": 1e-6},
    "kto": {"lora": 1e-5, "full": 1e-6},
    "grpo": {"lora": 1e-5, "full": 1e-6},
    "distill": {"lora": 1e-4, "full": 2e-5},
    "reward": {"lora": 1e-4, "full": 1e-5},
}


@dataclass(frozen=True)
class PreferenceConfig:
    """`preference:` the losses of DPO, ORPO, SimPO and KTO."""

    beta: Auto | Positive = "auto"
    loss: Literal["sigmoid", "ipo", "robust"] = "sigmoid"
    label_smoothing: Smoothing = 0.0
    sft_weight: NonNegative = 0.0
    margin: NonNegative = 0.5
    good_weight: Positive = 1.0
    bad_weight: Positive = 1.0

    def beta_for(self, objective: str) -> float:
        """SimPO's rewards are means over tokens, and so are far smaller than the sums of DPO and KTO."""
        if self.beta != "auto":
            return self.beta
        return 2.0 if objective == "simpo" else 0.1

    def unused_by(self, objective: str) -> list[str]:
        """The keys that are set, and that it does not read."""
        used = {
            "dpo": ["beta", "loss", "sft_weight", *(["label_smoothing"] if self.loss == "robust" else [])],
            "orpo": ["beta"],
            "simpo": ["beta", "margin", "label_smoothing", "sft_weight"],
            "kto": ["beta", "good_weight", "bad_weight"],
        }
        changed = [key for key, value in vars(self).items() if value != getattr(PreferenceConfig, key)]
        return [key for key in changed if key not in used.get(objective, [])]


@dataclass(frozen=True)
class GrpoConfig:
    """`grpo:` what is sampled for each prompt, and how it is rewarded."""

    rewards: tuple[str, ...] = ()
    reward_weights: tuple[Number, ...] = ()
    samples: Length = 8
    max_tokens: Count = 256
    temperature: Positive = 1.0
    beta: NonNegative = 0.0
    scale_rewards: bool = True
    mask_truncated: bool = False
    updates: Count = 1
    loss: Literal["dapo", "gspo", "cispo"] = "dapo"
    # An agent's.
    tools: tuple[str, ...] = ()
    environment: str | None = None
    max_turns: Count = 8
    max_result_tokens: Count = 256
    max_episode_tokens: Auto | Count = "auto"
    tool_seconds: Positive = 60.0

    def __post_init__(self) -> None:
        if self.samples > MOST_SAMPLES:
            raise UserError(f"grpo.samples is {self.samples:,}, and the most is {MOST_SAMPLES:,}. Lower it.")
        if self.samples * self.longest_answer > MOST_GROUP_TOKENS:
            key = "grpo.max_episode_tokens" if self.is_agent else "grpo.max_tokens"
            raise UserError(
                f"grpo.samples times {key} is {self.samples * self.longest_answer:,}, and a group's answers "
                f"may have {MOST_GROUP_TOKENS:,} tokens. Lower one."
            )
        if self.longest_answer < self.max_tokens:
            raise UserError("grpo.max_episode_tokens leaves no room for one turn of grpo.max_tokens. Raise it.")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise UserError(
                f"grpo.reward_weights has {len(self.reward_weights)} numbers, and grpo.rewards has "
                f"{len(self.rewards)} scorers. Give one for each."
            )
        if self.reward_weights and not any(self.reward_weights):
            raise UserError("every one of grpo.reward_weights is 0, so nothing would be learned. Raise one.")

    @property
    def is_agent(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def agent_overrides(self) -> dict[str, str]:
        """The `key=value` that names each part of an agent's code, by its key."""
        values = {"grpo.tools": self.tools, "grpo.environment": self.environment}
        return {key: f"{key}={json.dumps(value)}" for key, value in values.items() if value}

    @property
    def longest_answer(self) -> int:
        """The most tokens that follow a prompt: one answer's, or a whole episode's."""
        if not self.is_agent:
            return self.max_tokens
        if self.max_episode_tokens != "auto":
            return self.max_episode_tokens
        return self.max_turns * (self.max_tokens + self.max_result_tokens + MARKER_TOKENS)


@dataclass(frozen=True)
class DistillConfig:
    """`distill:` the teacher, whose answers it judges, and how its predictions are compared with the student's."""

    teacher: str | None = None
    quantize: Literal["auto", "nf4", "none"] = "auto"
    context: str | None = None
    on_policy: bool = False
    loss: Literal["auto", "forward_kl", "reverse_kl", "jsd"] = "auto"
    temperature: Positive = 1.0
    max_tokens: Count = 256

    def __post_init__(self) -> None:
        if self.teacher is None and self.quantize != "auto":
            raise UserError(
                "distill.quantize is set, and distill.teacher is not. Name a teacher, or set model.quantize."
            )
        if self.max_tokens > MOST_GROUP_TOKENS:
            raise UserError(
                f"distill.max_tokens is {self.max_tokens:,}, and the most is {MOST_GROUP_TOKENS:,}. Lower it."
            )

    @property
    def divergence(self) -> str:
        if self.loss != "auto":
            return self.loss
        return "reverse_kl" if self.on_policy else "forward_kl"
