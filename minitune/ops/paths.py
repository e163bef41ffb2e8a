"""Which way each operation runs. This is the only place where that is chosen.

fast path   a Triton kernel, or flash attention
twin        a few lines of PyTorch in that kernel's place. Every saving around it stays.
plain       ordinary modules and autograd with no shortcut, so hooks and a debugger see everything
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from minitune.errors import UserError
from minitune.hardware import Hardware

KERNELS = ("rmsnorm", "rope", "swiglu", "nf4", "cross_entropy")  # the files of kernels/
FLASH = "flash_attention"

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Paths:
    fast: frozenset[str] = frozenset()
    plain: bool = False

    def pick(self, kernel: str, twin: F) -> F:
        """`twin`, or if `kernel` is on, the function of the same name in kernels/<kernel>.py."""
        if kernel not in self.fast:
            return twin
        return cast(F, getattr(importlib.import_module(f"minitune.kernels.{kernel}"), twin.__name__))

    def __str__(self) -> str:
        return "plain PyTorch" if self.plain else ", ".join(sorted(self.fast)) or "PyTorch twins"


def why_not(path: str, hardware: Hardware, dtype: torch.dtype, head_dim: int) -> str | None:
    """What keeps a fast path from running here, or None if nothing does."""
    if path != FLASH:
        return hardware.triton_problem
    if hardware.kind != "cuda" or hardware.capability < (8, 0):
        return "needs a CUDA card of compute capability 8.0 or later"
    if dtype == torch.float32:
        return "needs bf16 or fp16"
    if head_dim % 8 or head_dim > 256:
        return "needs a head size that is a multiple of 8, up to 256"
    return None


def choose_paths(setting: str, hardware: Hardware, dtype: torch.dtype, head_dim: int) -> Paths:
    """The paths that `train.kernels` asks for. `selftest.keep_working` then tries them."""
    if setting == "plain":
        return Paths(plain=True)
    if setting == "triton" and hardware.triton_problem:
        raise UserError(f"train.kernels is triton, but {hardware.triton_problem}. Set train.kernels=auto.")
    if setting == "auto" and hardware.kind != "cuda":
        return Paths()  # the interpreter is for checking kernels, and far slower than the twins
    return Paths(frozenset(p for p in (*KERNELS, FLASH) if why_not(p, hardware, dtype, head_dim) is None))
