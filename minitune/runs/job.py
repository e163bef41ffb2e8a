"""Setting a run up. `prepare` settles all that it can before any weight is fetched, and `load_job` fetches them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from minitune.checks.choose import check_device
from minitune.checks.edits import edits_in_model
from minitune.config import Config
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.rows.labels import LABEL
from minitune.data.chats.tokens.tokenizer import stop_ids
from minitune.data.dataset import Dataset, find_sources, load_dataset
from minitune.data.preferences import advice_on_balance
from minitune.data.questions import PromptRows
from minitune.distributed.ranks import Ranks
from minitune.errors import RunError, UserError, counted, first_line, notice
from minitune.hardware import DTYPE_NAMES, Hardware, detect, is_out_of_memory, tune_for_cpu, tune_for_cuda, weakest
from minitune.models.decoder import Decoder
from minitune.objectives import choose_objective
from minitune.objectives.judging import Judge
from minitune.planner.advice import what_to_lower
from minitune.planner.layout import place
from minitune.planner.plan import GIB, Plan, Planner
from minitune.planner.workload import DataSample
from minitune.runs import trackers
from minitune.runs.changed_data import check_same_data, how_to_start_anew, misread_rows
from minitune.runs.earlier import open_source
from minitune.runs.folder import RunFolder
from minitune.runs.fork import Fork
from minitune.runs.replanning import plan_as_before
from minitune.runs.run_scorers import RunScorers
from minitune.training.objective import Learner
from minitune.training.schedule import Schedule
from minitune.weights.source import ModelSource
from minitune.weights.start import StartingWeights


@dataclass(frozen=True)
class Job:
    """A run that is ready for its weights."""

    config: Config
    source: ModelSource
    data: Dataset
    schedule: Schedule
    learner: Learner
    plan: Plan
    hardware: Hardware
    judge: Judge | None  # of the held-out answers
    rewards: tuple[PromptRows, Judge] | None  # of GRPO's samples

    @property
    def model(self) -> Decoder:
        return self.learner.model

    @property
    def stop_tokens(self) -> list[int]:
        return _stop_tokens(self.source, self.data)


def prepare(folder: RunFolder, fork: Fork, ranks: Ranks) -> Job:
    # The settings, against this machine.
    config = folder.config
    hardware = _weakest(detect(ranks.device.type), ranks)
    if hardware.kind == "cpu":
        tune_for_cpu()
    elif hardware.kind == "cuda":
        tune_for_cuda()
    config.say_what_is_unused()
    trackers.check_installed(config.train.report_to)
    check_device(config, hardware)
    objective = choose_objective(config, fork.objective, fork.advantages)
    scorers = RunScorers(config, fork)

    # The small files: config.json, the tokenizer and the data.
    with ranks.main_first():
        source = open_source(config)
        data = _load_data(folder, source, fork)
    _check_same_on_every_rank(ranks, "data", data.hashes)
    schedule = Schedule(config.train, data.train)
    folder.check_resumable(data, schedule.total)
    encoder = Encoder(source.tokenizer, data.template, config.data)
    judge, rewards = scorers.judges(data, encoder, _stop_tokens(source, data), schedule.total)

    # The model, with no weights in it yet, and how it will fit in memory.
    model = source.set_up(hardware, ranks)
    if not config.train.debug:
        folder.check_edits(edits_in_model(model.backend))
    sample = DataSample.of(schedule, data)

    def planner(config: Config, hardware: Hardware) -> Planner:
        is_forked = fork.objective is not None
        traced = objective if is_forked else choose_objective(config, None)  # `advantages` gets only real rewards
        return Planner(config, model, sample, hardware, ranks, traced, is_forked)

    if folder.progress is None:
        folder.manifest = replace(folder.manifest, in_use=hardware.in_use)
    plan = ranks.all_gather(plan_as_before(planner, config, hardware, folder.manifest.in_use))[0]
    if plan.problem:
        advice = what_to_lower(config, source.nf4, plan.at_peak)
        raise UserError(f"this job does not fit: {plan.problem}. {advice}")

    job = Job(config, source, data, schedule, Learner(model, objective), plan, hardware, judge, rewards)
    _announce(job, hardware, ranks)
    folder.create()
    return job


def check_finished(folder: RunFolder, fork: Fork) -> None:
    """A finished run stands for this command only if the data is still what it was trained on."""
    if not folder.ranks.is_main:
        return
    config = folder.config
    files_are_there = False
    try:
        hashes = folder.data_hashes()
        source = open_source(config)
        for key in ("data.train", "data.eval"):
            find_sources(key, config.data)
        files_are_there = True
        data = _load_data(folder, source, fork)
    except UserError as error:
        if files_are_there and not config.data.legacy:  # an earlier minitune took rows that are refused today
            raise
        notice(f"The data cannot be compared with what this run was trained on: {error}")
        return

    misread = misread_rows(data) if config.data.legacy and data.hashes != hashes else None
    if misread:
        notice(f"An earlier minitune trained this run, and misread {misread}.")
    else:
        check_same_data(data, hashes, folder.files, config)


def _stop_tokens(source: ModelSource, data: Dataset) -> list[int]:
    return stop_ids(source.tokenizer, data.template.stop_tokens if data.template else None, source.files)


def _load_data(folder: RunFolder, source: ModelSource, fork: Fork) -> Dataset:
    config = folder.config
    try:
        return load_dataset(
            config.data,
            source.tokenizer,
            source.vocab,
            config.train.seed,
            folder.started,
            fork.columns,
            config.train.objective,
        )
    except UserError as error:
        if config.data.legacy and folder.progress:
            raise UserError(f"{error} {how_to_start_anew(folder.files, config)}") from None
        raise


def load_job(job: Job, ranks: Ranks, mesh: Any) -> None:
    """`mesh` is what FSDP shards over, or None."""
    source = job.source
    if source.adapter:
        lora = source.adapter.settings(job.config.lora)
        in_full = f". Trained in full: {', '.join(lora.also_train)}" if lora.also_train else ""
        notice(
            f"Starting from {source.adapter.files.name}: rank {lora.rank}, alpha {lora.alpha:g}, "
            f"{len(lora.targets):,} layers, and lora.dropout {lora.dropout:g}{in_full}"
        )
    load = partial(source.load, job.model, ranks.device, job.data.train)
    place(job.learner, job.plan.layout, ranks.device, mesh, load)
    _check_same_on_every_rank(ranks, "model.name", source.checkpoint.fingerprint())
    if job.plan.keeps_start:
        job.model.swap_in_start = StartingWeights(job.model).swapped_in


@contextmanager
def explaining_out_of_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        leaner = f"train.memory={0.9 * plan.peak_bytes / GIB:.3g}GiB" if plan.is_traced else "train.recompute=all"
        raise RunError(
            f"{first_line(error).split('. ')[0]}. The last checkpoint, if there is one, is whole. Run again with "
            f"{leaner} for a leaner layout, or lower train.micro_tokens."
        ) from None


def _weakest(hardware: Hardware, ranks: Ranks) -> Hardware:
    """All ranks must choose alike, so they plan for the oldest card and the smallest memory."""
    ranks_on_a_machine = 1 + max(ranks.all_gather(ranks.local_rank))
    return weakest(ranks.all_gather(hardware.shared_by(ranks_on_a_machine)))


def _check_same_on_every_rank(ranks: Ranks, key: str, value: object) -> None:
    values = ranks.all_gather(value)
    for rank, theirs in enumerate(values):
        if theirs != values[0]:
            raise UserError(f"{key}: rank {rank} reads other contents than rank 0. Give every machine the same files.")


def _announce(job: Job, hardware: Hardware, ranks: Ranks) -> None:
    plan = job.plan
    spec = job.model.spec
    longest = job.data.longest
    n_trained = sum(p.numel() for p in job.model.parameters() if p.requires_grad)
    objective = job.config.train.objective
    by = "" if objective == "sft" else f", by {objective}"
    notice(
        f"{job.source.method} of {job.config.model.name}{by}: {n_trained:,} parameters, "
        f"{counted(job.schedule.total, 'step')}, lr {job.schedule.peak_lr:g}"
    )
    where = hardware.name if ranks.world_size == 1 else f"{ranks.world_size} ranks of {hardware.name}"
    notice(f"On {where}: {DTYPE_NAMES[job.model.dtype]}, {job.model.backend}")
    peak = f"Traced peak: {plan.peak_bytes / GIB:.2f} of {plan.budget / GIB:.2f} GiB"
    notice(f"Layout: {plan.layout.describe(spec.layers)}. {peak if plan.is_traced else 'Its memory is not traced.'}")

    if longest > spec.max_positions:
        notice(f"The longest example has {longest:,} tokens, and the model was made for {spec.max_positions:,}.")
    if job.config.train.micro_tokens != "auto" and longest > plan.layout.micro_tokens:
        notice(
            f"train.micro_tokens is {plan.layout.micro_tokens:,} and the longest example has {longest:,} tokens. "
            "An example is never split, so longer ones run alone. Lower data.max_length to bound them."
        )
    if job.data.form == "labels":
        settings = job.config.preference
        advice = advice_on_balance(job.data.train.numbers(LABEL), settings.good_weight, settings.bad_weight)
        if advice:
            notice(advice)
    if spec.balance_alpha:
        notice(
            f"The experts' balance loss is on (config.json weights it by {spec.balance_alpha:g}), and is logged as "
            "balance_loss. It counts every token of an example, so every token goes through every layer."
        )
    if hardware.kind == "mps":
        notice("minitune is untested on MPS. If a result looks wrong, compare it with train.device=cpu.")
