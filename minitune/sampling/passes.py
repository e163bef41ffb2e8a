"""The two kinds of forward pass, each as a batch and a view of the cache.

    prefill    many tokens of a prompt at once, only to fill the cache
    decode     the last token of each running sequence, for the logits of its next

Both are the attention seam again: a segment has its new tokens as queries, and its keys are rows of the cache.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minitune.batch import Batch, Segments
from minitune.device import to_device
from minitune.image_ids import is_image, outside_images, positions_of, text_ids
from minitune.ops.decode_attention import CachedSegments, KeyBlock
from minitune.sampling.kv_cache import CacheView, KVCache
from minitune.sampling.prefixes import Prefix, Tokens, length_of, path_to

Forward = Callable[[Batch, CacheView], Tensor]
MOST_GATHERED = 2**14  # keys in a prefill pass, which copies a prefix's for each sequence that reads it


class Span(NamedTuple):
    """A text to prefill. Its first `n_cached` tokens are in the cache already."""

    text: Tokens
    n_cached: int
    rows: Tokens  # for each of its tokens
    state_from: int
    state_to: int

    @property
    def tokens(self) -> Tokens:
        return self.text[self.n_cached :]


@dataclass(eq=False)
class Running:
    """A sequence in a slot. Its last token is not in the cache yet."""

    slot: int
    prefix: Prefix | None
    state: int  # its slot's, or its prefix's until it has one of its own
    token: int
    position: int
    rope_shift: int = 0  # RoPE's position is less than that, after one of Qwen's images
    is_idle: bool = False  # a CUDA graph runs every slot, and must not write in one whose episode waits for a tool

    def advance(self, token: int) -> None:
        self.state = self.slot
        self.token = token
        self.position += 1


def prefill(forward: Forward, spans: Iterable[Span], cache: KVCache, most_tokens: int) -> None:
    for batch, view in prefill_passes(spans, cache, most_tokens):
        forward(batch, view)


def prefill_passes(spans: Iterable[Span], cache: KVCache, most_tokens: int) -> Iterator[tuple[Batch, CacheView]]:
    """A span that does not fit in one pass goes on in the next, so a long prompt needs no more memory than a short."""
    waiting = deque(spans)
    while waiting:
        taken: list[Span] = []
        room = most_tokens
        while waiting and room > 0 and sum(len(span.rows) for span in taken) < MOST_GATHERED:
            span = waiting.popleft()
            end = outside_images(span.text, span.n_cached + room)
            if end < len(span.text):
                waiting.appendleft(span._replace(n_cached=end, state_from=span.state_to))
                span = span._replace(text=span.text[:end], rows=span.rows[:end])
            taken.append(span)
            room -= len(span.tokens)
        yield _prefill_pass(taken, cache)


def idle_pass(device: torch.device) -> tuple[Batch, CacheView]:
    """One token, with a cache of its own."""
    cache = KVCache(1, 1, [], device)
    return _prefill_pass([Span(np.zeros(1, dtype=np.int64), 0, cache.assign(0, None), 0, 0)], cache)


def _prefill_pass(spans: list[Span], cache: KVCache) -> tuple[Batch, CacheView]:
    def joined(arrays: Iterable[Tokens]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays)))

    tokens = np.concatenate([span.tokens for span in spans])
    query_lengths = [len(span.tokens) for span in spans]
    key_lengths = [len(span.rows) for span in spans]
    key_index = joined(span.rows for span in spans)
    last_rows = torch.tensor(query_lengths).cumsum(dim=0) - 1
    nothing = torch.zeros(0, dtype=torch.long)
    batch = Batch(
        tokens=torch.from_numpy(text_ids(tokens)),
        positions=joined(positions_of(span.text)[span.n_cached :] for span in spans),
        segments=Segments.of(query_lengths, key_lengths, key_index),
        last_block_segments=Segments.of([1] * len(spans), key_lengths, key_index, last_rows),
        logits_indices=last_rows[:0],  # no logits are wanted
        targets=nothing,
        owners=nothing,
        n_examples=len(spans),
        image_ids=tokens if is_image(tokens).any() else None,
    )
    rows = to_device(joined(span.rows[span.n_cached :] for span in spans), cache.device)
    states_from, states_to = to_device(torch.tensor([(s.state_from, s.state_to) for s in spans]), cache.device).T
    return batch.to(cache.device), CacheView(cache, rows, states_from, states_to, is_decoding=False)


def decode(forward: Forward, running: Sequence[Running], cache: KVCache) -> Tensor:
    """The logits of each sequence's next token. `running` is in the order of the slots."""
    return forward(*decode_pass(running, decode_inputs(running, cache), cache))


def decode_inputs(running: Sequence[Running], cache: KVCache) -> Tensor:
    """All that changes from one step to the next, sent to the device as one tensor."""
    columns = []
    for s in running:
        row = s.slot * cache.slot_rows + s.position - length_of(s.prefix)
        written_to = (cache.spare_row, cache.spare_state) if s.is_idle else (row, s.slot)
        columns.append((s.token, s.position, s.position + s.rope_shift, s.slot, s.state, *written_to))
    return to_device(torch.tensor(columns).T.contiguous(), cache.device)


def decode_pass(running: Sequence[Running], inputs: Tensor, cache: KVCache) -> tuple[Batch, CacheView]:
    tokens, positions, rope_positions, slots, states_from, rows, states_to = inputs
    key_rows = [cache.host_table[s.slot, : s.position + 1] for s in running]
    key_index = torch.from_numpy(np.concatenate(key_rows, dtype=np.int64))
    gathering = Segments.of([1] * len(running), [len(rows) for rows in key_rows], key_index).to(cache.device)
    blocks = _slot_blocks(running, cache) + _prefix_blocks(running, cache) if cache.device.type == "cpu" else []
    segments = CachedSegments(**vars(gathering), table=cache.table, slots=slots, positions=positions, blocks=blocks)
    every_row = torch.arange(len(running), device=cache.device)
    batch = Batch(tokens, rope_positions, segments, segments, every_row, tokens[:0], tokens[:0], len(running))
    return batch, CacheView(cache, rows, states_from, states_to, is_decoding=True)


def _slot_blocks(running: Sequence[Running], cache: KVCache) -> list[KeyBlock]:
    """One for each run of neighbouring slots."""
    blocks = []
    for _, group in groupby(range(len(running)), key=lambda i: running[i].slot - i):
        members = list(group)
        queries = slice(members[0], members[-1] + 1)
        last_keys = torch.tensor([s.position - length_of(s.prefix) for s in running[queries]])
        distances = last_keys[:, None] - torch.arange(int(last_keys.max()) + 1)
        blocks.append(KeyBlock(queries, running[members[0]].slot * cache.slot_rows, cache.slot_rows, distances))
    return blocks


def _prefix_blocks(running: Sequence[Running], cache: KVCache) -> list[KeyBlock]:
    readers: dict[Prefix, list[int]] = {}
    for query, sequence in enumerate(running):
        for prefix in path_to(sequence.prefix):
            readers.setdefault(prefix, []).append(query)

    blocks = []
    for prefix, members in readers.items():
        are_neighbours = members[-1] - members[0] == len(members) - 1
        queries = slice(members[0], members[-1] + 1) if are_neighbours else torch.tensor(members)
        positions = torch.tensor([running[query].position for query in members])
        distances = positions[:, None] - torch.arange(prefix.start, len(prefix.tokens))
        blocks.append(KeyBlock(queries, cache.first_row[prefix], 0, distances))
    return blocks
