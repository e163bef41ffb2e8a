"""Attention for a tree of very many branches, a few of them at a time.

Each branch gathers a copy of the keys that it shares. For a chat of 200 turns, those copies would outweigh all its
other activations. Here only one group's exist at a time, and backward gathers them again.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from minitune.batch import Segments

KEYS_PER_ROW = 8
LEAST_KEYS = 2**15  # fewer are never worth a second forward


def is_wide(segments: Segments, n_rows: int) -> bool:
    is_packed = type(segments) is Segments and segments.key_index is not None  # and not a step of generating
    return is_packed and len(segments.key_lengths) > 1 and sum(segments.key_lengths) > _most_keys(n_rows)


def attend_in_groups(
    attend: Callable[[Tensor, Tensor, Tensor, Segments], Tensor], q: Tensor, k: Tensor, v: Tensor, segments: Segments
) -> Tensor:
    """q has the queries alone. k and v have every row, and are not yet gathered."""
    groups = _groups(segments, _most_keys(len(k)))
    queries = q.split([sum(group.query_lengths) for group in groups])
    outputs = []
    for own_q, group in zip(queries, groups, strict=True):
        outputs.append(checkpoint(attend, own_q, k, v, group, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs)


def _most_keys(n_rows: int) -> int:
    return max(KEYS_PER_ROW * n_rows, LEAST_KEYS)


def _groups(segments: Segments, most_keys: int) -> list[Segments]:
    assert segments.key_index is not None
    key_starts = [0, *accumulate(segments.key_lengths)]
    n_segments = len(segments.key_lengths)
    groups = []
    first = 0
    for end in range(1, n_segments + 1):
        if end < n_segments and key_starts[end + 1] - key_starts[first] <= most_keys:
            continue
        group = Segments(
            query_lengths=segments.query_lengths[first:end],
            key_lengths=segments.key_lengths[first:end],
            query_offsets=segments.query_offsets[first : end + 1] - segments.query_offsets[first],
            key_offsets=segments.key_offsets[first : end + 1] - segments.key_offsets[first],
            key_index=segments.key_index[key_starts[first] : key_starts[end]],
        )
        groups.append(group)
        first = end
    return groups
