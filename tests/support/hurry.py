"""Tracing and drawing take longer than a tiny run does, so runs leave them out while SWITCH is set.

Importing this patches the process. Forked ranks import it too, and get the switch with their environment.
"""

import os

from minitune.planner.timeline import Trace
from minitune.planner.trace import Tracer
from minitune.runs import plot

SWITCH = "MINITUNE_TESTS_HURRY"
NOTHING = Trace(uses_start=True)
_trace, _draw = Tracer.trace, plot.draw
Tracer.trace = lambda *arguments: NOTHING if SWITCH in os.environ else _trace(*arguments)
plot.draw = lambda *arguments: None if SWITCH in os.environ else _draw(*arguments)
