"""Each fast path against its PyTorch fallback, forward and backward, on the device that will run it.

A kernel can pass every test elsewhere and still fail on one GPU, driver or compiler. A run tries its
paths at the model's own widths, so what is checked is what is compiled for training. The inputs are in
selftest_cases.py.
"""

import platform
from dataclasses import dataclass
from importlib import metadata

import torch

from minitune import __version__
from minitune.checks.fast_paths import why_not
from minitune.checks.selftest_cases import CASES, Bench, Widths
from minitune.hardware import DTYPES, GIB, Hardware
from minitune.ops.backend import FAST_PATHS, Backend

# A few roundings of each type, as a share of the whole result's size.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Result:
    """How one fast path did."""

    error: float | None  # the distance from the fallback, or None if the path did not run
    problem: str | None  # None if it passed


@torch.enable_grad()
def check(path: str, widths: Widths, device: torch.device, dtype: torch.dtype, compiled: bool = False) -> Result:
    backend = Backend(compiled=frozenset([path])) if compiled else Backend(fast=frozenset([path]))
    expected = CASES[path](Bench(Backend(), widths, device, dtype))
    try:
        found = CASES[path](Bench(backend, widths, device, dtype))
        distances = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        error = torch.stack(distances).max().item()
    except Exception as failure:  # compilers and drivers raise all sorts
        last_line = str(failure).strip().rpartition("\n")[2]
        return Result(None, f"{type(failure).__name__}: {last_line}")
    passed = error <= TOLERANCE[dtype]  # false for NaN
    return Result(error, None if passed else f"differs from its PyTorch fallback by {error:.1e}")


def print_table(hardware: Hardware, only_dtype: str | None = None) -> bool:
    """Every path in every type, or in one, in a form fit for a bug report. True if none failed."""
    versions = [f"{name} {_version(name)}" for name in ("torch", "triton", "numpy")]
    print(f"minitune {__version__}, {', '.join(versions)}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"{hardware.name}, {(hardware.memory + hardware.in_use) / GIB:.1f} GiB{_architecture(hardware)}\n")
    print(f"{'path':<17}{'dtype':<7}{'error':<10}{'limit':<8}result")
    all_passed = True
    for path in FAST_PATHS:
        for name in [only_dtype] if only_dtype else DTYPES:
            dtype = DTYPES[name]
            error, verdict = _table_row(path, dtype, hardware)
            print(f"{path:<17}{name:<7}{error:<10}{TOLERANCE[dtype]:<8.0e}{verdict}")
            all_passed &= not verdict.startswith("FAILED")
    return all_passed


def _table_row(path: str, dtype: torch.dtype, hardware: Hardware) -> tuple[str, str]:
    widths = Widths()
    if dtype == torch.bfloat16 and hardware.kind == "cuda" and not hardware.bf16:
        return "-", "not used: this GPU has no bf16"
    reason = why_not(path, hardware, dtype, widths.head_dim)
    if reason:
        return "-", f"not used: {reason}"
    result = check(path, widths, torch.device(hardware.kind), dtype)
    error = "-" if result.error is None else f"{result.error:.1e}"
    return error, f"FAILED: {result.problem}" if result.problem else "ok"


def _architecture(hardware: Hardware) -> str:
    if hardware.amd_arch:
        return f", {hardware.amd_arch}, ROCm {torch.version.hip}"
    if hardware.kind == "cuda":
        major, minor = hardware.capability
        return f", sm{major}{minor}, CUDA {torch.version.cuda}"
    return ""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
