"""The trainer's own answers, for GRPO and for evaluation. Each rank writes a share, and all get them all."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minitune.agents.agent import Agent
from minitune.batch import Batch, Example
from minitune.data.questions import Question
from minitune.distributed.ranks import Ranks, local_bytes
from minitune.io.progress import ProgressBar
from minitune.models.decoder import Decoder
from minitune.sampling.draw import Sampling
from minitune.sampling.kv_cache import CacheView
from minitune.sampling.passes import idle_pass
from minitune.sampling.sampler import Sampler, most_slots_on
from minitune.scorers.scorer import ScorerError
from minitune.scorers.transcript import Transcript
from minitune.training.objective import Root

COPIES_OF_TRAINED = 4  # beside each trained parameter: its gradient, AdamW's two moments, and `as_started`'s copy
GATHERED_SHARE = 0.75  # the most of the spare memory that a sharded model may take, to be whole while it samples


class Written(NamedTuple):
    """One answer, with its stop token if it reached one."""

    tokens: list[int]
    log_probabilities: list[float]


class Writer:
    """One sampler for a whole run, and what FSDP needs around it."""

    def __init__(self, root: Root, ranks: Ranks, is_sharded: bool, memory: int, prefill_tokens: int) -> None:
        """`memory` is what is spare for sampling."""
        self.root = root
        self.ranks = ranks
        self.is_sharded = is_sharded
        model = root.model
        gathered = bytes_kept_whole(model, memory) if is_sharded else 0
        self.gathers_once = is_sharded and all(ranks.all_gather(gathered > 0))
        if self.gathers_once:
            memory -= gathered
        slots = most_slots_on(ranks.device.type)
        self.sampler = Sampler(model, self._next_logits, ranks.device, memory, slots, prefill_tokens)

    @contextmanager
    def ready(self) -> Iterator[Sampler]:
        """Every rank must enter this together. The weights must not change meanwhile."""
        with ExitStack() as stack:
            stack.callback(self.sampler.drop_copies)
            if self.gathers_once:
                from minitune.distributed.sharding import kept_whole  # FSDP is slow to import

                stack.enter_context(kept_whole(self.root))
                self._idle_pass()
            yield self.sampler
            while self._is_in_step and any(self.ranks.all_gather(False)):  # another rank is still writing
                self._idle_pass()

    @property
    def _is_in_step(self) -> bool:
        """Each pass gathers the weights from every rank, so all must make it together."""
        return self.is_sharded and not self.gathers_once

    def _next_logits(self, batch: Batch, kv_cache: CacheView) -> Tensor:
        if self._is_in_step:
            self.ranks.all_gather(True)
        logits: Tensor = self.root(Decoder.next_logits, batch, kv_cache)
        return logits

    @torch.no_grad()
    def _idle_pass(self) -> None:
        self.root(Decoder.next_logits, *idle_pass(self.ranks.device))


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
    mine = share_of(prompts, ranks)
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


def play_episodes(
    agent: Agent,
    writer: Writer,
    questions: Sequence[Question],
    n: int,
    sampling: Sampling,
    all_streams: list[np.random.Generator],
    ranks: Ranks,
) -> list[list[Transcript]]:
    """`n` for each question. Each rank plays a share, with its own tools, and all get them all, or any one's error."""
    mine = share_of([question.tokens for question in questions], ranks)
    repeated = [questions[place] for place in mine for _ in range(n)]
    streams = [stream for place in mine for stream in all_streams[n * place : n * (place + 1)]]
    failure = None
    with writer.ready() as sampler:
        try:
            episodes = agent.play(sampler, repeated, sampling, streams)
        except ScorerError as error:
            failure = error
    for problem in filter(None, ranks.all_gather(failure and str(failure))):
        raise failure or ScorerError(problem)

    groups = ranks.merge({place: episodes[n * i : n * (i + 1)] for i, place in enumerate(mine)})
    return [groups[place] for place in range(len(questions))]


def share_of(prompts: Sequence[list[int]], ranks: Ranks) -> list[int]:
    """The places of this rank's. Neighbours in sorted order have the most in common, so they go to one rank."""
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    return order[len(order) * ranks.rank // ranks.world_size : len(order) * (ranks.rank + 1) // ranks.world_size]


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


def bytes_at_rest(model: Decoder, device: torch.device) -> int:
    """What is on the device between steps."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = local_bytes([*model.parameters(), *model.buffers()], device)
    return weights + COPIES_OF_TRAINED * local_bytes(trained, device)


def bytes_kept_whole(model: Decoder, memory: int) -> int:
    """What a sharded model takes of the spare `memory` to stay gathered while it samples, or 0 if that is too much."""
    n_bytes = _bytes_to_gather(model)
    return n_bytes if n_bytes <= GATHERED_SHARE * memory else 0


def _bytes_to_gather(model: Decoder) -> int:
    """What FSDP shards, whole. In full fine-tuning it is gathered in the activations' type."""
    if all(parameter.requires_grad for parameter in model.parameters()):
        return sum(parameter.numel() for parameter in model.parameters()) * model.dtype.itemsize
    in_blocks = {x for block in model.blocks for x in (*block.parameters(), *block.buffers())}
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    return sum(x.numel() * x.element_size() for x in in_blocks | trained)
