"""The stages that look at the machine: its versions, its GPU, and the self-test."""

import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

from harness import processes
from harness.markdown import end_of, table
from harness.shapes import GIB
from trainers import ROOT

from report.stages import PASSED, SKIPPED, Outcome, failure

PACKAGES = ["torch", "triton", "numpy", "transformers", "peft", "trl", "bitsandbytes", "liger-kernel", "unsloth"]
PACKAGES += ["flash-attn", "pytest"]
GPU_QUERY = "--query-gpu=name,driver_version,memory.used,utilization.gpu,power.limit"


def versions(deadline: float) -> Outcome:
    describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    commit = _output_of(describe, deadline) if (ROOT / ".git").exists() else "unknown"
    rows = [
        ["commit", commit],
        ["date", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())],
        ["system", f"{platform.system()} {platform.release()} {platform.machine()}, {cores()} cores"],
        ["Python", platform.python_version()],
        *([package, _version(package)] for package in PACKAGES),
    ]
    gpus = _output_of(["nvidia-smi", GPU_QUERY, "--format=csv"], deadline)
    details = f"{table(['', 'Version'], rows)}\n\nThe GPUs and their driver, from nvidia-smi:\n\n{end_of(gpus)}"
    return Outcome(PASSED, f"torch {_version('torch')}, triton {_version('triton')}.", details)


def in_a_line(machine: Mapping[str, Any]) -> str:
    """`machine` is what harness/workload.py found."""
    facts = [machine["name"]]
    if machine["device"] == "cuda":
        facts.append("sm{}{}".format(*machine["capability"]))
        facts.append(machine["toolkit"])
        facts.append(f"{machine['free'] / GIB:.1f} of {machine['memory'] / GIB:.1f} GiB free")
    facts.append(f"matmul limit {machine['matmul_limit'] / 1e12:,.2f} TFLOP/s in {machine['dtype']}")
    facts.append(f"{machine['ram'] / GIB:.0f} GiB of RAM")
    return f"{', '.join(facts)}."


def selftest(env: Mapping[str, str], deadline: float) -> Outcome:
    """Nearly all its time is compiling, so each type has a process."""
    commands = [[sys.executable, "-m", "minitune", "selftest", "--dtype", dtype] for dtype in ("bf16", "fp16", "fp32")]
    all_finished = processes.run_together(commands, deadline, env, ROOT)
    details = "\n\n".join(end_of(finished.output, 40) for finished in all_finished)
    for finished in all_finished:
        if finished.problem:
            return replace(failure(finished), details=details)
    passed = len(re.findall(r" ok$", details, re.MULTILINE))
    if not passed:
        return Outcome(SKIPPED, "No fast path is used here.", details)
    return Outcome(PASSED, f"{passed} checks of fast paths passed, and none failed.", details)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _output_of(command: list[str], deadline: float) -> str:
    if shutil.which(command[0]) is None:
        return f"unknown: there is no {command[0]}"
    finished = processes.run(command, deadline)
    said = finished.output.strip()
    return f"unknown: {command[0]} {finished.problem}. {said}" if finished.problem else said


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
