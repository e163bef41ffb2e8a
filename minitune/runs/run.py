"""One run, from a config to a saved result: prepare, load, train, save. With several GPUs, every rank does all four.

This is the training loop's caller. A `Job` holds what is trained: the data, the schedule of steps, the model and the
plan for its memory. A `Fork` holds what a researcher's program has replaced, such as the objective: usually nothing.
"""

import time
from contextlib import closing
from functools import partial

from minitune.config import Config
from minitune.distributed.group import mesh_of
from minitune.distributed.launch import on_every_rank
from minitune.distributed.ranks import Ranks
from minitune.errors import printable
from minitune.io.terminal import outliving
from minitune.runs.callback import OnStep, saving_if_it_raises
from minitune.runs.earlier import with_base
from minitune.runs.finite import check_eval_loss
from minitune.runs.folder import RunFolder
from minitune.runs.fork import Fork
from minitune.runs.job import Job, check_finished, explaining_out_of_memory, load_job, prepare
from minitune.runs.metrics import MetricsLog
from minitune.runs.result import say_if_there_is_no_room
from minitune.runs.samples import Samples
from minitune.runs.saver import Saver
from minitune.runs.summary import summary
from minitune.training.loop import evaluate, train
from minitune.training.optimizer import Optimizer


def run(config: Config, restart: bool = False, fork: Fork | None = None, on_step: OnStep | None = None) -> None:
    """Trains, or carries on from the last checkpoint. A `fork` brings its own objective or optimizer."""
    with outliving("stdout", "stderr"), saving_if_it_raises(on_step) as on_step:
        config = with_base(config)
        on_every_rank(config.train, partial(run_rank, config, restart, fork or Fork()), on_step)


def run_rank(config: Config, restart: bool, fork: Fork, ranks: Ranks) -> None:
    started = time.monotonic()
    fork.install(ranks)
    with closing(RunFolder(config, restart, ranks, fork)) as folder:
        if folder.finished:
            check_finished(folder, fork)
            result = printable(str(folder.result))
            print(f"This run has already finished: its result is {result}. Pass --restart to train it again.")
            return

        # Prepare: tokenise the data, build the model with no weights in it, and plan its memory.
        job = prepare(folder, fork, ranks)

        # The mesh is the ranks that FSDP shards over, or None.
        with explaining_out_of_memory(job.plan), mesh_of(ranks, job.plan.layout.shard) as mesh:
            # Load: the weights, and then the last checkpoint, if this run was stopped before.
            load_job(job, ranks, mesh)
            optimizer = Optimizer(job.model, job.config.train, ranks, fork.make_optimizer)
            folder.begin(job.source, job.data)
            say_if_there_is_no_room(job, folder)
            samples = Samples(job, ranks)  # a few answers from before training, to show at the end
            saver = Saver(folder, job, optimizer, started)
            steps_done = saver.restore()

            # Train. Until all is on the disk, a signal only asks the run to stop.
            with saver.catching_signals(), MetricsLog(folder, job.schedule.total) as log:
                steps_done = _fit(job, optimizer, steps_done, log, saver, ranks)
                log.bar.close()
                if steps_done < job.schedule.total:
                    saver.report_stop(steps_done)
                    return

                # Save.
                saver.finish()

            samples.show_before_and_after()
            print(printable(summary(log.lines, job.schedule.total, folder)))


def _fit(job: Job, optimizer: Optimizer, steps_done: int, log: MetricsLog, saver: Saver, ranks: Ranks) -> int:
    """The loop, and what happens between its steps. Returns the last step taken."""
    packing = job.plan.packing
    eval_every = job.config.train.eval_every
    if job.data.eval and steps_done == 0:
        _evaluate(job, 0, log, ranks)

    log.start_clock()
    for step, metrics in train(job.learner, optimizer, job.schedule.steps(after=steps_done), packing, ranks):
        log.step(step.number, metrics)
        is_last = step.number == job.schedule.total
        if job.data.eval and (is_last or (eval_every and step.number % eval_every == 0)):
            _evaluate(job, step.number, log, ranks)
        must_stop = saver.save_if_due(step)
        if must_stop:
            return step.number
        log.start_clock()
    return job.schedule.total


def _evaluate(job: Job, step: int, log: MetricsLog, ranks: Ranks) -> None:
    metrics = evaluate(job.learner, job.data.eval, job.plan.packing, ranks)
    log.evaluation(step, metrics)
    check_eval_loss(job, step, metrics["eval_loss"])
