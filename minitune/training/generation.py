"""The trainer's own answers, for GRPO and for evaluation. Each rank writes a share, and all get them all."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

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

T = TypeVar("T")
Streams = list[np.random.Generator]  # of random numbers: each answer has its own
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

    def answers(
        self, prompts: Sequence[list[int]], n: int, stops: list[int], sampling: Sampling, streams: Streams
    ) -> list[list[Written]]:
        """`n` to each prompt."""
        mine = self._share(prompts, n)
        written = [Written([], []) for _ in mine]
        with self.ready() as sampler, ProgressBar("answering", len(mine), "answer", delay=1) as bar:
            for drawn in sampler.generate([prompts[i // n] for i in mine], stops, sampling, [streams[i] for i in mine]):
                written[drawn.sequence].tokens.append(drawn.token)
                written[drawn.sequence].log_probabilities.append(drawn.log_probability)
                if drawn.is_last:
                    bar.update()
        return self._from_all(mine, written, n)

    def episodes(
        self, agent: Agent, questions: Sequence[Question], n: int, sampling: Sampling, streams: Streams
    ) -> list[list[Transcript]]:
        """`n` for each question. Each rank plays with its own tools, and all raise any one's error."""
        mine = self._share([question.tokens for question in questions], n)
        failure = None
        with self.ready() as sampler:
            try:
                played = agent.play(sampler, [questions[i // n] for i in mine], sampling, [streams[i] for i in mine])
            except ScorerError as error:
                failure = error
        for problem in filter(None, self.ranks.all_gather(failure and str(failure))):
            raise failure or ScorerError(problem)
        return self._from_all(mine, played, n)

    def _share(self, prompts: Sequence[list[int]], n: int) -> list[int]:
        """The numbers of this rank's answers. Neighbours in sorted order have most in common, so one rank has them."""
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        rank, n_ranks = self.ranks.rank, self.ranks.world_size
        places = order[len(order) * rank // n_ranks : len(order) * (rank + 1) // n_ranks]
        return [n * place + i for place in places for i in range(n)]

    def _from_all(self, mine: list[int], answers: Sequence[T], n: int) -> list[list[T]]:
        by_number = self.ranks.merge(dict(zip(mine, answers, strict=True)))
        return [[by_number[first + i] for i in range(n)] for first in range(0, len(by_number), n)]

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
