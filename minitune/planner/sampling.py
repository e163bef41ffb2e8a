"""What GRPO's sampling takes. It comes before a step's training passes, so the step's peak is the larger of the two.

The sampler takes as much of the spare memory as it can use, and this works out the same shares.
"""

import math
from collections import Counter
from dataclasses import dataclass

import torch

from minitune.config import Config
from minitune.hardware import Hardware
from minitune.models.decoder import Decoder
from minitune.ops.backend import ONEDNN
from minitune.ops.nf4 import NF4Weight
from minitune.planner.gpus import Rates
from minitune.sampling.sampler import LOGITS_BYTES, Sampler
from minitune.sampling.set_up import GPU_SLOTS, dense_bytes, share_out

KV_CACHE = "KV cache"


@dataclass(frozen=True)
class SamplingPlan:
    """One rank's part of a step."""

    parts: Counter[str]  # bytes, beyond those that are there between steps
    slots: int  # sequences that run together
    decoding_steps: int  # at most
    bytes_a_step: int  # that each of those reads

    def seconds(self, rates: Rates) -> float:
        return self.decoding_steps * self.bytes_a_step / rates.bytes


def plan_sampling(
    config: Config,
    model: Decoder,
    hardware: Hardware,
    n_prompts: int,
    prompt_tokens: int,
    cache_sizes: tuple[int, int],
    spare_bytes: int,
) -> SamplingPlan:
    """`cache_sizes` are the bytes of a row and of a state, in all the layers."""
    row_bytes, state_bytes = cache_sizes
    copies_bytes, cache_memory = share_out(model, spare_bytes)
    slot_bytes = config.grpo.max_tokens * row_bytes + state_bytes
    logits_bytes = model.spec.vocab * LOGITS_BYTES

    # The prompts take at most half of it, or else they are sampled a few at a time.
    prompt_bytes = prompt_tokens * row_bytes + state_bytes
    together = max(1, min(n_prompts, cache_memory // 2 // prompt_bytes))
    most_slots = min(together * config.grpo.samples, GPU_SLOTS if hardware.kind == "cuda" else Sampler.most_slots)
    slots = max(1, min(most_slots, (cache_memory - together * prompt_bytes) // (slot_bytes + logits_bytes)))

    cache_bytes = together * prompt_bytes + slots * slot_bytes
    parts = Counter({KV_CACHE: cache_bytes, "logits": slots * logits_bytes})
    if _gets_copies(model):
        parts["dense copies"] = copies_bytes
    decoding_steps = math.ceil(n_prompts * config.grpo.samples / slots) * config.grpo.max_tokens
    return SamplingPlan(parts, slots, decoding_steps, dense_bytes(model) + cache_bytes // 2)


def _gets_copies(model: Decoder) -> bool:
    """Frozen dense 16-bit weights need none on a GPU."""
    weights = [linear.weight for linear in model.linears().values()]
    needs_converting = any(isinstance(weight, NF4Weight) or weight.dtype == torch.float32 for weight in weights)
    return needs_converting or ONEDNN in model.backend.fast
