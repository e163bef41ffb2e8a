"""Runs on several ranks that start in a fraction of a second."""

import multiprocessing

import pytest

PRELOAD = [
    "minitune.run.loop",
    "minitune.distributed.sharding",
    "torch._dynamo",
    "tests.support.jobs",
    "tests.support.hurry",
]


@pytest.fixture
def quick_ranks(monkeypatch):
    """Ranks are forked from a process that has imported torch once. For the CPU only."""
    multiprocessing.set_forkserver_preload(PRELOAD)
    monkeypatch.setattr("minitune.distributed.spawn.START_METHOD", "forkserver")
