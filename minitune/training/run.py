"""One run, from a config to a saved result. All that can be refused is checked before the download."""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from minitune.config import Config
from minitune.data.dataset import load_dataset
from minitune.errors import Interrupted, RunError, UserError, first_line, notice
from minitune.hardware import DTYPE_NAMES, Hardware, detect
from minitune.models.decoder import Decoder
from minitune.ranks import Ranks
from minitune.training import layout, samples
from minitune.training.disk import written_whole
from minitune.training.folder import RunFolder
from minitune.training.launch import on_every_rank
from minitune.training.loop import Trainer
from minitune.training.metrics import MetricsLog
from minitune.training.objective import Learner, Objective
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
    with closing(RunFolder(config, restart, ranks)) as folder:
        if folder.finished:
            print(f"This run has already finished: its result is {folder.result}. Pass --restart to train it again.")
            return folder.result
        cards = ranks.gather(hardware or detect(ranks.device.type))  # all must choose alike, so the weakest decides
        weakest = replace(min(cards, key=lambda card: card.capability), memory=min(card.memory for card in cards))
        try:
            return _train(folder, objective, weakest, ranks)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{first_line(error).split('. ')[0]}. Set train.recompute=all or model.quantize=nf4, "
                "or lower train.micro_tokens and data.max_length."
            ) from None


def _train(folder: RunFolder, objective: Objective, hardware: Hardware, ranks: Ranks) -> Path | None:
    config, train, started = folder.config, folder.config.train, time.monotonic()
    config.say_what_is_unused()
    layout.check_device(config, hardware)
    dtype = layout.choose_dtype(config.model.dtype, hardware, train.kernels)

    # The small files: config.json, the tokenizer and the data.
    with ranks.in_turn():
        source = ModelSource(config)
        spec, tokenizer = source.spec, source.tokenizer
        data = load_dataset(config.data, tokenizer, spec.vocab + spec.extra_tokens, train.seed, folder.started)
    _same_on_every_rank(ranks, "data", data.hashes)
    schedule = Schedule(train, data.train)
    folder.check_resumable(data.hashes, schedule.total)
    longest = data.longest
    if longest > spec.max_positions:
        notice(f"The longest example has {longest:,} tokens, and the model was made for {spec.max_positions:,}.")

    # The model, with no weights in it yet, and how it will run.
    model = source.build(dtype, layout.checked_paths(config, hardware, ranks, dtype, spec))
    learner, shard = Learner(model, objective), layout.choose_shard(train, hardware, model, ranks)
    micro_tokens = layout.choose_micro_tokens(train.micro_tokens, hardware, longest)
    model.recompute = layout.choose_recompute(train.recompute, hardware, model, max(micro_tokens, longest))
    _announce(source, hardware, model, schedule, micro_tokens)
    if ranks.size > 1:
        notice(f"{ranks.size} ranks")
    folder.create()

    if shard:
        from torch.distributed.device_mesh import init_device_mesh

        from minitune.training.sharding import Sharder  # FSDP is slow to import

        sharder = Sharder(
            learner, init_device_mesh(ranks.device.type, (ranks.size,)), ranks.device, train.offload == "all"
        )
        base_hash = source.load(model, ranks.device, data.train, sharder.take)
        sharder.finish()
    else:
        base_hash = source.load(model, ranks.device, data.train)
    _same_on_every_rank(ranks, "model.name", base_hash)
    folder.begin(source.files.revision, base_hash)

    shown = data.eval[: train.samples]
    before = samples.answer(learner, tokenizer, shown, ranks)
    trainer = Trainer(learner, train, micro_tokens, ranks)
    saver = Saver(folder, data.hashes | {"model": base_hash}, started)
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
        (save_adapter if train.method == "lora" else save_model)(model, source.files, result)
        if result:
            tokenizer.save(result)
        if result and data.template and config.data.chat_template != "auto":
            (result / "chat_template.jinja").write_text(data.template.source, encoding="utf-8")
    ranks.wait()
    samples.show(tokenizer, shown, before, samples.answer(learner, tokenizer, shown, ranks))
    if losses := log.eval_losses():
        print(f"Eval loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    print(f"Saved {folder.result}")
    return folder.result


def _same_on_every_rank(ranks: Ranks, key: str, value: object) -> None:
    values = ranks.gather(value)
    if others := [rank for rank, theirs in enumerate(values) if theirs != values[0]]:
        raise UserError(f"{key}: rank {others[0]} reads other contents than rank 0. Give every machine the same files.")


def _announce(source: ModelSource, hardware: Hardware, model: Decoder, schedule: Schedule, micro_tokens: int) -> None:
    config = source.config
    method = "Full fine-tuning" if config.train.method == "full" else "QLoRA" if source.nf4 else "LoRA"
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    notice(
        f"{method} of {config.model.name}: {trained:,} parameters, {schedule.total:,} steps, lr {schedule.peak_lr:g}"
    )
    notice(
        f"On {hardware.name}: {DTYPE_NAMES[model.dtype]}, {model.paths}, micro_tokens {micro_tokens:,}, "
        f"recompute {'all' if model.recompute else 'none'}"
    )
    if alpha := model.spec.balance_alpha:
        notice(
            f"The experts' balance loss is on (aux_loss_alpha {alpha:g} in config.json), and is logged as "
            "balance_loss. It counts every token of an example, so every token goes through every layer."
        )
    if hardware.kind == "mps":
        notice("minitune is untested on MPS. If a result looks wrong, compare it with train.device=cpu.")
