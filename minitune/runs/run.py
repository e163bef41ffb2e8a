"""One run, from a config to a saved result: prepare, load, train, save. Every rank does all four."""

import time
from contextlib import closing
from functools import partial

from minitune.config import Config
from minitune.data.chats.prompts import prompt_format_of
from minitune.data.chats.tokenizer import stop_ids
from minitune.distributed.group import mesh_of
from minitune.distributed.launch import on_every_rank
from minitune.distributed.ranks import Ranks
from minitune.errors import Interrupted, RunError, first_line
from minitune.hardware import is_out_of_memory
from minitune.io.atomic import atomic_folder
from minitune.io.signals import catching_signals
from minitune.planner import layout
from minitune.planner.plan import GIB
from minitune.runs import samples
from minitune.runs.folder import RunFolder, replaced_parts
from minitune.runs.job import Job, check_same_on_every_rank, prepare
from minitune.runs.metrics import MetricsLog
from minitune.runs.saver import Saver
from minitune.training.loop import Trainer
from minitune.training.objective import Learner, Objective
from minitune.training.optimizer import MakeOptimizer, make_optimizer
from minitune.weights.save import save_adapter, save_model


def run(
    config: Config, restart: bool = False, objective: Objective | None = None, optimizer: MakeOptimizer = make_optimizer
) -> None:
    """Trains, or carries on from the last checkpoint."""
    on_every_rank(config.train, partial(run_rank, config, restart, objective or Objective(), optimizer))


def run_rank(config: Config, restart: bool, objective: Objective, optimizer: MakeOptimizer, ranks: Ranks) -> None:
    started = time.monotonic()
    with closing(RunFolder(config, restart, ranks, replaced_parts(objective, optimizer))) as folder:
        if folder.finished:
            print(f"This run has already finished: its result is {folder.result}. Pass --restart to train it again.")
            return
        job = prepare(folder, ranks)
        try:
            with mesh_of(ranks, job.plan.layout.shard) as mesh:
                learner = Learner(job.model, objective)
                load = partial(job.source.load, job.model, ranks.device, job.data.train)
                base_hash = layout.place(learner, job.plan.layout, ranks.device, mesh, load)
                check_same_on_every_rank(ranks, "model.name", base_hash)
                folder.begin(
                    job.source.files.revision, base_hash, prompt_format_of(job.data.train, job.source.tokenizer)
                )
                trainer = Trainer(learner, folder.config.train, job.plan.packing, ranks, optimizer)
                _train_and_save(job, trainer, folder, Saver(folder, job.data.hashes, started))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"{first_line(error).split('. ')[0]}. The last checkpoint, if there is one, is whole. Run again with "
                f"train.memory={0.9 * job.plan.peak_bytes / GIB:.3g}GiB for a leaner layout, "
                "or lower train.micro_tokens."
            ) from None


def _train_and_save(job: Job, trainer: Trainer, folder: RunFolder, saver: Saver) -> None:
    tokenizer, template, total = job.source.tokenizer, job.data.template, job.schedule.total
    stops = stop_ids(tokenizer, template.stop_token if template else None, job.source.files)
    shown = job.data.eval[: trainer.config.samples]
    answer = partial(samples.answer, trainer.learner, tokenizer, shown, stops, trainer.ranks)

    before = answer()
    with MetricsLog(folder, total) as log, catching_signals(saver.acknowledge_signal) as saver.caught:
        reached = trainer.fit(job.schedule, job.data.eval, log, saver)
    if reached < total:
        print(f"Stopped and saved after step {reached:,} of {total:,}. Run the same command to carry on.")
        if saver.caught.number:
            raise Interrupted(saver.caught.number)
        return

    with atomic_folder(folder.result, trainer.ranks.is_main) as result:
        if trainer.config.method == "lora":
            save_adapter(job.model, job.source.files, result)
        else:
            save_model(job.model, job.source.files, result, tokenizer.bos, stops)
        if result:
            tokenizer.save(result, template.source if template else None)
    trainer.ranks.barrier()
    samples.show(tokenizer, shown, before, answer())
    print(log.summary())
