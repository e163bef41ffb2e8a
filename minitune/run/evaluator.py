"""Evaluating between steps: the held-out loss, the scorers, the best weights so far, and when patience runs out.

The best weights are a checkpoint with no optimizer in it, `best/step-N`. Every ordinary checkpoint holds the
evaluations up to its step, so a resumed run goes on to choose, and to stop, just as an unbroken one does.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from minitune.errors import RunError, counted, first_line, logger
from minitune.io.atomic import WriteError, discard, write_text
from minitune.run.best import LOSS, OF_SOURCE, Criterion, Ending, Evaluation
from minitune.run.metrics import MetricsLog
from minitune.run.saver import Saver, diverged
from minitune.run.summary import headline_figures
from minitune.sampling.draw import Sampling
from minitune.scorers.judge import Answer, Written, means_of
from minitune.scorers.scorer import REWARD
from minitune.training.rewards import judged_on_rank_0

USUAL_EVALUATIONS = 10  # in a run that chooses by them, and has no train.eval_every


class Evaluator:
    """Every rank has one, and all come to the same decisions."""

    def __init__(self, saver: Saver, log: MetricsLog) -> None:
        self.trainer = saver.trainer
        self.saver = saver
        self.log = log
        self.job = job = saver.job
        self.folder = saver.folder
        self.ranks = saver.folder.ranks
        self.config = job.config.eval
        self.criterion = Criterion.of_run(job.config)
        self.every = job.config.train.eval_every
        if self.every is None and (self.config.best or self.config.patience):
            self.every = math.ceil(job.schedule.total / USUAL_EVALUATIONS)
        self.evaluations = saver.evaluations  # the saver's own list, which it puts in each checkpoint
        self.kept_steps: set[int] = set()  # whose weights are on the disk

    def start(self) -> None:
        """Before the first step that this process takes."""
        step = self.trainer.steps_done
        if not self.job.data.eval:
            return
        on_disk = self.ranks.from_main(self.folder.best.whole_steps() if self.ranks.is_main else set())
        self.kept_steps = {kept for kept in on_disk if kept <= step}  # later steps will be taken again
        self.folder.best.keep_only(self.kept_steps)

        # A scorer's fault may have ended the last process here, or eval.best may have changed since.
        has_value = any(one.step == step and self.criterion.key in one.values for one in self.evaluations)
        lacks_candidate = self.config.best is not None and self._best_at_hand(step) is None
        if not has_value and (self._is_due(step) or lacks_candidate):
            self._evaluate(step)
        self._keep_if_best(step)

    def after_step(self, step: int) -> None:
        if self.job.data.eval and self._is_due(step):
            self._evaluate(step)
            self._keep_if_best(step)

    def finish(self) -> Ending:
        """Writes the result."""
        last_step = self.trainer.steps_done
        best, at_hand = self.best, self._best_at_hand(last_step)
        chosen = at_hand.step if self.config.best and at_hand else last_step
        if self.config.best and best and best is not at_hand:
            logger.warning(
                f"Step {best.step:,} had the best {self.criterion.name}, but its weights are no longer kept."
            )
        self.saver.finish(chosen)
        self._keep_only_the_best_as_of([last_step])
        if self.ranks.is_main:
            discard(self.folder.files.teacher_states)
        best_path = self.folder.best.path(best.step) if best and best.step in self.kept_steps else None
        return Ending(last_step, chosen, self.evaluations, self.criterion, best_path)

    @property
    def best(self) -> Evaluation | None:
        return self.criterion.best_of(self.evaluations)

    @property
    def is_out_of_patience(self) -> bool:
        best = self.best
        if best is None or self.config.patience is None:
            return False
        return sum(one.step > best.step for one in self.evaluations) >= self.config.patience

    def _best_at_hand(self, step: int) -> Evaluation | None:
        """Up to `step`, of its own weights and those on the disk. It is `best`, unless eval.best has been changed."""
        steps = {step, *(kept for kept in self.kept_steps if kept < step)}
        return self.criterion.best_of([one for one in self.evaluations if one.step in steps])

    def _is_due(self, step: int) -> bool:
        return step in (0, self.job.schedule.total) or (self.every is not None and step % self.every == 0)

    def _evaluate(self, step: int) -> None:
        job = self.job
        if job.config.objective == "grpo":  # its own loss says nothing of how good the answers are
            means = means_of(self._judge(step))
            reward = means[REWARD].value if REWARD in means else 0.0
            values = {LOSS: 0.0 - reward, f"eval_{REWARD}": reward}
        else:
            values = {f"eval_{name}": value for name, value in self.trainer.evaluate(job.data.eval).items()}
            for name, examples in job.data.eval.by_source().items():
                values[OF_SOURCE + name] = self.trainer.evaluate(examples)["loss"]
            means = means_of(self._judge(step)) if job.judge and math.isfinite(values[LOSS]) else {}
        values |= {f"eval_{name}": mean.value for name, mean in means.items()}
        shown = headline_figures(values) | {name: str(mean) for name, mean in means.items() if "." not in name}
        self.log.evaluation(step, values, shown)
        self._stop_unless_finite(step, values[LOSS])
        if not self.evaluations:
            self.criterion.check(list(values))
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        self.evaluations[:] = [*(one for one in self.evaluations if one.step < step), Evaluation(step, finite, means)]

    def _stop_unless_finite(self, step: int, loss: float) -> None:
        if math.isfinite(loss):
            return
        if step > 0:
            raise diverged(self.trainer, "the eval loss is not finite")
        is_fp16 = self.trainer.model.dtype == torch.float16
        fix = "Set model.dtype to bf16 or fp32" if is_fp16 else "Check the model and data.eval"
        raise RunError(f"step 0: the eval loss is not finite, so training stopped before it began. {fix}.")

    def _judge(self, step: int) -> list[Answer]:
        """The ranks share the writing, and rank 0 scores it all."""
        judge = self.job.judge
        assert judge is not None
        if self.job.labels:
            choices = list(self.job.labels.choose(judge.questions, self.trainer.log_probabilities))
            answers = judged_on_rank_0(lambda: judge.judge_labels(choices, step), self.ranks)
        else:
            prompts = [question.tokens for question in judge.questions]
            sampling = Sampling(judge.max_tokens(self.config.max_tokens))
            written: Sequence[Written]
            if self.job.planned.agent:
                written = self.trainer.play(judge.questions, sampling)
            else:
                written = [answer.tokens for answer in self.trainer.generate(prompts, sampling)]
            answers = judged_on_rank_0(lambda: judge.judge(written, step), self.ranks)
        if self.ranks.is_main:
            self._write_answers(step, answers)

        n_cut = sum(not answer.stopped for answer in answers)
        if n_cut:
            logger.warning(f"step {step}: eval.max_tokens cut off {n_cut:,} of {counted(len(answers), 'answer')}.")
        return answers

    def _write_answers(self, step: int, answers: list[Answer]) -> None:
        path = self.folder.files.answers_after(step)
        try:
            path.parent.mkdir(exist_ok=True)
            write_text(path, "".join(json.dumps(answer.as_json()) + "\n" for answer in answers))
        except OSError as error:
            logger.warning(f"{path} cannot be written ({first_line(error)}). Training goes on: free some disk space.")

    def _keep_if_best(self, step: int) -> None:
        """The last step's weights need no second copy. If the run is extended, `start` keeps them then."""
        best = self._best_at_hand(step)
        is_new_best = best is not None and best.step == step and step not in self.kept_steps
        # Unasked, only an adapter is small enough to keep, and only once it has learned something.
        is_wanted = self.config.best or (self.job.config.train.method == "lora" and step > 0 and best is self.best)
        if not (is_wanted and is_new_best and step < self.job.schedule.total):
            return
        try:
            self.saver.save_best()
        except WriteError as error:
            if self.config.best:
                raise
            logger.warning(f"The best weights so far cannot be written ({first_line(error.__context__ or error)}).")
            return
        self.kept_steps.add(step)
        self.evaluations[-1] = replace(self.evaluations[-1], kept_for=self.criterion.key)

        # A run may be resumed from any of its checkpoints, so the best weights as of each one stay too.
        resumable = self.ranks.from_main(self.folder.checkpoints.steps() if self.ranks.is_main else [])
        self._keep_only_the_best_as_of([step, *resumable])

    def _keep_only_the_best_as_of(self, steps: list[int]) -> None:
        """And any from before eval.best was changed that have no value to be judged by."""
        judged = {one.step for one in self.evaluations if self.criterion.key in one.values}
        self.kept_steps -= judged - {best.step for best in map(self._best_at_hand, steps) if best}
        self.folder.best.keep_only(self.kept_steps)
