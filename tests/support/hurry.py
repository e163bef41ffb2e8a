"""Tracing and drawing take longer than a tiny run does, so runs leave them out while SWITCH is set.

Importing this patches the process. Forked ranks import it too, and get the switch with their environment.
"""

import os
from collections import Counter

from minitune.planner import plan
from minitune.planner.trace import Trace
from minitune.runs import plot

SWITCH = "MINITUNE_TESTS_HURRY"
NOTHING = Trace((Counter(),), 0, 0, 0, uses_start=True)
_trace, _draw = plan.trace, plot.draw
plan.trace = lambda *arguments: NOTHING if SWITCH in os.environ else _trace(*arguments)
plot.draw = lambda *arguments: None if SWITCH in os.environ else _draw(*arguments)
