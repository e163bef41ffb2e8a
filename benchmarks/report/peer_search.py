"""Finding each installed peer's fastest settings, in what time there is."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.shapes import GIB, Shape
from harness.trials import PLAIN_LOOP, Trial, flags_of, is_installed
from trainers import Job

# From the most memory to the least.
WAYS = [{"micro_batch": size, "recompute": recompute} for recompute in (False, True) for size in (8, 4, 2, 1)]
LEAST_SECONDS = 15  # no trainer starts in less
ENOUGH_SECONDS = 100  # for a run on a slow GPU


@dataclass(frozen=True)
class Attempt:
    """One peer, at one of its settings."""

    name: str
    way: Job
    trial: Trial


def ways_to_try(name: str, shape: Shape, longest: int, machine: Mapping[str, Any]) -> list[Job]:
    """The best guess, then a leaner way and a bolder one, then ever leaner ones. Empty if the weights do not fit."""
    dense_fits = shape.weight_bytes(nf4=False) + 3 * GIB < machine["free"]
    nf4 = is_installed("bitsandbytes") and (name != PLAIN_LOOP or not dense_fits)
    if not nf4 and not dense_fits:
        return []

    room = machine["free"] - shape.weight_bytes(nf4) - GIB
    fitting = [index for index, way in enumerate(WAYS) if _activation_bytes(shape, longest, way) < room]
    guess = min(fitting, default=len(WAYS) - 1)
    order = [guess, guess + 1, guess - 1, *range(guess + 2, len(WAYS))]
    return [WAYS[index] | flags_of(name, machine) | {"nf4": nf4} for index in order if 0 <= index < len(WAYS)]


class Search:
    """First each peer runs once. Then, the fastest first, each tries the rest of its three best ways."""

    def __init__(self, run: Callable[[Job, float], Trial], speed: Callable[[Trial], float], deadline: float) -> None:
        self.run = run
        self.speed = speed
        self.deadline = deadline
        self.attempts: list[Attempt] = []
        self.needed: float = LEAST_SECONDS  # for one more try

    def through(self, ways: Mapping[str, Sequence[Job]]) -> list[Attempt]:
        for name in ways:
            for way in ways[name]:
                trial = self._try(name, way)
                if trial is None or not trial.ran_out_of_memory:  # a leaner way would mend no other failure
                    break

        whole = [attempt for attempt in self.attempts if not attempt.trial.finished.problem]
        for attempt in sorted(whole, key=lambda attempt: self.speed(attempt.trial), reverse=True):
            its_ways = ways[attempt.name]
            if attempt.way == its_ways[0]:  # otherwise, the bolder ways are known not to fit
                for way in its_ways[1:3]:
                    self._try(attempt.name, way)
        return self.attempts

    def _try(self, name: str, way: Job) -> Trial | None:
        """None if there is no time for it."""
        started = time.monotonic()
        left = self.deadline - started
        if left < self.needed:
            return None
        until = min(self.deadline, started + max(ENOUGH_SECONDS, left / 2))  # a hang leaves the next some time
        trial = self.run(way, until)
        self.attempts.append(Attempt(name, way, trial))
        if not trial.finished.problem:
            self.needed = time.monotonic() - started
        return trial


def _activation_bytes(shape: Shape, longest: int, way: Job) -> int:
    """Roughly what transformers keeps for backward. It only orders the tries."""
    block = 2 * (14 * shape.hidden + 4 * shape.ffn)
    blocks = block + 2 * shape.hidden * shape.layers if way["recompute"] else block * shape.layers
    logits = 14 * shape.vocab  # once in 16 bits, and three times in fp32
    return way["micro_batch"] * longest * (blocks + logits)
