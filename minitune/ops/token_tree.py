"""Which token comes before which, for layers that read their tokens in order and have no attention to gather keys.

In a packed batch, the token before a segment's first is not the one beside it. There is none, if the segment begins
an example. If it goes on from a shared prefix, it is that prefix's last token. So they form trees:

    tokens      s s s a a b b c c         a and b share the prefix s, and c shares nothing
    index       0 1 2 3 4 5 6 7 8
    previous    - 0 1 2 3 2 5 - 7

All of it is worked out on the host from the segments' lengths, once for each pass.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from minitune.batch import Segments
from minitune.device import to_device

NONE = -1
CHUNK = 64  # tokens


@dataclass(frozen=True)
class Windows:
    """What a causal convolution reads for some tokens: each token, after those that come before it."""

    rows: Tensor  # [n, taps]; the last column is the token itself
    is_real: Tensor  # [n, taps, 1]; false before an example's first token


@dataclass(frozen=True)
class Chunks:
    """The tokens, cut into *runs* that no branch leaves from the middle of, and those into chunks, padded to CHUNK.

    They are sorted by *level*: how many chunks come before them in their example. The PyTorch fallback scans a level
    at a time. The kernel scans whole runs side by side, by *depth*: how many runs come before them.
    """

    rows: Tensor  # [chunks, CHUNK]
    is_real: Tensor  # [chunks, CHUNK, 1]; false for padding
    places: Tensor  # [tokens] where each token is in `rows.flatten()`
    parents: Tensor  # [chunks] the chunk before each, or NONE
    last: Tensor  # [segments] each one's last chunk
    levels: tuple[int, ...]  # how many chunks each level has
    in_order: Tensor  # [chunks] their numbers, in the order of the tokens
    runs: Tensor  # [runs, 4] by depth: each one's range of `in_order`, and the range of the runs that go on from it
    depths: tuple[int, ...]  # how many runs each depth has


class TokenTree:
    """The order of a batch's tokens. As when it is packed, a segment must share its prefix with the one before it."""

    def __init__(self, segments: Segments, taps: int, device: torch.device) -> None:
        """`taps` is how many tokens a convolution reads."""
        self.taps = taps
        self.device = device
        self.bounds = (0, *accumulate(segments.query_lengths))  # segment i is from bounds[i] up to bounds[i + 1]
        self.previous = np.arange(self.bounds[-1]) - 1

        path: list[tuple[int, int]] = []  # the first position and token of each segment that leads to the latest
        for start, n_own, n_keys in zip(self.bounds, segments.query_lengths, segments.key_lengths, strict=False):
            n_shared = n_keys - n_own
            while path and path[-1][0] >= n_shared:
                path.pop()
            self.previous[start] = NONE
            if path:
                first_position, first_row = path[-1]
                self.previous[start] = first_row + n_shared - 1 - first_position
            path.append((n_shared, start))

        first_rows = [row for start, end in pairwise(self.bounds) for row in range(start, end)[: taps - 1]]
        self.first_windows = self.windows(first_rows)  # those that reach back past their segment's start
        self.chunks = self._cut_into_chunks()

    def windows(self, rows: ArrayLike) -> Windows:
        columns = [np.asarray(rows, dtype=np.int64)]
        for _ in range(self.taps - 1):
            columns.insert(0, np.where(columns[0] == NONE, NONE, self.previous[columns[0]]))
        index = np.stack(columns, axis=1)
        return Windows(self._tensor(index.clip(min=0)), self._tensor(index[..., None] != NONE))

    def _cut_into_chunks(self) -> Chunks:
        # A run ends where a segment does, and after each token that a branch leaves from.
        cuts = sorted({*self.bounds, *(int(self.previous[start]) + 1 for start in self.bounds[:-1])})
        starts = [start for first, end in pairwise(cuts) for start in range(first, end, CHUNK)]
        ends = [*starts[1:], self.bounds[-1]]

        parents = [bisect_right(starts, self.previous[start]) - 1 for start in starts]
        levels: list[int] = []
        for parent in parents:
            levels.append(0 if parent == NONE else levels[parent] + 1)
        order = np.argsort(levels, kind="stable")
        numbers = np.append(np.argsort(order), NONE)  # each chunk's, once sorted. NONE stays NONE.

        rows = np.array(starts)[order, None] + np.arange(CHUNK)
        is_real = rows < np.array(ends)[order, None]
        places = np.empty_like(self.previous)
        places[rows[is_real]] = np.flatnonzero(is_real)
        runs, depths = self._runs(cuts, starts)
        return Chunks(
            rows=self._tensor(np.where(is_real, rows, 0)),
            is_real=self._tensor(is_real[..., None]),
            places=self._tensor(places),
            parents=self._tensor(numbers[parents][order]),
            last=self._tensor(numbers[[bisect_left(ends, end) for end in self.bounds[1:]]]),
            levels=tuple(Counter(sorted(levels)).values()),
            in_order=self._tensor(numbers[:-1]),
            runs=self._tensor(np.array(runs)),
            depths=tuple(Counter(depths).values()),
        )

    def _runs(self, cuts: list[int], starts: list[int]) -> tuple[list[tuple[int, ...]], list[int]]:
        """`Chunks.runs`, and each one's depth. They are taken breadth first, so a run's children are neighbours."""
        children = defaultdict(list)  # by the token that they go on from
        for start, end in pairwise(cuts):
            children[int(self.previous[start])].append((start, end))

        queue = [(start, end, 0) for start, end in children[NONE]]
        runs: list[tuple[int, ...]] = []
        for start, end, depth in queue:  # which grows meanwhile
            first_child = len(queue)
            queue += [(*child, depth + 1) for child in children[end - 1]]
            runs.append((bisect_left(starts, start), bisect_left(starts, end), first_child, len(queue)))
        return runs, [depth for _, _, depth in queue]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.device)
