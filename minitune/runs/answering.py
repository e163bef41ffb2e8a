"""The model's answers during a run, for GRPO, `eval.metrics` and `train.samples`. Each rank writes a share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.distributed.ranks import Ranks, local_bytes
from minitune.io.progress import ProgressBar
from minitune.models.cache import Cache
from minitune.objectives.judging import Answer
from minitune.objectives.scorers import ScorerError
from minitune.runs.job import Job
from minitune.sampling.draw import Sampling, random_streams
from minitune.sampling.passes import idle_pass
from minitune.sampling.set_up import set_up_sampler

COPIES_OF_TRAINED = 4  # beside each trained parameter: its gradient, AdamW's two moments, and `as_started`'s copy


Written = tuple[list[int], list[float]]  # an answer's tokens, and their log-probabilities


def answers_to(prompts: Sequence[list[int]], max_tokens: int, job: Job, ranks: Ranks) -> list[list[int]]:
    """The greedy answers' tokens, on every rank. All must call this."""
    return [tokens for ((tokens, _),) in groups_for(prompts, Sampling(max_tokens), 1, job, ranks)]


def groups_for(
    prompts: Sequence[list[int]], sampling: Sampling, n_samples: int, job: Job, ranks: Ranks
) -> list[list[Written]]:
    """So many answers to each prompt, on every rank. A prompt's are all written by one."""
    # Neighbours in sorted order share the most, so they go to one rank.
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    mine = order[len(order) * ranks.rank // ranks.world_size : len(order) * (ranks.rank + 1) // ranks.world_size]
    is_sharded = job.plan.layout.shard

    def next_logits(batch: Batch, kv_cache: Cache) -> Tensor:
        if is_sharded:  # a pass gathers weights from every rank, so all must make it together
            ranks.all_gather(True)
        return job.learner.next_logits(batch, kv_cache)

    job.learner.eval()
    sampler = set_up_sampler(job.model, ranks.device, _spare_bytes(job, ranks), next_logits, is_sharded)
    sampler.prefill_tokens = min(sampler.prefill_tokens, job.plan.layout.micro_tokens)
    repeated = [prompts[number] for number in mine for _ in range(n_samples)]
    streams = [stream for number in mine for stream in random_streams([prompts[number]] * n_samples, sampling.seed)]
    written: dict[int, list[Written]] = {number: [([], []) for _ in range(n_samples)] for number in mine}
    with ProgressBar("answering", len(repeated), "answer", delay=1) as bar:
        for drawn in sampler.generate(repeated, job.stop_tokens, sampling, streams):
            place, sample = divmod(drawn.sequence, n_samples)
            tokens, log_probabilities = written[mine[place]][sample]
            tokens.append(drawn.token)
            log_probabilities.append(drawn.log_probability)
            if drawn.is_last:
                bar.update()
    while is_sharded and any(ranks.all_gather(False)):  # another rank is still writing
        with torch.no_grad():
            job.learner.next_logits(*idle_pass(ranks.device))

    everyones = {number: group for share in ranks.all_gather(written) for number, group in share.items()}
    return [everyones[number] for number in range(len(prompts))]


def judged_on_rank_0(judge: Callable[[], list[Answer]], ranks: Ranks) -> list[Answer]:
    """So a scorer sees the same on any number of ranks. All get its scores, or its error."""
    answers: list[Answer] = []
    failure = None
    if ranks.is_main:
        try:
            answers = judge()
        except ScorerError as error:
            failure = error
    answers, problem = ranks.all_gather((answers, failure and str(failure)))[0]
    if problem:
        raise failure or ScorerError(problem)
    return answers


def _spare_bytes(job: Job, ranks: Ranks) -> int:
    """What the budget has for a step's activations, none of which exist now."""
    model = job.model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = local_bytes([*model.parameters(), *model.buffers()], ranks.device)
    return job.plan.budget - weights - COPIES_OF_TRAINED * local_bytes(trained, ranks.device)
