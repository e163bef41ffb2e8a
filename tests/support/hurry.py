"""Tracing and drawing take longer than a tiny run does, so runs leave them out while SWITCH is set.

Importing this patches the process. Forked ranks import it too, and get the switch with their environment.
"""

import os

from minitune.planner.timeline import Trace
from minitune.planner.trace import Tracer
from minitune.run import plot

SWITCH = "MINITUNE_TESTS_HURRY"
NOTHING = Trace(uses_start=True)
_trace, _cache_sizes, _draw = Tracer.trace, Tracer.cache_sizes, plot.draw
_forward_bytes = Tracer.forward_bytes
Tracer.trace = lambda *arguments: NOTHING if SWITCH in os.environ else _trace(*arguments)
Tracer.cache_sizes = lambda *arguments: (1, 1) if SWITCH in os.environ else _cache_sizes(*arguments)
Tracer.forward_bytes = lambda *arguments: 1 if SWITCH in os.environ else _forward_bytes(*arguments)
plot.draw = lambda *arguments: None if SWITCH in os.environ else _draw(*arguments)
