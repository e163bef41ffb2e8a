"""The trainer's own answers, for GRPO and for evaluation. Each rank writes a share, and all get them all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from minitune.batch import Example
from minitune.distributed.ranks import Ranks, local_bytes
from minitune.io.progress import ProgressBar
from minitune.models.decoder import Decoder
from minitune.sampling.draw import Sampling
from minitune.sampling.sampler import Sampler

COPIES_OF_TRAINED = 4  # beside each trained parameter: its gradient, AdamW's two moments, and `as_started`'s copy


class Written(NamedTuple):
    """One answer, with its stop token if it reached one."""

    tokens: list[int]
    log_probabilities: list[float]


def write_answers(
    sampler: Sampler,
    prompts: Sequence[list[int]],
    n: int,
    stops: list[int],
    sampling: Sampling,
    all_streams: list[np.random.Generator],
    ranks: Ranks,
) -> dict[int, list[Written]]:
    """`n` answers to each of this rank's prompts, by the prompt's place."""
    # Neighbours in sorted order share the most, so they go to one rank.
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    mine = order[len(order) * ranks.rank // ranks.world_size : len(order) * (ranks.rank + 1) // ranks.world_size]
    streams = [stream for place in mine for stream in all_streams[n * place : n * (place + 1)]]
    repeated = [prompts[place] for place in mine for _ in range(n)]

    written = {place: [Written([], []) for _ in range(n)] for place in mine}
    with ProgressBar("answering", len(repeated), "answer", delay=1) as bar:
        for drawn in sampler.generate(repeated, stops, sampling, streams):
            answer = written[mine[drawn.sequence // n]][drawn.sequence % n]
            answer.tokens.append(drawn.token)
            answer.log_probabilities.append(drawn.log_probability)
            if drawn.is_last:
                bar.update()
    return written


def as_group(prompt: Example, answers: list[Written], stops: list[int]) -> Example:
    """A branch for each answer, of the very ids that were drawn. Their text would not always give them back."""
    branches = []
    for answer in answers:
        tokens = np.concatenate([prompt.tokens, np.array(answer.tokens, dtype=np.int32)])
        branches.append(Example(tokens, np.arange(len(tokens)) >= len(prompt)))
    return prompt.with_branches(branches).with_columns(
        stopped=[float(answer.tokens[-1] in stops) for answer in answers],
        log_probability=[math.fsum(answer.log_probabilities) for answer in answers],
    )


def spare_bytes(model: Decoder, budget: int, device: torch.device) -> int:
    """What the budget has for a step's activations, none of which exist while sampling."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = local_bytes([*model.parameters(), *model.buffers()], device)
    return budget - weights - COPIES_OF_TRAINED * local_bytes(trained, device)
