"""A model that is ready for its weights: built on the meta device, checked against the machine, and known to fit.

All that can be refused is refused here, before any weight is fetched. A `Trainer` then loads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from minitune.agents.agent import Agent, find_agent
from minitune.allocator import tune_for_cpu, tune_for_cuda
from minitune.checks.choose import check_device
from minitune.config.reader import read_config
from minitune.config.settings import Config
from minitune.data.encoder import Encoder
from minitune.distributed.group import only_main_prints
from minitune.distributed.launch import join_ranks
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, logger
from minitune.frozen.models import FrozenModels
from minitune.hardware import DTYPE_NAMES, GIB, Hardware, detect, device_kind, weakest
from minitune.models.decoder import Decoder
from minitune.planner.advice import what_to_lower
from minitune.planner.layout import Layout, place
from minitune.planner.plan import Plan, Planner, budget_of, shortcuts_of
from minitune.planner.timeline import Trace
from minitune.planner.workload import DataSample
from minitune.scorers.user_code import UserCode, without_functions
from minitune.store.earlier import open_source, with_base
from minitune.training.objective import Objective, Root
from minitune.training.objectives import choose_objective
from minitune.training.rewards import Rewards, find_rewards
from minitune.weights.image_features import ImageFeatures
from minitune.weights.new_tokens import UsedTokens
from minitune.weights.source import ModelSource

SAME_FILES = "Give every machine the same files."
INFERENCE_TOKENS = 2048  # in a micro-batch, unless train.micro_tokens says otherwise


@dataclass(frozen=True)
class PlannedModel:
    """All that a `Trainer` is made from."""

    source: ModelSource
    encoder: Encoder
    model: Decoder
    plan: Plan
    hardware: Hardware
    ranks: Ranks
    objective: Objective
    used_tokens: UsedTokens | None  # None for a model that is not to be trained
    rewards: Rewards | None = None
    frozen: FrozenModels = field(default_factory=FrozenModels)
    agent: Agent | None = None

    def load(self, root: Root, mesh: Any, stacks_adapters: bool) -> None:
        """Fetches the weights, and puts each where the plan keeps it. `mesh` is what FSDP shards over, or None."""
        source = self.source
        if source.adapter and self.used_tokens:
            lora = source.adapter.settings(source.config.lora)
            in_full = f". Trained in full: {', '.join(lora.also_train)}" if lora.also_train else ""
            logger.info(
                f"Starting from {source.adapter.files.name}: rank {lora.rank}, alpha {lora.alpha:g}, "
                f"{len(lora.targets):,} layers, and lora.dropout {lora.dropout:g}{in_full}"
            )
        if isinstance(self.model.images, ImageFeatures):
            self.model.images.writes = self.used_tokens is not None
        self.frozen.load(self.ranks)
        device = self.ranks.device
        load = partial(source.load, self.model, device, self.used_tokens)
        place(root, self.plan.layout, device, mesh, load, stacks_adapters)
        identity = source.identity(self.model)
        if self.ranks.world_size > 1:
            self.ranks.check_same(identity.of_files, "model.name", SAME_FILES)
        if self.ranks.is_main:
            source.check_base(identity)

    def announce(self, about_the_run: str = "") -> None:
        config = self.source.config
        spec = self.model.spec
        n_trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        by = "" if config.train.objective == "sft" else f", by {config.train.objective}"
        logger.info(f"{self.source.method} of {config.model.name}{by}: {n_trained:,} parameters{about_the_run}")
        n_ranks = self.ranks.world_size
        where = self.hardware.name if n_ranks == 1 else f"{n_ranks} ranks of {self.hardware.name}"
        logger.info(f"On {where}: {DTYPE_NAMES[self.model.dtype]}, {self.model.backend}")
        plan = self.plan
        peak = f"Traced peak: {plan.peak_bytes / GIB:.2f} of {plan.budget / GIB:.2f} GiB"
        logger.info(
            f"Layout: {plan.layout.describe(spec.layers)}. {peak if plan.is_traced else 'Its memory is not traced.'}"
        )
        if plan.advice:
            logger.warning(plan.advice)

        if spec.balance_alpha:
            logger.info(
                f"The experts' balance loss is on (config.json weights it by {spec.balance_alpha:g}), and is logged as "
                "balance_loss. It counts every token of an example, so every token goes through every layer."
            )
        if self.hardware.kind == "mps":
            logger.warning("minitune is untested on MPS. If a result looks wrong, compare it with train.device=cpu.")


def plan_without_data(origin: str | Path | Mapping[str, Any], overrides: Sequence[str]) -> PlannedModel:
    """For a program's own loop. It is planned for any examples of up to data.max_length."""
    origin, functions = without_functions(origin, ["grpo.rewards", "grpo.tools", "grpo.environment"])
    config = read_config(origin if isinstance(origin, Mapping) else Path(origin), overrides, needs_data=False)
    config = with_base(config)
    ranks = join_ranks(config.train)
    with only_main_prints(ranks):
        hardware = check_machine(config, ranks)
        objective = replace(choose_objective(config, None), reference=None)  # with no data, none is scored in advance
        with ranks.main_first():
            source = open_source(config)
            encoder = source.encoder()
            frozen = FrozenModels.of(source, encoder, has_schedule=False)
        stops = source.stop_tokens(encoder.template)
        code = UserCode(functions)
        agent = find_agent(config.sampled, code, encoder, stops)
        scorers = find_rewards(config, code, frozen.reward_models, agent)
        rewards = Rewards(scorers, config.grpo.reward_weights, encoder, stops, ranks) if scorers else None

        model = source.set_up(hardware, ranks, generates=True)
        sample = DataSample.assumed(config)
        frozen.set_up(hardware, ranks)
        planner = Planner(config, model, sample, hardware, ranks, objective, frozen=frozen)
        plan = agreed_plan(planner.plan(), source, ranks, sample)
        if config.train.micro_tokens == "auto":  # the longest example fits, so shorter ones may fill as much
            plan = plan.with_micro_tokens(max(plan.layout.micro_tokens, config.data.planned_length))
        plan = replace(plan, keeps_start=plan.keeps_start or model.trains_only_adapters)
        used_tokens = UsedTokens.of_template(encoder.template, source.tokenizer)
        planned = PlannedModel(
            source, encoder, model, plan, hardware, ranks, objective, used_tokens, rewards, frozen, agent
        )
        planned.announce()
    return planned


