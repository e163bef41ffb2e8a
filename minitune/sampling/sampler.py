"""Writing many answers at once, a token at a time.

A step reads all the weights to write one token, and can write a token for many sequences at little more cost. So as
many run together as the cache has slots, and when one ends, a waiting one takes its slot: continuous batching.

    plan       find what the prompts share (prefixes.py), and size a cache that fits the memory (kv_cache.py)
    prefill    put each shared prefix in the cache, and each prompt's own part as it gets a slot (passes.py)
    decode     run each sequence's last token through the model, and draw its next (draw.py)

In an episode, an answer may be followed by a tool's result and another answer. It keeps its slot while it waits, and
the others go on. When none of them can, all that wait take their next turn. It never goes by which tool was quickest,
since the size of a batch changes the rounding, and so at times a token.

Memory goes to the cache first, since a step's cost is shared among its slots. What that leaves is for dense copies of
the weights (minitune/layers/merged.py).
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch, common_length
from minitune.errors import RunError, UserError, logger
from minitune.hardware import GIB
from minitune.image_ids import outside_images, positions_of
from minitune.io.progress import ProgressBar
from minitune.layers.merged import MergedWeights
from minitune.models.decoder import Decoder
from minitune.models.spec import Spec
from minitune.sampling.cuda_graph import GraphedSteps, can_replay, passes_its_check
from minitune.sampling.draw import Sampling, draw, random_streams
from minitune.sampling.kv_cache import CacheView, KVCache
from minitune.sampling.passes import Forward, Running, Span, decode, idle_pass, prefill
from minitune.sampling.prefixes import Prefix, length_of, longest_shared, path_to

GROUP = 1024  # prompts that are planned together
LONGEST_STRETCH = 4096  # new tokens that a slot has room for. An answer that needs more goes on in a new cache.
MAY_BE_REWRITTEN = 8  # tokens at the end of an episode's prompt, such as an empty thought. They are not shared.
SLOTS = 64
GPU_SLOTS = 256
LOGITS_BYTES = 32  # for each logit, while a token is drawn
STATE_COPIES = 6  # of an average layer's state, while a recurrent layer takes its step


class Drawn(NamedTuple):
    """One new token."""

    sequence: int  # which prompt's
    token: int
    log_probability: float
    is_last: bool


@dataclass(eq=False)
class Request:
    """A prompt, and its answer so far."""

    number: int
    tokens: list[int]
    limit: int  # the most that there may come to be of those
    stream: np.random.Generator
    is_over: bool = False


class Turns(NamedTuple):
    """What makes episodes of the answers."""

    next_prompt: Callable[[int], list[int] | None]  # for a sequence whose answer has ended. It may wait for a tool.
    most_tokens: int  # that an episode adds to its first prompt


Sequences = dict[Request, Running]


@dataclass
class Sampler:
    """A model, and the limits that it generates within. Once the weights have changed, call `drop_copies`."""

    model: Decoder
    forward: Forward  # a way to call its `next_logits`, such as through FSDP's root
    device: torch.device
    memory: int  # bytes, for the cache, the logits and the dense copies
    most_slots: int
    prefill_tokens: int  # in one pass
    copies: MergedWeights | None = None
    has_warned: bool = False
    if_not_finite: str = "the model's logits are not finite. If it overflows in fp16, set model.dtype=fp32."

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        stops: Collection[int],
        sampling: Sampling,
        streams: Iterable[np.random.Generator] | None = None,
        turns: Turns | None = None,
    ) -> Iterator[Drawn]:
        """Each answer's tokens, up to and with a stop token, as they are drawn. `streams` replace the seed's."""
        numbered = enumerate(zip(prompts, streams or random_streams(prompts, sampling.seed), strict=True))
        requests = (Request(i, list(p), len(p) + sampling.max_tokens, stream) for i, (p, stream) in numbered)
        for _ in range(0, len(prompts), GROUP):
            unfinished = list(islice(requests, GROUP))
            while unfinished:
                unfinished.sort(key=lambda request: (self._is_long(request), request.tokens))
                for _, alike in groupby(unfinished, key=self._is_long):
                    yield from self._write(list(alike), stops, sampling, turns)
                unfinished = [request for request in unfinished if not request.is_over]

    def _write(
        self, requests: list[Request], stops: Collection[int], sampling: Sampling, turns: Turns | None
    ) -> Iterator[Drawn]:
        """Takes each request on until it ends, or fills its slot."""
        # Plan. A prompt's last token is left for the first decoding step.
        n_unshared = MAY_BE_REWRITTEN if turns else 1
        prompts = [np.array(request.tokens, dtype=np.int64) for request in requests]
        prefixes = longest_shared([one[: outside_images(one, max(0, len(one) - n_unshared))] for one in prompts])
        prefix_of = dict(zip(requests, prefixes, strict=True))
        pause_at = {request: self._pause_at(request, turns) for request in requests}
        cache = self._cache_for(prefix_of, pause_at)
        if cache is None:
            yield from self._write(requests[: len(requests) // 2], stops, sampling, turns)
            yield from self._write(requests[len(requests) // 2 :], stops, sampling, turns)
            return
        step: Callable[[Forward, list[Running], KVCache], Tensor] = GraphedSteps() if self.uses_graph else decode
        forward = self._with_copies(self.memory - self._bytes_of(cache))
        self._prefill_prefixes(forward, cache)

        waiting = deque(sorted(requests, key=lambda request: request.number))
        running: Sequences = {}
        between_turns: Sequences = {}
        while waiting or running or between_turns:
            # Fill the free slots. A prefill costs a pass, so it waits until there are a few.
            starting: Sequences = {}
            taken = {sequence.slot for sequence in (*running.values(), *between_turns.values())}
            if waiting and cache.n_slots - len(taken) >= math.ceil(cache.n_slots / 8):
                for slot in sorted(set(range(cache.n_slots)) - taken)[: len(waiting)]:
                    request = waiting.popleft()
                    cache.assign(slot, prefix_of[request])
                    starting[request] = _after_prefix(slot, prefix_of[request], cache)
            elif turns and not running:
                starting = self._next_turns(between_turns, turns, sampling, pause_at, cache)
                between_turns = {}
            if starting:
                self._prefill_prompts(forward, starting, cache)
                running = dict(sorted((running | starting).items(), key=lambda item: item[1].slot))
            if not running:
                continue

            # Draw each sequence's next token.
            logits = step(forward, list(running.values()), cache)
            tokens, log_probabilities = draw(logits, sampling, [request.stream for request in running])
            if not all(map(math.isfinite, log_probabilities)):
                raise RunError(self.if_not_finite)

            # Hand them out, and free the slots of those that have ended.
            for request, token, log_probability in zip(list(running), tokens, log_probabilities, strict=True):
                request.tokens.append(token)
                running[request].advance(token)
                is_last = token in stops or len(request.tokens) == request.limit
                if is_last and turns:
                    between_turns[request] = running.pop(request)
                elif is_last or len(request.tokens) == pause_at[request]:
                    request.is_over = is_last
                    del running[request]
                yield Drawn(request.number, token, log_probability, is_last)

    def _prefill_prefixes(self, forward: Forward, cache: KVCache) -> None:
        """A level of the tree at a time, since a node starts from the state that its parent ends with."""
        by_depth = sorted(cache.first_row, key=lambda prefix: len(path_to(prefix)))
        for _, level in groupby(by_depth, key=lambda prefix: len(path_to(prefix))):
            after = cache.state_after
            spans = [Span(p.tokens, p.start, cache.rows_of(p), after[p.parent], after[p]) for p in level]
            prefill(forward, spans, cache, self.prefill_tokens)

    def _prefill_prompts(self, forward: Forward, sequences: Sequences, cache: KVCache) -> None:
        """Each has its tokens up to `position` in the cache. This adds all the rest but the last."""
        spans = []
        for request, sequence in sequences.items():
            prompt = np.array(request.tokens, dtype=np.int64)
            last = len(prompt) - 1
            if sequence.position < last:
                rows = cache.host_table[sequence.slot, :last].astype(np.int64)
                spans.append(Span(prompt[:last], sequence.position, rows, sequence.state, sequence.slot))
                sequence.state = sequence.slot
            sequence.token = request.tokens[last]
            sequence.position = last
            sequence.rope_shift = int(positions_of(prompt)[last]) - last
        prefill(forward, spans, cache, self.prefill_tokens)

    def _next_turns(
        self, ended: Sequences, turns: Turns, sampling: Sampling, pause_at: dict[Request, int], cache: KVCache
    ) -> Sequences:
        """Those that go on in their slots. Each keeps as much of its cache as its next prompt begins with."""
        going_on = {}
        for request, sequence in ended.items():
            prompt = turns.next_prompt(request.number)
            if prompt is None:
                request.is_over = True
                continue
            n_kept = common_length(np.array(request.tokens[:-1]), np.array(prompt[:-1]))
            request.tokens = list(prompt)
            request.limit = len(prompt) + sampling.max_tokens

            fits = len(prompt) < pause_at[request] and self._is_long(request) == cache.is_long
            if not fits or n_kept < length_of(sequence.prefix):  # it goes on in a new cache
                continue
            if cache.states and n_kept < sequence.position:  # a recurrent state cannot be rewound
                going_on[request] = _after_prefix(sequence.slot, sequence.prefix, cache)
            else:
                going_on[request] = replace(sequence, position=n_kept)
        return going_on

    # How a pass runs.

    def drop_copies(self) -> None:
        self.copies = None

    def _with_copies(self, most_bytes: int) -> Forward:
        """It holds on to its own, since a graph reads them, and another call may need to drop the sampler's."""
        if self.copies is None or self.copies.n_bytes > most_bytes:
            self.copies = MergedWeights(self.model, self.model.backend)
        copies = self.copies
        copies.allow(most_bytes)

        def forward(batch: Batch, view: CacheView) -> Tensor:
            with copies.in_use(), torch.no_grad():
                return self.forward(batch, view)

        return forward

    @property
    def uses_graph(self) -> bool:
        return can_replay(self.model, self.device) and self._graph_works

    @cached_property
    @torch.no_grad()
    def _graph_works(self) -> bool:
        return passes_its_check(self.forward, self.device)

    # How much room a sequence gets, and how many get any.

    def _is_long(self, request: Request) -> bool:
        return self.model.spec.long_after is not None and len(request.tokens) > self.model.spec.long_after

    def _pause_at(self, request: Request, turns: Turns | None) -> int:
        """The length at which it leaves this cache. Past the spec's `long_after`, the keys there would be wrong."""
        n_to_come = turns.most_tokens if turns else request.limit - len(request.tokens)
        length = len(request.tokens) + min(n_to_come, LONGEST_STRETCH)
        if self.model.spec.long_after is None or self._is_long(request):
            return length
        return min(length, self.model.spec.long_after + 1)

    def _cache_for(self, prefix_of: dict[Request, Prefix | None], pause_at: dict[Request, int]) -> KVCache | None:
        """With as many slots as fit, or None if these prompts' prefixes would take over half of the memory."""
        row_bytes, state_bytes = self._sizes
        prefixes = list(dict.fromkeys(node for prefix in prefix_of.values() for node in path_to(prefix)))
        shared_bytes = row_bytes + 2 * state_bytes  # the spare ones, and the zeros
        shared_bytes += sum(state_bytes + (len(p.tokens) - p.start) * row_bytes for p in prefixes)
        if shared_bytes > self.memory / 2 and len(set(prefix_of.values())) > 1:
            return None

        slot_rows = max(pause_at[request] - 1 - length_of(prefix) for request, prefix in prefix_of.items())
        slot_bytes = slot_rows * row_bytes + state_bytes + scratch_bytes(self.model.spec, state_bytes)
        n_slots = min(len(prefix_of), self.most_slots, (self.memory - shared_bytes) // slot_bytes)
        if n_slots < 1 and not self.has_warned:
            logger.warning(
                f"One answer needs {(shared_bytes + slot_bytes) / GIB:.2f} GiB for its KV cache, where train.memory "
                f"leaves {self.memory / GIB:.2f}. If memory runs out, ask for fewer tokens."
            )
            self.has_warned = True
        return KVCache(max(n_slots, 1), slot_rows, prefixes, self.device, self._is_long(next(iter(prefix_of))))

    def _bytes_of(self, cache: KVCache) -> int:
        row_bytes, state_bytes = self._sizes
        scratch = cache.n_slots * scratch_bytes(self.model.spec, state_bytes)
        return cache.n_rows * row_bytes + cache.n_states * state_bytes + scratch

    @cached_property
    @torch.no_grad()
    def _sizes(self) -> tuple[int, int]:
        """The bytes of a row and of a state, in all the layers. One token shows what each of them stores."""
        batch, view = idle_pass(self.device)
        self.forward(batch, view)
        cache = view.cache
        if not (cache.keys_and_values or cache.states):
            raise UserError("this model cannot generate. Pass its keys and values through context.update_kv_cache.")
        return cache.bytes_per_row, cache.bytes_per_state


def _after_prefix(slot: int, prefix: Prefix | None, cache: KVCache) -> Running:
    """A sequence that has nothing of its own in the cache yet."""
    return Running(slot, prefix, cache.state_after[prefix], token=0, position=length_of(prefix))


def scratch_bytes(spec: Spec, state_bytes: int) -> int:
    """What a slot takes during a step, besides its part of the cache."""
    return spec.vocab * LOGITS_BYTES + STATE_COPIES * state_bytes // spec.layers


def most_slots_on(device_kind: str) -> int:
    return GPU_SLOTS if device_kind == "cuda" else SLOTS


def whole_answers(stream: Iterable[Drawn], n_prompts: int) -> Iterator[list[int]]:
    """Each answer's tokens, in the order of the prompts, as soon as it and those before it have ended."""
    answers: list[list[int]] = [[] for _ in range(n_prompts)]
    ended = set()
    n_given = 0
    with ProgressBar("answering", n_prompts, "answer", delay=1) as bar:
        for drawn in stream:
            answers[drawn.sequence].append(drawn.token)
            if drawn.is_last:
                ended.add(drawn.sequence)
                bar.update()
            while n_given in ended:
                yield answers[n_given]
                n_given += 1
