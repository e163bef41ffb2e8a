"""The settings of the objectives besides SFT, and the learning rate that suits each."""

from dataclasses import dataclass
from typing import Literal

from minitune.config.kinds import Auto, Count, Length, NonNegative, Number, Positive, Smoothing
from minitune.errors import UserError

MOST_SAMPLES = 1024
MOST_GROUP_TOKENS = 2**20  # planning for so many takes a minute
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

    def __post_init__(self) -> None:
        if self.samples > MOST_SAMPLES:
            raise UserError(f"grpo.samples is {self.samples:,}, and the most is {MOST_SAMPLES:,}. Lower it.")
        if self.samples * self.max_tokens > MOST_GROUP_TOKENS:
            raise UserError(
                f"grpo.samples times grpo.max_tokens is {self.samples * self.max_tokens:,}, and a group's answers, "
                f"which are trained in one pass, may have {MOST_GROUP_TOKENS:,} tokens. Lower one."
            )
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise UserError(
                f"grpo.reward_weights has {len(self.reward_weights)} numbers, and grpo.rewards has "
                f"{len(self.rewards)} scorers. Give one for each."
            )
        if self.reward_weights and not any(self.reward_weights):
            raise UserError("every one of grpo.reward_weights is 0, so nothing would be learned. Raise one.")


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