def plan_for_inference(source: ModelSource, encoder: Encoder, hardware: Hardware) -> PlannedModel:
    """For `eval` and `generate`: on one device, and with nothing to trace, since no activation is kept."""
    config = source.config.train
    ranks = Ranks(torch.device(device_kind(config.device)))
    source.images = encoder.images  # a run's base reads the same examples
    model = source.set_up(hardware, ranks, generates=True)
    size = INFERENCE_TOKENS if config.micro_tokens == "auto" else config.micro_tokens
    layout = Layout(size, recomputed=0, shard=False, offload="none")
    packing = replace(shortcuts_of(model, config), micro_tokens=size)
    plan = Plan(layout, packing, Trace(), 0, budget_of(config, hardware), None, keeps_start=False, is_traced=False)
    return PlannedModel(source, encoder, model, plan, hardware, ranks, Objective(), used_tokens=None)


def check_machine(config: Config, ranks: Ranks) -> Hardware:
    """All ranks must choose alike, so they plan for the oldest GPU and the smallest memory."""
    ranks_on_a_machine = 1 + max(ranks.all_gather(ranks.local_rank))
    hardware = weakest(ranks.all_gather(detect(ranks.device.type).shared_by(ranks_on_a_machine)))
    if hardware.kind == "cpu":
        tune_for_cpu()
    elif hardware.kind == "cuda":
        tune_for_cuda()
    config.warn_of_unused_keys()
    check_device(config, hardware)
    return hardware


def agreed_plan(own: Plan, source: ModelSource, ranks: Ranks, sample: DataSample) -> Plan:
    """Rank 0's, if it fits."""
    plan = ranks.from_main(own)
    if plan.problem:
        advice = what_to_lower(source.config, source.nf4, plan, sample)
        raise UserError(f"this job does not fit: {plan.problem}. {advice}")
    return plan
