"""What PyTorch's CPU allocator really holds during a call, scratch inside an op included."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def bytes_held(function):
    """At the peak, beyond what was held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        function()
    events = recording.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate(size for _, size in changes))
