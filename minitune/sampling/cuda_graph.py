"""Decoding by a CUDA graph. A step is a thousand small launches, and the host takes longer over them than the GPU.

A graph records the launches once, with the addresses of their tensors, and replays them all by one call. So every step
must have the same shapes, which means all the slots, and must read what changes from the same tensor.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from minitune.hardware import capture_graph, to_device
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.passes import Forward, Running, decode, decode_inputs, decode_pass

CHECKED_STEPS = 4


class GraphedSteps:
    """`passes.decode`, for the steps of one cache."""

    def __init__(self) -> None:
        self.inputs = torch.empty(0)
        self.replay: Callable[[], Tensor] | None = None

    def __call__(self, forward: Forward, running: list[Running], cache: KVCache) -> Tensor:
        by_slot = {sequence.slot: sequence for sequence in running}
        zeros = cache.state_after[None]
        every_slot = [by_slot.get(slot) or Running(slot, None, zeros, 0, 0) for slot in range(cache.n_slots)]
        inputs = decode_inputs(every_slot, cache)

        if self.replay is None:
            # The first step runs as usual, which compiles its kernels. Recording it again then runs nothing.
            self.inputs = inputs
            self.arguments = decode_pass(every_slot, inputs, cache)  # the graph reads these, so they must stay alive
            logits = forward(*self.arguments)
            self.replay = capture_graph(partial(forward, *self.arguments))
        else:
            self.inputs.copy_(inputs)
            logits = self.replay()
        return logits.index_select(0, to_device(torch.tensor(list(by_slot)), cache.device))


def distance_from_eager(forward: Forward, device: torch.device) -> float:
    """How far a few replayed steps' logits are from those of ordinary steps, as a share of their size."""
    results = []
    for step in (decode, GraphedSteps()):
        cache = KVCache(2, CHECKED_STEPS, [], device)
        running = [Running(slot, None, cache.state_after[None], token=slot, position=0) for slot in range(2)]
        for slot in range(2):
            cache.assign(slot, None)
        for token in range(CHECKED_STEPS):
            logits = step(forward, running, cache)
            for sequence in running:
                sequence.advance(token + sequence.slot)
        results.append(logits.float())
    expected, found = results
    return ((found - expected).norm() / expected.norm()).item()
