"""With no data to go by: the micro-batches that between them need as much memory as any data could.

With flash attention that is the one with the most rows, all supervised. Otherwise a prompt can cost memory, because
it leaves the last block fewer queries than keys. And an example can need more than a longer one does.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from minitune.batch import Batch
from minitune.data.bins import ALIGN
from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.ops.backend import TILED, Backend
from minitune.ops.fused.chunked_attention import LONG
from minitune.ops.fused.tiled_attention import TILE


def stand_in(length: int, token: int, columns: Mapping[str, Any], prompt: int = 0) -> Example:
    """An example that repeats one token, so that it shares no prefix with one that repeats another.

    `prompt` is how many of its first rows no loss reads.
    """
    first_supervised = min(1 + prompt, length - 1)
    return Example(np.full(length, token, np.int32), np.arange(length) >= first_supervised, columns=columns)


def shaped_like(example: Example, length: int, number: int = 0) -> Example:
    """A stand-in with its columns, and as many branches, each of `length` tokens. Each `number` gives others."""
    n_branches = example.n_branches
    return example.with_branches([stand_in(length, number * n_branches + i, {}) for i in range(n_branches)])


def worst_cases(longest: Example, n_examples: int, packing: Packing, backend: Backend) -> list[Batch]:
    """For a rank that gets `n_examples` a step. The first has examples as long as `longest`."""
    skipped = 1 if packing.skip else 0  # an example's last token is then no row
    longest_rows = len(longest) - skipped
    most_rows = min(packing.micro_tokens // ALIGN * ALIGN, n_examples * longest_rows)

    def filled_with(rows_each: int, prompt: int) -> Batch:
        n_whole, rest = divmod(max(most_rows, rows_each), rows_each)  # one that is too long goes alone
        rows = [rows_each] * n_whole
        if rest >= ALIGN:
            rows.append(rest)
        examples = [stand_in(n + skipped, i, longest.columns, prompt) for i, n in enumerate(rows)]
        (batch,) = pack(examples, replace(packing, micro_tokens=sum(rows) + ALIGN))
        return batch

    cases = [filled_with(longest_rows, prompt=0)]
    if backend.builds_masks and packing.skip:  # the shortest prompt leaves the largest mask
        cases.append(filled_with(longest_rows, prompt=1))
    if backend.builds_masks and longest_rows > LONG:  # these keep their masks for backward, and longer ones do not
        cases.append(filled_with(LONG, prompt=1))
    if TILED in backend.fast and packing.skip and longest_rows > TILE:  # the last tile, which has every key, is full
        cases.append(filled_with(longest_rows, prompt=longest_rows % TILE))
    return cases
