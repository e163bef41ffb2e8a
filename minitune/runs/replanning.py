"""Planning a resumed run on a card that is more or less busy than it was.

The layout follows from the free memory. Another micro-batch size gives the same maths, but other rounding and other
dropout masks. So a run that can keep its layout does, and ends as it would have if it had never stopped.
"""

from collections.abc import Callable
from dataclasses import replace

from minitune.config import Config
from minitune.errors import notice
from minitune.hardware import Hardware
from minitune.planner.plan import GIB, Plan, Planner


def plan_as_before(
    planner: Callable[[Config, Hardware], Planner], config: Config, hardware: Hardware, in_use_at_start: int
) -> Plan:
    """The plan that the run began with. If that no longer fits, one with the same micro-batches, and else any."""
    now = planner(config, hardware)
    if config.train.memory != "auto" or hardware.kind != "cuda" or hardware.in_use == in_use_at_start:
        return now.plan()

    before = planner(config, hardware.with_in_use(in_use_at_start)).plan()
    if before.problem:  # the run began on a larger card
        return now.plan()
    if before.peak_bytes <= now.budget:
        if now.budget >= before.budget + GIB:
            notice("More memory is free than when this run began. It keeps its layout: set train.memory to plan anew.")
        return replace(before, budget=now.budget)

    same_batches = replace(config, train=replace(config.train, micro_tokens=before.layout.micro_tokens))
    plan = planner(same_batches, hardware).plan()
    if not plan.problem:
        notice("Less memory is free than when this run began, so it takes a leaner layout with the same micro-batches.")
        return plan
    notice(
        "Less memory is free than when this run began, and its micro-batches no longer fit. Smaller ones round "
        "otherwise, and draw other dropout masks. To carry on exactly, stop and close what holds the memory."
    )
    return now.plan()
