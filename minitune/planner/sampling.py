"""What a step's sampling takes. It comes before a step's training passes, so the step's peak is the larger of the two.

The sampler takes as much of the spare memory as it can use, and this works out the same shares.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from minitune.config.objectives import GrpoConfig
from minitune.hardware import Hardware
from minitune.layers.experts import grouped_projections
from minitune.models.decoder import Decoder
from minitune.ops.backend import ONEDNN
from minitune.ops.nf4 import NF4Weight
from minitune.planner.gpus import Rates
from minitune.sampling.sampler import most_slots_on, scratch_bytes
from minitune.training.generation import bytes_kept_whole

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


class SamplingJob(NamedTuple):
    """What one rank has to sample in a step."""

    n_prompts: int
    prompt_tokens: int
    row_bytes: int  # of the cache, in all the layers
    state_bytes: int


def plan_sampling(
    config: GrpoConfig, job: SamplingJob, model: Decoder, hardware: Hardware, memory: int, is_sharded: bool
) -> SamplingPlan:
    """`memory` is what is spare. It goes to a sharded model's whole weights, then the cache, and then dense copies."""
    parts: Counter[str] = Counter()
    if is_sharded:
        parts += Counter({"gathered weights": bytes_kept_whole(model, memory)})  # which leaves out a zero
    cache_memory = max(0, memory - parts.total())
    slot_bytes = config.longest_answer * job.row_bytes + job.state_bytes
    slot_scratch = scratch_bytes(model.spec, job.state_bytes)

    # The prompts take at most half of it, or else they are sampled a few at a time.
    prompt_bytes = job.prompt_tokens * job.row_bytes + job.state_bytes
    together = max(1, min(job.n_prompts, cache_memory // 2 // prompt_bytes))
    most_slots = min(together * config.samples, most_slots_on(hardware.kind))
    slots = max(1, min(most_slots, (cache_memory - together * prompt_bytes) // (slot_bytes + slot_scratch)))
    parts[KV_CACHE] = together * prompt_bytes + slots * slot_bytes
    parts["logits"] = slots * slot_scratch

    n_weights = model.head.numel() + sum(linear.inputs * linear.outputs for linear in model.linears().values())
    dense_bytes = n_weights * model.dtype.itemsize
    if _gets_copies(model):
        in_experts = sum(one.inputs * one.outputs for linears, *_ in grouped_projections(model) for one in linears)
        parts["dense copies"] = min(dense_bytes - in_experts * model.dtype.itemsize, max(0, memory - parts.total()))
    n_turns = config.max_turns if config.is_agent else 1
    decoding_steps = math.ceil(job.n_prompts * config.samples / slots) * config.max_tokens * n_turns
    return SamplingPlan(parts, slots, decoding_steps, dense_bytes + parts[KV_CACHE] // 2)


def _gets_copies(model: Decoder) -> bool:
    """Frozen dense 16-bit weights need none on a GPU."""
    weights = [linear.weight for linear in model.linears().values()]
    needs_converting = any(isinstance(weight, NF4Weight) or weight.dtype == torch.float32 for weight in weights)
    return needs_converting or ONEDNN in model.backend.fast
