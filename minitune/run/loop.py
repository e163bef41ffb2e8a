"""`python train.py`: the training loop, and the run's folder around it. With several GPUs, each runs all of it."""

import time
from contextlib import closing
from functools import partial

from minitune.config.settings import Config
from minitune.distributed.launch import on_every_rank
from minitune.distributed.ranks import Ranks
from minitune.errors import printable
from minitune.io.process import ignore_broken_pipe
from minitune.run.evaluator import Evaluator
from minitune.run.folder import RunFolder
from minitune.run.fork import Fork
from minitune.run.in_advance import run_teacher, run_towers, score_reference_in_advance
from minitune.run.job import Job, check_finished, explaining_out_of_memory, prepare
from minitune.run.metrics import MetricsLog
from minitune.run.samples import Samples
from minitune.run.saver import OnStep, Saver, saving_if_it_raises
from minitune.run.summary import summary
from minitune.run.summary_file import mend_ending, write_summary
from minitune.store.earlier import with_base
from minitune.trainer import Trainer
from minitune.training.schedule import Schedule


def fit(trainer: Trainer, schedule: Schedule, log: MetricsLog, evaluator: Evaluator, saver: Saver) -> None:
    """The training loop. Each step's examples and learning rate follow from the seed and its number alone."""
    for step in schedule.steps(after=trainer.steps_done):
        log.start_clock()
        metrics = trainer.forward_backward(step.examples)
        metrics |= trainer.optim_step(step.lr)
        log.step(step.number, metrics)

        evaluator.after_step(step.number)
        if evaluator.is_out_of_patience:  # early stopping
            return
        saver.save_if_due(step)
        if saver.must_stop:  # a signal has come, or the time is up
            return


def run(config: Config, restart: bool = False, fork: Fork | None = None, on_step: OnStep | None = None) -> None:
    """Trains, or carries on from the last checkpoint. `fork` has any custom objective, optimizer or layer."""
    with ignore_broken_pipe("stdout", "stderr"), saving_if_it_raises(on_step) as on_step:
        config = with_base(config)
        on_every_rank(config.train, partial(run_rank, config, restart, fork or Fork()), on_step)


def run_rank(config: Config, restart: bool, fork: Fork, ranks: Ranks) -> None:
    started = time.monotonic()
    fork.install(ranks)
    with closing(RunFolder(config, restart, ranks, fork)) as folder:
        if folder.finished:
            if ranks.is_main:
                check_finished(folder, fork)
                mend_ending(folder)
            result = printable(str(folder.result))
            print(f"This run has already finished: its result is {result}. Pass --restart to train it again.")
            return

        # Tokenise the data, build the model with no weights in it, and plan its memory. Only then fetch the weights.
        job = prepare(folder, fork)
        with explaining_out_of_memory(job.planned.plan):
            run_towers(job, folder)  # only images need one
            run_teacher(job, folder)  # only distillation has one
            with closing(Trainer(job.planned, optimizer=fork.make_optimizer)) as trainer:
                train_and_save(trainer, job, folder, started)


def train_and_save(trainer: Trainer, job: Job, folder: RunFolder, started: float) -> None:
    # While the model is still as it began. Then on to the last checkpoint, if this run was stopped before.
    folder.begin(job.planned.source, job.planned.source.identity(trainer.model), job.data)
    score_reference_in_advance(trainer, job, folder)
    samples = Samples(trainer, job, folder)  # a few answers from before training, to show at the end
    saver = Saver(trainer, job, folder, started)
    saver.restore()

    # Until all is on the disk, a signal only asks the run to stop.
    with saver.catching_signals(), MetricsLog(job, folder) as log:
        write_summary(job, folder, log.lines)
        evaluator = Evaluator(saver, log)
        with saver.saving_if_a_scorer_fails():
            evaluator.start()
            if not evaluator.is_out_of_patience:
                fit(trainer, job.schedule, log, evaluator, saver)
        log.bar.close()
        if trainer.steps_done < job.schedule.total and not evaluator.is_out_of_patience:
            write_summary(job, folder, log.lines)
            saver.report_stop()
            return

        # Save the last step's weights, or the best evaluation's.
        ending = evaluator.finish()
        write_summary(job, folder, log.lines, ending)

    samples.show_before_and_after()
    print(printable(summary(log.lines, job.schedule.total, folder, ending)))
