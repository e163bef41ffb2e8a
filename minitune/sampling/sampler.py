"""Writing many answers at once, a token at a time.

A step reads all the weights to write one token, and can write a token for many sequences at little more cost. So as
many run together as the cache has slots, and when one ends, a waiting one takes its slot: continuous batching.

    plan       find what the prompts share (prefixes.py), and size a cache that fits the memory (kv_cache.py)
    prefill    put each shared prefix in the cache, and each prompt's own part as it gets a slot (passes.py)
    decode     run each sequence's last token through the model, and draw its next (draw.py)

Memory goes to the cache first, since a step's cost is shared among its slots. What that leaves is for dense copies of
the weights (minitune/layers/merged.py).
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.errors import RunError, UserError, logger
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
    ) -> Iterator[Drawn]:
        """Each answer's tokens, up to and with a stop token, as they are drawn. `streams` replace the seed's."""
        numbered = enumerate(zip(prompts, streams or random_streams(prompts, sampling.seed), strict=True))
        requests = (Request(i, list(p), len(p) + sampling.max_tokens, stream) for i, (p, stream) in numbered)
        for _ in range(0, len(prompts), GROUP):
            unfinished = list(islice(requests, GROUP))
            while unfinished:
                unfinished.sort(key=lambda request: (self._is_long(request), request.tokens))
                for _, alike in groupby(unfinished, key=self._is_long):
                    yield from self._write(list(alike), stops, sampling)
                unfinished = [r for r in unfinished if r.tokens[-1] not in stops and len(r.tokens) < r.limit]

    def _write(self, requests: list[Request], stops: Collection[int], sampling: Sampling) -> Iterator[Drawn]:
        """Takes each request on until it ends, or fills its slot."""
        # Plan. A prompt's last token is left for the first decoding step.
        prefixes = longest_shared([np.array(request.tokens[:-1], dtype=np.int64) for request in requests])
        prefix_of = dict(zip(requests, prefixes, strict=True))
        pause_at = {request: self._pause_at(request) for request in requests}
        cache = self._cache_for(prefix_of, pause_at)
        if cache is None:
            yield from self._write(requests[: len(requests) // 2], stops, sampling)
            yield from self._write(requests[len(requests) // 2 :], stops, sampling)
            return
        step: Callable[[Forward, list[Running], KVCache], Tensor] = GraphedSteps() if self.uses_graph else decode
        forward = self._with_copies(self.memory - self._bytes_of(cache))
        self._prefill_prefixes(forward, cache)

        waiting = deque(sorted(requests, key=lambda request: request.number))
        running: dict[Request, Running] = {}
        while waiting or running:
            # Fill the free slots. A prefill costs a pass, so it waits until there are a few.
            if waiting and cache.n_slots - len(running) >= math.ceil(cache.n_slots / 8):
                free = sorted(set(range(cache.n_slots)) - {sequence.slot for sequence in running.values()})
                admitted = [waiting.popleft() for _ in free[: len(waiting)]]
                running |= self._admit(forward, dict(zip(admitted, free, strict=False)), prefix_of, cache)
                running = dict(sorted(running.items(), key=lambda item: item[1].slot))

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
                if is_last or len(request.tokens) == pause_at[request]:
                    del running[request]
                yield Drawn(request.number, token, log_probability, is_last)

    def _prefill_prefixes(self, forward: Forward, cache: KVCache) -> None:
        """A level of the tree at a time, since a node starts from the state that its parent ends with."""
        by_depth = sorted(cache.first_row, key=lambda prefix: len(path_to(prefix)))
        for _, level in groupby(by_depth, key=lambda prefix: len(path_to(prefix))):
            after = cache.state_after
            spans = [Span(p.tokens[p.start :], cache.rows_of(p), after[p.parent], after[p]) for p in level]
            prefill(forward, spans, cache, self.prefill_tokens)

    def _admit(
        self, forward: Forward, slots: dict[Request, int], prefix_of: dict[Request, Prefix | None], cache: KVCache
    ) -> dict[Request, Running]:
        admitted = {}
        spans = []
        for request, slot in slots.items():
            prefix = prefix_of[request]
            rows = cache.assign(slot, prefix)
            state = cache.state_after[prefix]
            *earlier, last_token = request.tokens
            own_tokens = np.array(earlier[length_of(prefix) :], dtype=np.int64)
            if len(own_tokens):
                spans.append(Span(own_tokens, rows[: len(earlier)], state, slot))
                state = slot
            admitted[request] = Running(slot, prefix, state, last_token, len(earlier))
        prefill(forward, spans, cache, self.prefill_tokens)
        return admitted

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

    def _pause_at(self, request: Request) -> int:
        """The length at which it leaves this cache. Past the spec's `long_after`, the keys there would be wrong."""
        length = min(request.limit, len(request.tokens) + LONGEST_STRETCH)
        if self.model.spec.long_after is None or self._is_long(request):
            return length
        return min(length, self.model.spec.long_after + 1)

    def _cache_for(self, prefix_of: dict[Request, Prefix | None], pause_at: dict[Request, int]) -> KVCache | None:
        """With as many slots as fit, or None if these prompts' prefixes would take over half of the memory."""
        row_bytes, state_bytes = self._sizes
        prefixes = list(dict.fromkeys(node for prefix in prefix_of.values() for node in path_to(prefix)))
        shared_bytes = state_bytes + sum(state_bytes + (len(p.tokens) - p.start) * row_bytes for p in prefixes)
        if shared_bytes > self.memory / 2 and len(set(prefix_of.values())) > 1:
            return None

        slot_rows = max(pause_at[request] - 1 - length_of(prefix) for request, prefix in prefix_of.items())
        slot_bytes = slot_rows * row_bytes + state_bytes + scratch_bytes(self.model.spec, state_bytes)
        n_slots = min(len(prefix_of), self.most_slots, (self.memory - shared_bytes) // slot_bytes)
        if n_slots < 1 and not self.has_warned:
            logger.warning(
                f"One answer needs {(shared_bytes + slot_bytes) / 2**30:.2f} GiB for its KV cache, where train.memory "
                f"leaves {self.memory / 2**30:.2f}. If memory runs out, ask for fewer tokens."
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
