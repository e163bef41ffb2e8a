"""Starting a trainer in a fresh process, and reading what it measured. Nothing here imports torch."""

import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers import ROOT, Job

from harness import processes
from harness.processes import Finished

BENCHMARKS = ROOT / "benchmarks"
FROM_THE_CHECKOUT = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
PLAIN_LOOP = "transformers + PEFT"
LOSS_LIMIT = 0.02  # how far two trainers' losses may differ


@dataclass(frozen=True)
class Peer:
    """Another trainer."""

    packages: tuple[str, ...]  # that it needs
    flags: Job  # that choose it in peers.py


TRL_PACKAGES = ("trl", "datasets", "transformers", "peft")
PEERS = {  # the one that should be fastest first
    "Unsloth": Peer(("unsloth", *TRL_PACKAGES), {"unsloth": True}),
    "TRL with Liger": Peer(("liger_kernel", *TRL_PACKAGES), {"liger": True}),
    "TRL": Peer(TRL_PACKAGES, {}),
    PLAIN_LOOP: Peer(("transformers", "peft"), {"plain_loop": True}),
}


@dataclass(frozen=True)
class Trial:
    """One run of one trainer, whole or not."""

    finished: Finished
    started: float
    measured: dict[str, Any]  # what its `Recorder` wrote

    @property
    def losses(self) -> list[float]:
        return self.measured["losses"]

    @property
    def step_seconds(self) -> list[float]:
        """The first step's include starting up."""
        ends = self.measured["times"]
        return [end - start for start, end in zip([self.started, *ends], ends, strict=False)]

    @property
    def ran_out_of_memory(self) -> bool:
        return self.finished.problem is not None and "out of memory" in self.finished.output.lower()


def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) is not None for package in packages)


def flags_of(peer: str, machine: Mapping[str, Any]) -> Job:
    """With FlashAttention, TRL can lay examples end to end and pad nothing. Unsloth decides that for itself."""
    has_flash = machine["device"] == "cuda" and machine["dtype"] == "bf16" and is_installed("flash_attn")
    return PEERS[peer].flags | {"padding_free": has_flash and peer.startswith("TRL")}


def job_in(folder: Path, machine: Mapping[str, Any]) -> Job:
    """The part of a job that all trainers share."""
    files = {"model": "model", "rows": "rows.jsonl", "tokens": "tokens.json", "output": "run"}
    paths = {key: str(folder / name) for key, name in files.items()}
    return paths | {"device": machine["device"], "dtype": machine["dtype"]}


def ask(
    task: str, request: Job, deadline: float | None = None, env: Mapping[str, str] | None = None
) -> tuple[Finished, dict[str, Any]]:
    """Runs a function of workload.py. The answer is empty if it failed."""
    with tempfile.TemporaryDirectory() as folder:
        return _exchange(["-m", "harness.workload", task], request, Path(folder), deadline, env or {})


def time_setting(request: Job, deadline: float, env: Mapping[str, str]) -> tuple[Finished, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return _exchange(["-m", "harness.time_setting"], request, Path(folder), deadline, env)


def run_trial(job: Job, deadline: float | None = None, env: Mapping[str, str] | None = None) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        own = {
            # So that every start is cold.
            "MINITUNE_CACHE": folder,
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
            # TRL would spread over every GPU that it sees.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "UNSLOTH_COMPILE_LOCATION": f"{folder}/unsloth",
            "UNSLOTH_DISABLE_STATISTICS": "1",
        }
        started = time.time()
        request = job | {"output": f"{folder}/run"}
        finished, measured = _exchange(["trainers.py"], request, Path(folder), deadline, own | dict(env or {}))
    return Trial(finished, started, {"times": [], "losses": []} | measured)


def in_words(way: Job) -> str:
    """A peer's settings."""
    words = [f"{way['micro_batch']} a pass"]
    if way["recompute"]:
        words.append("recomputed")
    if way.get("cache"):
        words.append(f"{way['cache']} cache")
    if way.get("padding_free"):
        words.append("padding-free")
    return ", ".join(words)


def _exchange(
    script: list[str], request: Job, folder: Path, deadline: float | None, env: Mapping[str, str]
) -> tuple[Finished, dict[str, Any]]:
    request_path = folder / "request.json"
    answer_path = folder / "answer.json"
    request_path.write_text(json.dumps(request))
    command = [sys.executable, *script, request_path, answer_path]
    finished = processes.run(command, deadline, FROM_THE_CHECKOUT | dict(env), BENCHMARKS)
    return finished, json.loads(answer_path.read_text()) if answer_path.exists() else {}
