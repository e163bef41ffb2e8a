"""Which plan a resumed run takes, given a planner whose choices can be worked out by hand."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from minitune.config.reader import read_config
from minitune.planner.plan import plan_as_before
from tests.support import RTX4090

GIB = 2**30
NEEDS = {(2048, "none"): 20, (1024, "none"): 14, (2048, "all"): 10, (1024, "all"): 7}  # GiB, the fastest first


@dataclass
class Plan:
    layout: SimpleNamespace
    peak_bytes: int
    budget: int
    problem: bool


class Planner:
    def __init__(self, config, hardware):
        self.budget = hardware.memory
        self.layouts = [layout for layout in NEEDS if config.train.micro_tokens in ("auto", layout[0])]

    def plan(self):
        fitting = [layout for layout in self.layouts if NEEDS[layout] * GIB <= self.budget]
        size, recompute = fitting[0] if fitting else self.layouts[-1]
        layout = SimpleNamespace(micro_tokens=size, recompute=recompute)
        return Plan(layout, NEEDS[size, recompute] * GIB, self.budget, not fitting)


@pytest.mark.parametrize(
    ("in_use_then", "in_use_now", "memory", "expected", "words"),
    [
        (8, 8, "auto", (1024, "none"), None),
        (0, 3, "auto", (2048, "none"), None),
        (8, 0, "auto", (1024, "none"), "It keeps its layout"),
        (0, 8, "auto", (2048, "all"), "with the same micro-batches"),
        (0, 16, "auto", (1024, "all"), "other dropout masks"),
        (8, 0, "24GiB", (2048, "none"), None),
        (60, 0, "auto", (2048, "none"), None),  # it began on a larger card
    ],
)
def test_it_changes_as_little_as_it_can(in_use_then, in_use_now, memory, expected, words, capsys):
    config = read_config(None, ["model.name=m", "data.train=t", "output=o", f"train.memory={memory}"])
    plan = plan_as_before(Planner, config, RTX4090.with_in_use(in_use_now * GIB), in_use_then * GIB)
    assert (plan.layout.micro_tokens, plan.layout.recompute) == expected
    assert plan.budget == (24 - in_use_now) * GIB and not plan.problem
    said = capsys.readouterr().err
    assert words in said if words else said == ""
