"""Hidden states of texts that share a long beginning, such as a manual. That is computed once, and kept in a KV cache.

Packing would compute it again in every micro-batch. A frozen model's keys and values never change, so they can stay.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch, Example, common_length
from minitune.distributed.ranks import Ranks
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.passes import Forward, Span, idle_pass, prefill, prefill_passes
from minitune.sampling.prefixes import Prefix

SLOTS = 16  # texts that are read together. Each needs a state of its own in a recurrent layer.


class PrefixReader:
    """One for a run. It keeps the last prefix."""

    def __init__(self, ranks: Ranks, pass_tokens: int, long_after: int | None) -> None:
        self.ranks = ranks
        self.pass_tokens = pass_tokens
        self.long_after = long_after  # the spec's
        self.prefix = Prefix(np.zeros(0, dtype=np.int64), None)
        self.cache: KVCache | None = None

    @torch.no_grad()
    def read(self, forward: Forward, texts: Sequence[Example], most_shared: int) -> list[Tensor]:
        """For each text, the states that predict its supervised tokens. `forward` gives a pass's final states."""
        states: dict[int, Tensor] = {}
        for is_long in sorted({self._is_long(text) for text in texts}):
            places = [i for i, text in enumerate(texts) if self._is_long(text) == is_long]
            cache = self._cache_for(forward, [texts[i] for i in places], most_shared, is_long)
            mine = places[self.ranks.rank :: self.ranks.world_size]
            states |= dict(zip(mine, self._read_own(forward, [texts[i] for i in mine], cache), strict=True))
        states = self.ranks.merge(states)
        return [states[i] for i in range(len(texts))]

    def _is_long(self, text: Example) -> bool:
        return self.long_after is not None and len(text) > self.long_after

    def _cache_for(self, forward: Forward, texts: list[Example], most_shared: int, is_long: bool) -> KVCache:
        """With what these texts share in it, and room after that for a pass or for the longest."""
        shared = reduce(lambda a, b: a[: common_length(a, b)], (text.tokens[:most_shared] for text in texts))
        room = max(self.pass_tokens, max(map(len, texts)) - len(shared))
        cache = self.cache
        is_same = cache is not None and cache.is_long == is_long and np.array_equal(shared, self.prefix.tokens)
        if cache is not None and is_same and room <= SLOTS * cache.slot_rows:
            return cache

        self.cache = cache = None  # before the next takes its memory
        self.prefix = prefix = Prefix(shared.astype(np.int64), None)
        self.cache = cache = KVCache(SLOTS, 1 + room // SLOTS, [prefix], self.ranks.device, is_long)
        span = Span(prefix.tokens, 0, cache.rows_of(prefix), cache.state_after[None], cache.state_after[prefix])
        prefill(forward, [span] if len(shared) else [], cache, self.pass_tokens)
        return cache

    def _read_own(self, forward: Forward, texts: list[Example], cache: KVCache) -> list[Tensor]:
        n_shared = len(self.prefix.tokens)
        passes = [one for spans in self._groups(texts, cache) for one in prefill_passes(spans, cache, self.pass_tokens)]
        most_passes = max(self.ranks.all_gather(len(passes)))

        # All the passes' tokens, end to end: whether each predicts a target.
        is_read = np.concatenate([np.zeros(0, dtype=bool), *(text.supervised[n_shared + 1 :] for text in texts)])
        found = []
        for batch, view in passes:
            own, is_read = np.split(is_read, [len(batch.tokens)])
            found.append(forward(_reading(batch, np.flatnonzero(own)), view).cpu())
        for _ in range(most_passes - len(passes)):  # sharded ranks must keep in step
            forward(*idle_pass(self.ranks.device))
        return list(torch.cat(found).split([text.n_supervised for text in texts])) if texts else []

    def _groups(self, texts: list[Example], cache: KVCache) -> Iterator[list[Span]]:
        """As many at a time as the cache has room for. A text's last token predicts nothing."""
        spans: list[Span] = []
        used = 0
        for text in texts:
            whole = text.tokens[:-1].astype(np.int64)
            own = whole[len(self.prefix.tokens) :]
            if spans and (len(spans) == SLOTS or used + len(own) > self.pass_tokens):
                yield spans
                spans, used = [], 0
            rows = np.concatenate([cache.rows_of(self.prefix), used + np.arange(len(own))])
            spans.append(Span(whole, len(self.prefix.tokens), rows, cache.state_after[self.prefix], len(spans)))
            used += len(own)
        yield spans


def _reading(batch: Batch, indices: np.ndarray) -> Batch:
    wanted = torch.from_numpy(indices).to(batch.tokens.device)
    return replace(batch, last_block_segments=batch.segments, logits_indices=wanted)
