"""The weights of a model before and after its training. Each is loaded when first used, and all share the memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Literal

import torch

from minitune.batch import Batch
from minitune.data.encoder import Encoder
from minitune.distributed.ranks import local_bytes
from minitune.errors import RunError, UserError, logger
from minitune.frozen.reward_scorer import RewardScorer
from minitune.hardware import Hardware, detect
from minitune.planner.planned_model import plan_for_inference
from minitune.sampling.kv_cache import CacheView
from minitune.sampling.sampler import Sampler, most_slots_on
from minitune.store.origin import Origin
from minitune.trainer import Trainer
from minitune.weights.source import ModelSource

# The raw model; that with the model.adapter which the run began from, if it had one; and the result.
Stage = Literal["base", "start", "tuned"]


class Stages:
    """A trainer and a sampler for each stage of one model."""

    def __init__(self, origin: Origin, encoder: Encoder) -> None:
        self.origin = origin
        self.encoder = encoder
        self.loaded: dict[Stage, Trainer] = {}
        self.samplers: dict[Stage, Sampler] = {}
        self.reward_models: dict[str, RewardScorer] = {}  # which take memory beside them

    def trainer(self, stage: Stage) -> Trainer:
        """Use it inside `as_stage`."""
        source = self.origin.source
        if stage != "tuned" and source.spec.reward_head:
            raise UserError("a reward model's base has no head to score with. Ask for the model itself.")
        if stage != "tuned" and self.origin.base is None:
            name = source.config.model.name
            raise UserError(f"{name} is not a run or an adapter, so it has no base to compare with.")
        if stage == "start":  # it is not kept, since it is only ever scored
            return self._load(self.origin.start_source())
        if source.trained and source.trained.are_only_adapters:  # the base needs no second model
            stage = "tuned"

        if stage not in self.loaded:
            damage = self.origin.damage if stage == "tuned" else None
            if damage:  # looking at it does no harm, and may show whether it matters
                logger.warning(damage)
            self.loaded[stage] = self._load(source if stage == "tuned" else self.origin.base_source())
        return self.loaded[stage]

    def as_stage(self, stage: Stage, trainer: Trainer) -> Callable[[], AbstractContextManager[None]]:
        """The tuned model is the base while its adapters are off."""
        is_tuned = trainer is self.loaded.get("tuned")
        return trainer.model.adapters_off if stage == "base" and is_tuned else nullcontext

    def sampler(self, stage: Stage, trainer: Trainer) -> Sampler:
        """It is kept, and with it the dense copies that it makes. It gets the memory that the others' leave."""
        sampler = self.samplers.get(stage) or self._new_sampler(stage, trainer)
        if stage != "start":
            self.samplers[stage] = sampler
        held = {trainer, *self.loaded.values()}
        tensors = [x for one in held for x in (*one.model.parameters(), *one.model.buffers())]
        in_use = local_bytes(tensors, trainer.ranks.device)
        in_use += sum(one.copies.n_bytes for one in self.samplers.values() if one.copies and one is not sampler)
        in_use += sum(one.n_bytes for one in self.reward_models.values() if one.ranks)
        sampler.memory = trainer.planned.plan.sampling_memory(in_use)
        return sampler

    def drop_copies(self, but: Stage | None = None) -> None:
        """Frees the dense copies that generating has made, so that another stage has room for its own."""
        self.samplers = {stage: sampler for stage, sampler in self.samplers.items() if stage == but}

    def not_finite(self, what_is: str, stage: Stage) -> RunError:
        whose = "model's" if self.origin.base is None else f"{stage} model's"
        return RunError(
            f"the {whose} {what_is} not finite. If it overflows in fp16, add model.dtype=fp32. "
            "If its training diverged, train it again with a lower train.lr."
        )

    def _new_sampler(self, stage: Stage, trainer: Trainer) -> Sampler:
        as_stage = self.as_stage(stage, trainer)

        def next_logits(batch: Batch, kv_cache: CacheView) -> torch.Tensor:
            with as_stage(), torch.inference_mode():
                return trainer.model.next_logits(batch, kv_cache)

        device = trainer.ranks.device
        return Sampler(
            trainer.model.eval(),
            next_logits,
            device,
            memory=0,
            most_slots=most_slots_on(device.type),
            prefill_tokens=trainer.planned.plan.prefill_tokens,
            if_not_finite=str(self.not_finite("logits are", stage)),
        )

    @cached_property
    def _hardware(self) -> Hardware:
        """As it was before any weight was loaded."""
        return detect(self.origin.source.config.train.device)

    def _load(self, source: ModelSource) -> Trainer:
        self.drop_copies()
        return Trainer(plan_for_inference(source, self.encoder, self._hardware))
