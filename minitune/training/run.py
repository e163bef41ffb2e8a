"""One run, from a config to a saved result. All that can be refused is checked before the download."""

import time
from contextlib import closing
from pathlib import Path

import torch

from minitune.config import Config
from minitune.data.dataset import load_dataset
from minitune.errors import Interrupted, notice
from minitune.hardware import DTYPE_NAMES, Hardware, detect
from minitune.models.decoder import Decoder
from minitune.training import layout, samples
from minitune.training.disk import written_whole
from minitune.training.folder import RunFolder
from minitune.training.loop import Trainer
from minitune.training.metrics import MetricsLog
from minitune.training.objective import Learner, Objective
from minitune.training.saver import Saver
from minitune.training.schedule import Schedule
from minitune.training.source import ModelSource
from minitune.weights.save import save_adapter, save_model


def run(
    config: Config, restart: bool = False, objective: Objective | None = None, hardware: Hardware | None = None
) -> Path | None:
    """Trains, or carries on from the last checkpoint. Returns the result's folder, or None after `train.max_time`."""
    with closing(RunFolder(config, restart)) as folder:
        if folder.finished:
            print(f"This run has already finished: its result is {folder.result}. Pass --restart to train it again.")
            return folder.result
        return _train(folder, objective or Objective(), hardware or detect(config.train.device))


def _train(folder: RunFolder, objective: Objective, hardware: Hardware) -> Path | None:
    config, train, started = folder.config, folder.config.train, time.monotonic()
    config.say_what_is_unused()
    device, dtype = (torch.device(hardware.kind), layout.choose_dtype(config.model.dtype, hardware, train.kernels))

    # The small files: config.json, the tokenizer and the data.
    source = ModelSource(config)
    spec, tokenizer = source.spec, source.tokenizer
    data = load_dataset(config.data, tokenizer, spec.vocab + spec.extra_tokens, train.seed, folder.started)
    schedule = Schedule(train, data.train)
    folder.check_resumable(data.hashes, schedule.total)
    longest = data.longest
    if longest > spec.max_positions:
        notice(f"The longest example has {longest:,} tokens, and the model was made for {spec.max_positions:,}.")

    # The model, with no weights in it yet, and how it will run.
    model = source.build(dtype, layout.checked_paths(train.kernels, hardware, device, dtype, spec))
    micro_tokens = layout.choose_micro_tokens(train.micro_tokens, hardware, longest)
    model.recompute = layout.choose_recompute(train.recompute, hardware, model, max(micro_tokens, longest))
    _announce(source, hardware, model, schedule, micro_tokens)
    folder.create()

    source.load(model, device, data.train)
    folder.begin(source.files.revision)
    shown = data.eval[: train.samples]
    before = samples.answer(model, tokenizer, shown)
    trainer, saver = Trainer(Learner(model, objective), train, micro_tokens), Saver(folder, data.hashes, started)
    log = MetricsLog(folder.metrics, schedule.total, folder.progress.step if folder.progress else 0)
    with closing(log), saver.catching_signals():
        reached = trainer.fit(schedule, data.eval, log, saver)
    if reached < schedule.total:
        print(f"Stopped and saved after step {reached:,} of {schedule.total:,}. Run the same command to carry on.")
        if saver.signal:
            raise Interrupted(saver.signal)
        return None

    with written_whole(folder.result) as result:
        (save_adapter if train.method == "lora" else save_model)(model, source.files, result)
        tokenizer.save(result)
        if data.template and config.data.chat_template != "auto":
            (result / "chat_template.jinja").write_text(data.template.source, encoding="utf-8")
    samples.show(tokenizer, shown, before, samples.answer(model, tokenizer, shown))
    if losses := log.eval_losses():
        print(f"Eval loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    print(f"Saved {folder.result}")
    return folder.result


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
