"""Where one step's time goes: its kernels, how many are launched, and how long the GPU has nothing to do."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

TOP = 20


class Span(NamedTuple):
    """One kernel's run, in seconds."""

    name: str
    start: float
    end: float


class StepProfile:
    """Records from when it is made until `finish`. On a CPU, PyTorch's operators stand in for kernels."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        # Recording the host's operators as well would slow the launches, and make the GPU look idler than it is.
        self.profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
        self._wait()
        self.profiler.start()
        self.started = time.perf_counter()

    def finish(self) -> dict[str, Any]:
        self._wait()
        seconds = time.perf_counter() - self.started
        self.profiler.stop()
        events = [event for event in self.profiler.events() if self._is_kernel(event)]
        if not events:
            raise RuntimeError("the profiler saw no kernel. CUPTI may be missing, or not allowed in this container.")
        spans = [Span(event.name, event.time_range.start / 1e6, event.time_range.end / 1e6) for event in events]
        return summarise(spans) | {"seconds": seconds}

    def _is_kernel(self, event: Any) -> bool:
        if self.on_gpu:
            return event.device_type == DeviceType.CUDA and not event.is_user_annotation
        is_nested = event.cpu_parent is not None and event.cpu_parent.name.startswith("aten::")
        return event.name.startswith("aten::") and not is_nested

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


def summarise(spans: Sequence[Span]) -> dict[str, Any]:
    """Streams overlap, so the busy time is that of the spans' union."""
    busy = 0.0
    busy_until = -math.inf
    seconds: Counter[str] = Counter()
    for span in sorted(spans, key=lambda span: span.start):
        busy += max(0, span.end - max(span.start, busy_until))
        busy_until = max(busy_until, span.end)
        seconds[span.name] += span.end - span.start
    launches = Counter(span.name for span in spans)
    top = [(name, launches[name], total) for name, total in seconds.most_common(TOP)]
    return {"busy": busy, "launches": len(spans), "top": top}
