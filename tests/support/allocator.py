"""What PyTorch's CPU allocator really holds, by its own profiler. It knows nothing of the planner's way of counting."""

from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile, record_function

from minitune.run.fork import Fork
from minitune.run.loop import run_rank
from minitune.run.saver import Saver


def run_peaks(config, ranks):
    """Runs a job from its start. Returns the fullest rank's peak bytes while it loads, and from then on."""

    def mark_the_end_of_loading(saver):
        with record_function("loaded"):
            pass

    recording = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with patch.object(Saver, "restore", mark_the_end_of_loading), recording:
        run_rank(config, True, Fork(), ranks)
    events = recording.profiler.kineto_results.events()
    (loaded,) = (event.start_ns() for event in events if event.name() == "loaded")
    mapped = Path(config.model.name, "model.safetensors").stat().st_size  # a mapping of the file is counted too
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]" and abs(e.nbytes()) != mapped)
    held = list(accumulate(size for _, size in changes))
    split = sum(at < loaded for at, _ in changes)
    by_rank = ranks.all_gather((max(held[:split]), max(held[split:])))
    return tuple(map(max, zip(*by_rank, strict=True)))
