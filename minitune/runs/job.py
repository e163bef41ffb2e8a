"""All that a run settles before any weight is fetched. Whatever can be refused is refused here."""

from dataclasses import dataclass, replace

from minitune.data.dataset import Dataset, load_dataset
from minitune.distributed.ranks import Ranks
from minitune.errors import UserError, notice
from minitune.hardware import DTYPE_NAMES, Hardware, detect, tune_for_cpu
from minitune.models.decoder import Decoder
from minitune.planner import layout
from minitune.planner.plan import GIB, DataSample, Plan, Planner, what_to_lower
from minitune.runs import trackers
from minitune.runs.folder import RunFolder
from minitune.training.schedule import Schedule
from minitune.weights.source import ModelSource


@dataclass(frozen=True)
class Job:
    source: ModelSource
    data: Dataset
    schedule: Schedule
    model: Decoder  # on the meta device
    plan: Plan


def prepare(folder: RunFolder, ranks: Ranks) -> Job:
    config, hardware = folder.config, _weakest(detect(ranks.device.type), ranks)
    if hardware.kind == "cpu":
        tune_for_cpu()
    config.say_what_is_unused()
    trackers.check_installed(config.train.report_to)
    layout.check_device(config, hardware)
    dtype = layout.choose_dtype(config.model.dtype, hardware, config.train.kernels)

    # The small files: config.json, the tokenizer and the data.
    with ranks.main_first():
        source = ModelSource(config)
        vocab = source.spec.vocab + source.spec.extra_tokens
        data = load_dataset(config.data, source.tokenizer, vocab, config.train.seed, folder.started)
    check_same_on_every_rank(ranks, "data", data.hashes)
    schedule = Schedule(config.train, data.train)
    folder.check_resumable(data.hashes, schedule.total)

    # The model, with no weights in it yet, and how it will run.
    model = source.build(dtype, layout.checked_backend(config, hardware, ranks, dtype, source.spec))
    plan = ranks.all_gather(Planner(config, model, DataSample.of(schedule, data), hardware, ranks).plan())[0]
    if plan.problem:
        advice = what_to_lower(config, source.nf4, plan.trace.at_peak)
        raise UserError(f"this job does not fit: {plan.problem}. {advice}")
    _announce(job := Job(source, data, schedule, model, plan), hardware, ranks)
    folder.create()
    return job


def _weakest(hardware: Hardware, ranks: Ranks) -> Hardware:
    """All ranks must choose alike, so they plan for the oldest card and the smallest memory."""
    local_rank = 1 + max(ranks.all_gather(ranks.local_rank))
    cards = ranks.all_gather(hardware.shared_by(local_rank))
    return replace(min(cards, key=lambda card: card.capability), memory=min(card.memory for card in cards))


def check_same_on_every_rank(ranks: Ranks, key: str, value: object) -> None:
    values = ranks.all_gather(value)
    if others := [rank for rank, theirs in enumerate(values) if theirs != values[0]]:
        raise UserError(f"{key}: rank {others[0]} reads other contents than rank 0. Give every machine the same files.")


def _announce(job: Job, hardware: Hardware, ranks: Ranks) -> None:
    source, data, schedule, model, plan = job.source, job.data, job.schedule, job.model, job.plan
    config, spec = source.config, source.spec
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    notice(
        f"{source.method} of {config.model.name}: {trained:,} parameters, {schedule.total:,} steps, "
        f"lr {schedule.peak_lr:g}"
    )
    where = hardware.name if ranks.world_size == 1 else f"{ranks.world_size} ranks of {hardware.name}"
    notice(f"On {where}: {DTYPE_NAMES[model.dtype]}, {model.backend}")
    peak = f"{plan.peak_bytes / GIB:.2f} of {plan.budget / GIB:.2f} GiB"
    notice(f"Layout: {plan.layout.describe(spec.layers)}. Traced peak: {peak}")
    if data.longest > spec.max_positions:
        notice(f"The longest example has {data.longest:,} tokens, and the model was made for {spec.max_positions:,}.")
    if config.train.micro_tokens != "auto" and data.longest > plan.layout.micro_tokens:
        notice(
            f"train.micro_tokens is {plan.layout.micro_tokens:,} and the longest example has {data.longest:,} tokens. "
            "An example is never split, so longer ones run alone. Lower data.max_length to bound them."
        )
    if alpha := spec.balance_alpha:
        notice(
            f"The experts' balance loss is on (aux_loss_alpha {alpha:g} in config.json), and is logged as "
            "balance_loss. It counts every token of an example, so every token goes through every layer."
        )
    if hardware.kind == "mps":
        notice("minitune is untested on MPS. If a result looks wrong, compare it with train.device=cpu.")
