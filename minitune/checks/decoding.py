"""A decoding step for the self-test, with every way in which keys may lie in the cache."""

import numpy as np
import torch

from minitune.batch import Segments
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.passes import Running, decode_inputs, decode_pass
from minitune.sampling.prefixes import Prefix


def decoding_step(device: torch.device) -> tuple[Segments, int]:
    """Its segments, and how many rows its cache has. One slot is free, and two prefixes are nested."""
    trunk = Prefix(np.arange(70), None)
    branch = Prefix(np.arange(75), trunk)
    cache = KVCache(5, 40, [trunk, branch], device)
    places = [(0, branch, 75), (1, None, 39), (3, trunk, 82), (4, branch, 100)]
    running = [Running(slot, prefix, slot, token=0, position=position) for slot, prefix, position in places]
    for sequence in running:
        cache.assign(sequence.slot, sequence.prefix)
    batch, _ = decode_pass(running, decode_inputs(running, cache), cache)
    return batch.segments, cache.n_rows
