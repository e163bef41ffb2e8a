"""Decoding by a CUDA graph. A step is a thousand small launches, and the host takes longer over them than the GPU.

A graph records the launches once, with the addresses of their tensors, and replays them all by one call. So every step
must have the same shapes, which means all the slots, and must read what changes from the same tensor.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from minitune.device import can_capture_graph, capture_graph, to_device
from minitune.errors import first_line, logger
from minitune.layers.experts import RoutedExperts
from minitune.models.decoder import Decoder
from minitune.ops.backend import CACHED
from minitune.ops.edits import edited_ops, is_hooked
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.passes import Forward, Running, decode, decode_inputs, decode_pass

CHECKED_STEPS = 4
TOLERANCE = 1e-3  # it launches the same kernels, so it should not differ at all


class GraphedSteps:
    """`passes.decode`, for the steps of one cache."""

    def __init__(self) -> None:
        self.inputs = torch.empty(0)
        self.replay: Callable[[], Tensor] | None = None

    def __call__(self, forward: Forward, running: list[Running], cache: KVCache) -> Tensor:
        by_slot = {sequence.slot: sequence for sequence in running}
        zeros = cache.state_after[None]
        every_slot = [
            by_slot.get(slot) or Running(slot, None, zeros, 0, 0, is_idle=True) for slot in range(cache.n_slots)
        ]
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


def can_replay(model: Decoder, device: torch.device) -> bool:
    """A step must never wait for the host, nor run Python that matters, such as a hook. FSDP works by hooks."""
    if not can_capture_graph(device) or CACHED not in model.backend.fast:
        return False
    modules = list(model.modules())
    are_grouped = all(module.is_grouped for module in modules if isinstance(module, RoutedExperts))
    runs_python = edited_ops() or is_hooked(modules)
    return are_grouped and not (runs_python or model.embedding_on_host or model.backend.compiled)


def passes_its_check(forward: Forward, device: torch.device) -> bool:
    """A fork's layer may read a length on the host, which a graph would never see change."""
    try:
        distance = _distance_from_eager(forward, device)
        problem = None if distance <= TOLERANCE else f"differs from eager decoding by {distance:.1e}"
    except RuntimeError as error:
        problem = first_line(error)
    if problem:
        logger.warning(
            f"Decoding by a CUDA graph failed its check ({problem}). Going without: same results, less speed."
        )
    return problem is None


def _distance_from_eager(forward: Forward, device: torch.device) -> float:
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
