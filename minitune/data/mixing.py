"""Which of the prepared examples are held out, and how often each of the others is trained on.

The held-out part is split off first, so that no copy of a repeated example is ever in it.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from minitune.data.cache import Examples
from minitune.errors import UserError, counted


def split(total: int, fraction: float, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Which examples to train on, and which to hold out. Both stay in the files' order."""
    held_out = max(1, round(fraction * total))
    if held_out >= total:
        raise UserError(f"data.eval: {fraction} of {counted(total, 'example')} leaves none to train on. Lower it.")
    order = np.random.RandomState(seed).permutation(total)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


def source_numbers(examples: Examples) -> NDArray[np.int64]:
    """For each example, its source's place in the config's list."""
    ends = np.cumsum(examples.about["source_sizes"])  # a folder has one source after another
    return np.searchsorted(ends, examples.places(), side="right")


def repeated(examples: Examples, repeats: Sequence[float], seed: int) -> Examples:
    """A `repeat` of 2.3 takes all of a source twice, and then 30% of it, chosen by the seed."""
    if all(repeat == 1 for repeat in repeats):
        return examples
    numbers = source_numbers(examples)
    parts = []
    for number, repeat in enumerate(repeats):
        own = examples.places()[numbers == number]
        copies = math.floor(repeat)
        wanted = max(1, round(repeat * len(own)))  # a small source never vanishes
        shuffled = np.random.RandomState([seed, number, 1]).permutation(own)
        parts.append(np.tile(own, copies))
        parts.append(np.sort(shuffled[: wanted - copies * len(own)]))
    return Examples(examples.folder, np.concatenate(parts))
