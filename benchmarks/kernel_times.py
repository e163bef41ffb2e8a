"""Each kernel against its PyTorch fallback and against torch.compile of that fallback, at Llama 3 8B's widths.

python benchmarks/kernel_times.py
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from minitune.checks.fast_paths import why_not
from minitune.hardware import Hardware, detect
from minitune.ops import fp8, nf4
from minitune.ops.backend import COMPILABLE, Backend
from minitune.ops.divergence import divergence
from minitune.ops.loss import CHUNK_TOKENS, cross_entropy
from minitune.ops.nf4 import dequantize
from minitune.ops.rmsnorm import rmsnorm_backward, rmsnorm_forward
from minitune.ops.rope import rotate
from minitune.ops.swiglu import swiglu_backward, swiglu_forward


def best_time(call: Callable[[], object], device: torch.device) -> float:
    """Seconds a call, in the best of five rounds."""
    calls, wait = (20, torch.cuda.synchronize) if device.type == "cuda" else (1, lambda: None)
    rounds = []
    for _ in range(6):
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        rounds.append((time.perf_counter() - started) / calls)
    return min(rounds[1:])


def print_kernel_times(hardware: Hardware, dtype: torch.dtype, rows: int = 2048) -> None:
    device = torch.device(hardware.kind)
    new = partial(torch.randn, device=device, dtype=dtype)
    x, wide, angles = new(rows, 4096), new(rows, 14336), new(rows, 64).float()
    targets = torch.arange(CHUNK_TOKENS, device=device)
    cases = [
        ("rmsnorm", rmsnorm_forward, (x, new(4096), 1e-5)),
        ("rmsnorm", rmsnorm_backward, (x.clone(), x, new(4096), 1e-5, False)),
        ("rope", rotate, (x.view(rows, 32, 128), angles.cos(), angles.sin(), 1)),
        ("swiglu", swiglu_forward, (wide, wide.clone())),
        ("swiglu", swiglu_backward, (wide, wide.clone(), wide.clone())),
        ("cross_entropy", cross_entropy, (new(CHUNK_TOKENS, 128256), targets, targets.float())),
        ("divergence", divergence, (*new(2, CHUNK_TOKENS, 128256), targets.float(), "reverse_kl")),
        ("nf4", dequantize, (*nf4.quantize(new(14336, 4096)), new(14336 * 4096))),
        ("fp8", fp8.to_fp8, (x.T, new(()).float().abs(), torch.empty(4096, rows, device=device, dtype=fp8.VALUES))),
    ]
    print(f"\n| {rows:,} rows | PyTorch, ms | Compiled | Triton |\n|" + " --- |" * 4)
    for kernel, fallback, arguments in cases:
        has_triton = hardware.kind == "cuda" and not why_not(kernel, hardware, dtype, 128)
        can_compile = kernel in COMPILABLE and (has_triton or hardware.kind == "cpu")
        ways = [
            Backend(compiled=frozenset([kernel])) if can_compile else None,
            Backend(frozenset([kernel])) if has_triton else None,
        ]
        slow = best_time(partial(fallback, *arguments), device)
        gains = (
            f"{slow / best_time(partial(way.pick(kernel, fallback), *arguments), device):.2f}x" if way else ""
            for way in ways
        )
        print(f"| {fallback.__name__} | {1000 * slow:.3f} | {' | '.join(gains)} |", flush=True)


if __name__ == "__main__":
    here = detect()
    print_kernel_times(here, torch.bfloat16 if here.bf16 else torch.float16 if here.kind == "cuda" else torch.float32)
