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
from minitune.runs.evaluator import Evaluator
from minitune.runs.folder import RunFolder
from minitune.runs.fork import Fork
from minitune.runs.job import Job, check_finished, explaining_out_of_memory, load_job, prepare
from minitune.runs.metrics import MetricsLog
from minitune.runs.preparing import Preparer
from minitune.runs.result import say_if_there_is_no_room
from minitune.runs.samples import Samples
from minitune.runs.saver import Saver
from minitune.runs.summary import summary
from minitune.runs.summary_file import write_summary
from minitune.training.loop import train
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
            preparer = Preparer(job, folder)
            samples = Samples(job, folder)  # a few answers from before training, to show at the end
            saver = Saver(folder, job, optimizer, started)
            steps_done = saver.restore()

            # Train. Until all is on the disk, a signal only asks the run to stop.
            with saver.catching_signals(), MetricsLog(folder, job.schedule.total) as log:
                write_summary(job, folder, log.lines)
                evaluator = Evaluator(saver, log, preparer)
                steps_done = _fit(job, optimizer, steps_done, log, saver, evaluator)
                log.bar.close()
                if steps_done < job.schedule.total and not evaluator.is_out_of_patience:
                    write_summary(job, folder, log.lines)
                    saver.report_stop(steps_done)
                    return

                # Save the last step's weights, or the best evaluation's.
                ending = evaluator.finish(steps_done)
                write_summary(job, folder, log.lines, ending)

            samples.show_before_and_after()
            print(printable(summary(log.lines, job.schedule.total, folder, ending)))


def _fit(job: Job, optimizer: Optimizer, done: int, log: MetricsLog, saver: Saver, evaluator: Evaluator) -> int:
    """The loop, and what happens between its steps. Returns the last step taken."""
    evaluator.start(done)
    if evaluator.is_out_of_patience:
        return done

    log.start_clock()
    steps = job.schedule.steps(after=done)
    prepare = saver.saving_if_a_reward_fails(evaluator.preparer.step) if job.learner.objective.prepare else None
    for step, metrics in train(job.learner, optimizer, steps, job.plan.packing, log.ranks, prepare):
        log.step(step.number, metrics)
        evaluator.after_step(step.number)
        must_stop = evaluator.is_out_of_patience or saver.save_if_due(step)
        if must_stop:
            return step.number
        log.start_clock()
    return job.schedule.total
