"""One run, from a config to a saved result. All that can be refused is checked before the download."""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from minitune.config import Config
from minitune.data.dataset import Dataset, load_dataset
from minitune.errors import Interrupted, RunError, UserError, first_line, notice
from minitune.hardware import DTYPE_NAMES, Hardware, detect, is_out_of_memory, tune_for_cpu
from minitune.models.decoder import Decoder
from minitune.ranks import Ranks
from minitune.training import layout, samples
from minitune.training.disk import written_whole
from minitune.training.folder import RunFolder
from minitune.training.launch import mesh_of, on_every_rank
from minitune.training.loop import Trainer
from minitune.training.metrics import MetricsLog
from minitune.training.objective import Learner, Objective
from minitune.training.plan import GIB, Plan, Planner, Sample, what_to_lower
from minitune.training.saver import Saver
from minitune.training.schedule import Schedule
from minitune.training.signals import catching_signals
from minitune.training.source import ModelSource
from minitune.weights.save import save_adapter, save_model


def run(
    config: Config, restart: bool = False, objective: Objective | None = None, hardware: Hardware | None = None
) -> Path | None:
    """Trains, or carries on from the last checkpoint. Returns the result's folder, or None after `train.max_time`."""
    return on_every_rank(config.train, partial(run_rank, config, restart, objective or Objective(), hardware))


def run_rank(
    config: Config, restart: bool, objective: Objective, hardware: Hardware | None, ranks: Ranks
) -> Path | None:
    started = time.monotonic()
    with closing(RunFolder(config, restart, ranks)) as folder:
        if folder.finished:
            print(f"This run has already finished: its result is {folder.result}. Pass --restart to train it again.")
            return folder.result
        config, hardware = folder.config, _weakest(hardware or detect(ranks.device.type), ranks)
        if hardware.kind == "cpu":
            tune_for_cpu()
        config.say_what_is_unused()
        layout.check_device(config, hardware)
        dtype = layout.choose_dtype(config.model.dtype, hardware, config.train.kernels)

        # The small files: config.json, the tokenizer and the data.
        with ranks.in_turn():
            source = ModelSource(config)
            vocab = source.spec.vocab + source.spec.extra_tokens
            data = load_dataset(config.data, source.tokenizer, vocab, config.train.seed, folder.started)
        _same_on_every_rank(ranks, "data", data.hashes)
        schedule = Schedule(config.train, data.train)
        folder.check_resumable(data.hashes, schedule.total)

        # The model, with no weights in it yet, and how it will run.
        model = source.build(dtype, layout.checked_paths(config, hardware, ranks, dtype, source.spec))
        plan = ranks.gather(Planner(config, model, source.nf4, Sample.of(schedule, data), hardware, ranks).plan())[0]
        if plan.problem:
            raise UserError(
                f"this job does not fit: {plan.problem}. {what_to_lower(config, source.nf4, plan.trace.at_peak)}"
            )
        _announce(source, hardware, ranks, model, data, schedule, plan)
        folder.create()

        learner = Learner(model, objective)
        try:
            with mesh_of(ranks, plan.layout.shard) as mesh:
                load = partial(source.load, model, ranks.device, data.train)
                base_hash = layout.place(learner, plan.layout, ranks.device, mesh, load)
                _same_on_every_rank(ranks, "model.name", base_hash)
                folder.begin(source.files.revision, base_hash)
                saver = Saver(folder, data.hashes | {"model": base_hash}, started)
                return _train(Trainer(learner, config.train, plan.packing, ranks), schedule, source, data, saver)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"{first_line(error).split('. ')[0]}. The last checkpoint, if there is one, is whole. Run again with "
                f"train.memory={0.9 * plan.peak_bytes / GIB:.3g}GiB for a leaner layout, or lower train.micro_tokens."
            ) from None


def _train(trainer: Trainer, schedule: Schedule, source: ModelSource, data: Dataset, saver: Saver) -> Path | None:
    folder, ranks, learner, tokenizer = saver.folder, trainer.ranks, trainer.learner, source.tokenizer
    shown = data.eval[: trainer.config.samples]
    before = samples.answer(learner, tokenizer, shown, ranks)
    done = folder.progress.step if folder.progress else 0
    log = MetricsLog(folder.metrics if ranks.is_first else None, schedule.total, done)
    with closing(log), catching_signals(saver.acknowledge_signal) as saver.caught:
        reached = trainer.fit(schedule, data.eval, log, saver)
    if reached < schedule.total:
        print(f"Stopped and saved after step {reached:,} of {schedule.total:,}. Run the same command to carry on.")
        if saver.caught.number:
            raise Interrupted(saver.caught.number)
        return None

    with written_whole(folder.result, ranks.is_first) as result:
        (save_adapter if trainer.config.method == "lora" else save_model)(learner.model, source.files, result)
        if result:
            tokenizer.save(result)
        if result and data.template and folder.config.data.chat_template != "auto":
            (result / "chat_template.jinja").write_text(data.template.source, encoding="utf-8")
    ranks.wait()
    samples.show(tokenizer, shown, before, samples.answer(learner, tokenizer, shown, ranks))
    if losses := log.eval_losses():
        print(f"Eval loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    print(f"Saved {folder.result}")
    return folder.result


def _weakest(hardware: Hardware, ranks: Ranks) -> Hardware:
    """All ranks must choose alike, so they plan for the oldest card and the smallest memory."""
    on_node = 1 + max(ranks.gather(ranks.on_node))
    cards = ranks.gather(hardware.shared_by(on_node))
    return replace(min(cards, key=lambda card: card.capability), memory=min(card.memory for card in cards))


def _same_on_every_rank(ranks: Ranks, key: str, value: object) -> None:
    values = ranks.gather(value)
    if others := [rank for rank, theirs in enumerate(values) if theirs != values[0]]:
        raise UserError(f"{key}: rank {others[0]} reads other contents than rank 0. Give every machine the same files.")


def _announce(
    source: ModelSource, hardware: Hardware, ranks: Ranks, model: Decoder, data: Dataset, schedule: Schedule, plan: Plan
) -> None:
    config, spec = source.config, source.spec
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    notice(
        f"{source.method} of {config.model.name}: {trained:,} parameters, {schedule.total:,} steps, "
        f"lr {schedule.peak_lr:g}"
    )
    notice(
        f"On {f'{ranks.size} ranks of ' * (ranks.size > 1)}{hardware.name}: {DTYPE_NAMES[model.dtype]}, {model.paths}"
    )
    notice(
        f"Layout: {plan.layout.describe(spec.layers)}. Traced peak: "
        f"{plan.peak_bytes / GIB:.2f} of {plan.budget / GIB:.2f} GiB"
    )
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
