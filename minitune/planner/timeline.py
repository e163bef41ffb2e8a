"""What a trace finds: a step as a row of stretches, each of which is one block's forward, or its backward, or the rest.

A stretch says how memory changes in it, and not how much there is. So stretches can be repeated, which makes a
model deeper, and taken from two traces, which recomputes some of its blocks. Adding them up gives the peak.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from minitune.planner.memory_tracker import HOST
from minitune.planner.work import Work

FORWARD = "forward"
BACKWARD = "backward"
EVALUATION = "evaluation"
UPDATE = "update"  # the optimizer's
BETWEEN = "between"  # what is there before a pass begins, and dropping the last step's gradients


@dataclass(frozen=True)
class Stretch:
    """A part of a step. Its bytes are by label, and are beyond those that were live when it began."""

    stage: str
    block: int | None  # None outside the blocks
    at_end: Mapping[str, int]
    at_peak: Mapping[str, int] = field(default_factory=dict)  # on the device
    host_peak: int = 0
    work: Work = field(default_factory=Work)


@dataclass(frozen=True)
class Trace:
    """What a step with one pass needs."""

    stretches: tuple[Stretch, ...] = ()
    uses_start: bool = False  # the objective called `as_started`

    @cached_property
    def at_peak(self) -> Counter[str]:
        """The bytes on the device at its fullest."""
        peak: Counter[str] = Counter()
        for live, stretch in self._with_live_bytes():
            if live.total() - live[HOST] + sum(stretch.at_peak.values()) > peak.total():
                peak = live.copy()
                peak.update(stretch.at_peak)
                del peak[HOST]
        return peak

    @cached_property
    def host_bytes(self) -> int:
        return max((live[HOST] + stretch.host_peak for live, stretch in self._with_live_bytes()), default=0)

    @property
    def at_rest(self) -> Counter[str]:
        """The bytes that are live before a pass begins."""
        return Counter(self.stretches[0].at_end if self.stretches else {})

    def work_of_blocks(self) -> list[Work]:
        """Each block's, forward and backward."""
        works: dict[int, Work] = {}
        for stretch in self._in_pass():
            if stretch.block is not None:
                works[stretch.block] = works.get(stretch.block, Work()) + stretch.work
        return list(works.values())

    def work_of_pass(self) -> Work:
        return sum((stretch.work for stretch in self._in_pass()), Work())

    def work_of_update(self) -> Work:
        return sum((stretch.work for stretch in self.stretches if stretch.stage == UPDATE), Work())

    @property
    def forward_bytes(self) -> int:
        """No less than a pass with no backward takes: the fullest block's forward, and as much again for its inputs."""
        forward = [stretch for stretch in self.stretches if stretch.stage == FORWARD and stretch.block is not None]
        return 2 * max((sum(stretch.at_peak.values()) for stretch in forward), default=0)

    def kept_by_blocks(self) -> list[int]:
        """The bytes that each block's forward leaves behind for backward."""
        forward = [stretch for stretch in self.stretches if stretch.stage == FORWARD and stretch.block is not None]
        return [sum(stretch.at_end.values()) for stretch in forward]

    def keeping_from(self, first_kept: int, kept: "Trace") -> "Trace":
        """This trace recomputes every block, and `kept` none. The result recomputes those before `first_kept`."""
        stretches = []
        for mine, theirs in zip(self.stretches, kept.stretches, strict=True):
            is_kept = mine.block is not None and mine.block >= first_kept
            stretches.append(theirs if is_kept else mine)
        return replace(self, stretches=tuple(stretches))

    def _in_pass(self) -> list[Stretch]:
        return [stretch for stretch in self.stretches if stretch.stage in (FORWARD, BACKWARD)]

    def _with_live_bytes(self) -> Iterator[tuple[Counter[str], Stretch]]:
        live: Counter[str] = Counter()
        for stretch in self.stretches:
            yield live, stretch
            live.update(stretch.at_end)


def deepened(stretches: Sequence[Stretch], stand_ins: Sequence[int]) -> list[Stretch]:
    """From the stretches of a few blocks to those of them all. `stand_ins` says which stands for each."""
    deep = []
    for sweep in _sweeps(stretches):
        if sweep[0].block is None:
            deep += sweep
            continue
        traced = {stretch.block: stretch for stretch in sweep}
        blocks = [replace(traced[stand_in], block=i) for i, stand_in in enumerate(stand_ins) if stand_in in traced]
        deep += reversed(blocks) if sweep[0].stage == BACKWARD else blocks
    return deep


def _sweeps(stretches: Sequence[Stretch]) -> list[list[Stretch]]:
    """Each is one way through the blocks, or one stretch outside them. An objective may call the model many times."""
    sweeps: list[list[Stretch]] = []
    for stretch in stretches:
        so_far = [earlier.block for earlier in sweeps[-1]] if sweeps else [None]
        is_in_blocks = stretch.block is not None and None not in so_far
        if is_in_blocks and stretch.block not in so_far and stretch.stage == sweeps[-1][0].stage:
            sweeps[-1].append(stretch)
        else:
            sweeps.append([stretch])
    return sweeps
