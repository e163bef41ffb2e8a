"""The model's answers in the middle of a run, for `eval.metrics` and `train.samples`. Each rank writes a share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.distributed.ranks import Ranks, local_bytes
from minitune.models.cache import Cache
from minitune.runs.job import Job
from minitune.sampling.draw import Sampling
from minitune.sampling.passes import idle_pass
from minitune.sampling.sampler import whole_answers
from minitune.sampling.set_up import set_up_sampler

COPIES_OF_TRAINED = 4  # beside each trained parameter: its gradient, AdamW's two moments, and `as_started`'s copy


def answers_to(prompts: Sequence[list[int]], max_tokens: int, job: Job, ranks: Ranks) -> list[list[int]]:
    """The greedy answers' tokens, on every rank. All must call this."""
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
    stream = sampler.generate([prompts[number] for number in mine], job.stop_tokens, Sampling(max_tokens))
    written = dict(zip(mine, whole_answers(stream, len(mine)), strict=True))
    while is_sharded and any(ranks.all_gather(False)):  # another rank is still writing
        with torch.no_grad():
            job.learner.next_logits(*idle_pass(ranks.device))

    everyones = {number: ids for share in ranks.all_gather(written) for number, ids in share.items()}
    return [everyones[number] for number in range(len(prompts))]


def _spare_bytes(job: Job, ranks: Ranks) -> int:
    """What the budget has for a step's activations, none of which exist now."""
    model = job.model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = local_bytes([*model.parameters(), *model.buffers()], ranks.device)
    return job.plan.budget - weights - COPIES_OF_TRAINED * local_bytes(trained, ranks.device)
