"""Which way each operation runs. This is the only place where that is chosen.

fast path   a Triton kernel, or attention by flash on a GPU or by tiles on a CPU
twin        a few lines of PyTorch in that kernel's place. Every saving around it stays.
compiled    that twin, made into a kernel by torch.compile
plain       ordinary modules and autograd with no shortcut, so hooks and a debugger see everything
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar, cast

import torch

from minitune.errors import UserError
from minitune.hardware import Hardware

KERNELS = ("rmsnorm", "rope", "swiglu", "nf4", "cross_entropy", "fp8")  # the files of kernels/
FLASH, TILED = "flash_attention", "tiled_attention"
FAST_PATHS = (*KERNELS, FLASH, TILED)
COMPILABLE = frozenset(KERNELS) - {"nf4"}  # that twin is a Python loop over look-ups
FP8_CAPABILITY = (8, 9)

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Backend:
    fast: frozenset[str] = frozenset()
    plain: bool = False
    compiled: frozenset[str] = frozenset()  # twins that go through torch.compile

    def pick(self, kernel: str, twin: F) -> F:
        """`twin`, or if `kernel` is on, the function of the same name in kernels/<kernel>.py."""
        if kernel in self.compiled:
            return cast(F, _compiled(twin))
        if kernel not in self.fast:
            return twin
        return cast(F, getattr(importlib.import_module(f"minitune.kernels.{kernel}"), twin.__name__))

    def __str__(self) -> str:
        names = [*sorted(self.fast), *(f"compiled {name}" for name in sorted(self.compiled))]
        return "plain PyTorch" if self.plain else ", ".join(names) or "PyTorch twins"

    def without(self, names: set[str]) -> "Backend":
        return replace(self, fast=self.fast - names, compiled=self.compiled - names)


@cache
def _compiled(twin: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for any sizes, so that a new batch is never a new program."""
    program = torch.compile(twin, dynamic=True)
    # Whether an input has a gradient, or is a view, is nothing to a twin, and would each be a reason to compile again.
    return lambda *arguments: program(*(x.data if isinstance(x, torch.Tensor) else x for x in arguments))


def why_not(path: str, hardware: Hardware, dtype: torch.dtype, head_dim: int) -> str | None:
    """What keeps a fast path from running here, or None if nothing does."""
    if path == "fp8" and hardware.capability < FP8_CAPABILITY:
        return "needs a CUDA card of compute capability 8.9 or later"  # and the interpreter rounds to FP8 wrongly
    if path == TILED:
        is_native = hardware.kind == "cpu" and hardware.bf16 and dtype == torch.bfloat16
        return None if is_native else "needs bf16, on a CPU with units for it"
    if path != FLASH:
        return hardware.triton_problem
    if hardware.kind != "cuda" or hardware.capability < (8, 0):
        return "needs a CUDA card of compute capability 8.0 or later"
    if dtype == torch.float32:
        return "needs bf16 or fp16"
    if head_dim % 8 or head_dim > 256:
        return "needs a head size that is a multiple of 8, up to 256"
    return None


def choose_backend(
    setting: str, hardware: Hardware, dtype: torch.dtype, head_dim: int, compile: bool = False
) -> Backend:
    """The paths that `train.kernels` asks for. `selftest.keep_working` then tries them."""
    if setting == "plain":
        return Backend(plain=True)
    if setting == "triton" and hardware.triton_problem:
        raise UserError(f"train.kernels is triton, but {hardware.triton_problem}. Set train.kernels=auto.")
    compiled = COMPILABLE if compile else frozenset()
    # The interpreter is for checking kernels, and far slower than the twins.
    wanted = (TILED,) if setting == "auto" and hardware.kind != "cuda" else FAST_PATHS
    fast = frozenset(path for path in wanted if why_not(path, hardware, dtype, head_dim) is None)
    return Backend(fast - compiled, compiled=compiled)
