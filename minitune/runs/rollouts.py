"""GRPO's samples in a real run: drawing them, rewarding them, and keeping some to read."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean, stdev

import numpy as np

from minitune.data.example import Example
from minitune.data.preferences import answer_start
from minitune.errors import UserError, first_line, notice
from minitune.io.atomic import write_text
from minitune.objectives.judging import Answer, means_of
from minitune.objectives.scorers import REWARD
from minitune.runs.answering import groups_for, judged_on_rank_0
from minitune.runs.folder import RunFolder
from minitune.runs.job import Job
from minitune.sampling.draw import Sampling

Figures = dict[str, float]  # for the step's line of metrics.jsonl


class Rollouts:
    """Every rank has one, and all get the same samples and rewards."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job = job
        self.settings = job.config.grpo
        self.ranks = folder.ranks
        self.path = folder.files.rollouts
        self.can_write = self.ranks.is_main
        if folder.progress and self.ranks.is_main:
            self._forget_steps_after(folder.progress.step)

    def sample(self, prompts: Sequence[Example], step: int) -> tuple[list[Example], Figures]:
        if any(prompt.n_supervised or prompt.cuts for prompt in prompts):
            raise UserError("policy.sample takes prompts, and these examples have answers. Set train.objective=grpo.")
        started = time.perf_counter()
        seed = int(np.random.SeedSequence([self.job.config.train.seed, step]).generate_state(1)[0])
        sampling = Sampling(self.settings.max_tokens, self.settings.temperature, seed=seed)
        prompt_tokens = [prompt.tokens.tolist() for prompt in prompts]
        written = groups_for(prompt_tokens, sampling, self.settings.samples, self.job, self.ranks)

        stops = self.job.stop_tokens
        groups = []
        for prompt, answers in zip(prompts, written, strict=True):
            group = prompt.with_branches([_after(prompt, tokens) for tokens, _ in answers])
            groups.append(group.with_columns(stopped=[float(tokens[-1] in stops) for tokens, _ in answers]))

        log_probabilities = [own for answers in written for _, own in answers]
        figures = {
            "answer_length": fmean(map(len, log_probabilities)),
            "cut_off_share": 1 - fmean(stopped for group in groups for stopped in group.columns["stopped"]),
            # The tokens were drawn from the model, so the mean of their -log p estimates its entropy, at no cost.
            "entropy": -fmean(value for own in log_probabilities for value in own),
            "sampling_seconds": time.perf_counter() - started,
        }
        return groups, figures

    def reward(self, groups: Sequence[Example], step: int) -> tuple[list[list[float | None]], Figures]:
        if self.job.rewards is None:
            raise UserError("policy.rewards has no scorer to call. Set train.objective=grpo, and grpo.rewards.")
        rows, judge = self.job.rewards
        asked = []
        written = []
        for branch in (branch for group in groups for branch in group.branches):
            start = answer_start(branch)
            asked.append(rows.question(replace(branch, tokens=branch.tokens[:start])))
            written.append(branch.tokens[start:].tolist())
        answers = judged_on_rank_0(lambda: judge.judge(written, step - 1, asked), self.ranks)

        bounds = accumulate((group.n_branches for group in groups), initial=0)
        by_group = [answers[start:end] for start, end in pairwise(bounds)]
        spreads = [_spread(group) for group in by_group]
        with_signal = [group for group, spread in zip(by_group, spreads, strict=True) if spread > 0]
        self._keep(with_signal[0] if with_signal else by_group[0], step)

        means = {name: mean.value for name, mean in means_of(answers).items()}
        figures = {REWARD: means.pop(REWARD, math.nan)} | {f"{REWARD}.{name}": mean for name, mean in means.items()}
        figures |= {"reward_std": fmean(spreads), "no_signal_share": fmean(spread == 0 for spread in spreads)}
        return [[answer.scores.get(REWARD) for answer in group] for group in by_group], figures

    def _keep(self, group: list[Answer], step: int) -> None:
        """Adds the group to rollouts.jsonl."""
        if not self.can_write:
            return
        first = group[0]
        line = {"step": step, "source": first.source, "prompt": first.prompt, "expected": first.expected}
        samples = [{"text": answer.got, "stopped": answer.stopped, "scores": answer.scores} for answer in group]
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line | {"samples": samples}) + "\n")
        except OSError as error:
            notice(f"{self.path} cannot be written ({first_line(error)}). Training goes on without it.")
            self.can_write = False

    def _forget_steps_after(self, step: int) -> None:
        """They will be taken again. A kill may also have left half a line."""
        if not self.path.exists():
            return
        kept = []
        for line in self.path.read_text(encoding="utf-8", errors="replace").splitlines():
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + "\n")
        write_text(self.path, "".join(kept))


def _after(prompt: Example, answer: list[int]) -> Example:
    """The very ids that were drawn. Their text would not always give them back."""
    tokens = np.concatenate([prompt.tokens, np.array(answer, dtype=np.int32)])
    return Example(tokens, np.arange(len(tokens)) >= len(prompt))


def _spread(group: list[Answer]) -> float:
    rewards = [answer.scores[REWARD] for answer in group if REWARD in answer.scores]
    return stdev(rewards) if len(rewards) > 1 else 0.0
