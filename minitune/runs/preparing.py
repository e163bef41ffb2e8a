"""An objective's `prepare` stage in a real run: the policy that it is given, and the reference's scores."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from minitune.checks import validate
from minitune.data.example import Example
from minitune.data.packing import pack
from minitune.io.progress import progress
from minitune.runs.folder import RunFolder
from minitune.runs.job import Job
from minitune.runs.reference_scores import ReferenceScores
from minitune.runs.rollouts import Rollouts
from minitune.training.evaluation import GROUP
from minitune.training.policy import Policy
from minitune.training.schedule import Step


class JobPolicy(Policy):
    """A job's model, on all its ranks. The reference's scores are looked up in `known`, if there is one, and kept."""

    def __init__(self, step: int, rollouts: Rollouts, known: ReferenceScores | None = None) -> None:
        super().__init__(step)
        self.rollouts = rollouts
        self.job = rollouts.job
        self.ranks = rollouts.ranks
        self.known = known

    def log_probabilities(self, examples: Sequence[Example], as_started: bool = False) -> list[list[float]]:
        if not as_started or self.known is None:
            return self.compute(examples, as_started)
        missing = self.known.missing(examples)
        self.known.add(missing, self.compute(missing, as_started))
        return [self.known.of(example) for example in examples]

    def sample(self, prompts: Sequence[Example]) -> list[Example]:
        groups, figures = self.rollouts.sample(prompts, self.step)
        self.logged |= figures
        return groups

    def rewards(self, groups: Sequence[Example]) -> list[list[float | None]]:
        rewards, figures = self.rollouts.reward(groups, self.step)
        self.logged |= figures
        return rewards

    def compute(self, examples: Sequence[Example], as_started: bool) -> list[list[float]]:
        """They are packed as for training, so at a run's first step the two agree to the last bit."""
        scores = []
        for start in range(0, len(examples), GROUP):
            scores += self._compute_group(examples[start : start + GROUP], as_started)
        return scores

    @torch.no_grad()
    def _compute_group(self, examples: Sequence[Example], as_started: bool) -> list[list[float]]:
        ranks = self.ranks
        learner = self.job.learner.eval()
        without_columns = [replace(example, columns={}) for example in examples]
        batches = pack(without_columns, self.job.plan.packing, ranks.rank, ranks.world_size)
        sums = [learner.log_probabilities(batch.to(ranks.device), as_started) for batch in batches]

        # A batch has the branches that have a supervised token, an example after another.
        mine = {}
        for batch, batch_sums in zip(batches, sums, strict=True):
            values = iter(batch_sums.tolist())
            for index in batch.owners.unique_consecutive().tolist():
                mine[index] = [next(values) if branch.n_supervised else 0.0 for branch in examples[index].branches]
        everyones = {index: own for share in ranks.all_gather(mine) for index, own in share.items()}
        return [everyones.get(i) or [0.0] * example.n_branches for i, example in enumerate(examples)]


class Preparer:
    """Runs `prepare` for each step and each evaluation. Make it while the model is still as the run began."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job = job
        self.ranks = folder.ranks
        self.rollouts = Rollouts(job, folder)
        self.objective = job.learner.objective
        # With LoRA, the reference is only a swap of adapters away. Its held-out scores are just remembered.
        self.for_steps: ReferenceScores | None = None
        self.for_evaluations = ReferenceScores()
        if self.objective.reference is not None and job.config.train.method == "full":
            self.for_steps = self.for_evaluations = self._score_in_advance(folder)

    def step(self, step: Step) -> Step:
        policy = JobPolicy(step.number, self.rollouts, self.for_steps)
        torch.manual_seed(step.seed)  # the same on every rank, in case `prepare` draws numbers
        return replace(step, examples=self._prepared(policy, step.examples), logged=policy.logged)

    def held_out(self, step: int) -> tuple[Sequence[Example], dict[str, float]]:
        """They are prepared together, as one step is. Also returns what `prepare` logged."""
        if self.objective.prepare is None:
            return self.job.data.eval, {}
        policy = JobPolicy(step, self.rollouts, self.for_evaluations)
        torch.manual_seed(self.job.config.train.seed)
        return self._prepared(policy, list(self.job.data.eval)), policy.logged

    def _prepared(self, policy: Policy, examples: list[Example]) -> list[Example]:
        assert self.objective.prepare is not None
        with torch.no_grad():
            return validate.checked_examples(self.objective.prepare(policy, examples), "prepare")

    def _score_in_advance(self, folder: RunFolder) -> ReferenceScores:
        """All that the rest of the run will ask, so that it needs no copy of the starting weights."""
        job = self.job
        known = ReferenceScores.read(folder.files.reference, self.ranks)
        n_read = len(known)
        policy = JobPolicy(0, self.rollouts)

        def score(examples: list[Example]) -> None:
            assert self.objective.reference is not None
            missing = known.missing(validate.checked_examples(self.objective.reference(examples), "reference"))
            known.add(missing, policy.compute(missing, as_started=False))

        if job.data.eval:
            score(list(job.data.eval))
        steps = job.schedule.steps()
        for _ in progress(range(job.schedule.total), "scoring the reference", unit="step", delay=1):
            score(next(steps).examples)
        if len(known) > n_read and self.ranks.is_main:
            known.write(folder.files.reference)
        return known
