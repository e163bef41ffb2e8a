"""Which way each operation runs. The result is the same, up to rounding, in all three:

    plain    ordinary PyTorch and autograd. It defines the op, and hooks and a debugger see all of it.
    fused    one autograd function with a hand-written backward, which keeps less in memory. See `fused/`.
    kernel   the same function with Triton inside. The PyTorch that a kernel stands in for is called its twin.

Every op and layer is handed a `Backend`, and asks it. fast_paths.py makes one to suit the hardware, and after that,
`minitune/checks/` can only switch a faster way off.
"""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self, TypeVar, cast

import torch

CACHED = "cached_attention"
# The files of kernels/.
KERNELS = ("rmsnorm", "rope", "swiglu", "nf4", "cross_entropy", "fp8", "lora", "adamw8bit", "delta_rule", CACHED)
FLASH = "flash_attention"
TILED = "tiled_attention"
SPLIT = "split_attention"
SINKS = "flash_sinks"
CASCADE = "cascade_attention"
ONEDNN = "onednn_linear"
GROUPED = "grouped_experts"
FAST_PATHS = (*KERNELS, FLASH, SINKS, TILED, SPLIT, CASCADE, ONEDNN, GROUPED)
COMPILABLE = frozenset(KERNELS) - {"nf4", "lora", "adamw8bit", "delta_rule", CACHED}  # those twins are Python loops

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Backend:
    """The choice of a way to run each op. By default every op is fused, and none has a kernel."""

    fast: frozenset[str] = frozenset()  # those of FAST_PATHS that are on
    plain: bool = False  # every op runs its plain code
    compiled: frozenset[str] = frozenset()  # twins that go through torch.compile
    edited: frozenset[str] = frozenset()  # ops that run their plain code, because someone has changed it

    def fuses(self, op: str) -> bool:
        return not self.plain and op not in self.edited

    @property
    def builds_masks(self) -> bool:
        """Attention may run its plain code, with a mask for a window, for ALiBi and for fewer queries than keys."""
        return not self.fast & {FLASH, SINKS, TILED}

    def pick(self, kernel: str, twin: Function) -> Function:
        """`twin`, or if `kernel` is on, the function of the same name in kernels/<kernel>.py."""
        if kernel in self.compiled:
            return cast(Function, _compiled(twin))
        if kernel in self.fast:
            module = importlib.import_module(f"minitune.kernels.{kernel}")
            return cast(Function, getattr(module, twin.__name__))
        return twin

    def without(self, fast_paths: Iterable[str]) -> Self:
        names = frozenset(fast_paths)
        return replace(self, fast=self.fast - names, compiled=self.compiled - names)

    def with_edited(self, ops: frozenset[str]) -> Self:
        fast_paths = ops | {FLASH, SINKS, TILED, SPLIT, CACHED, CASCADE} if "attention" in ops else ops
        return replace(self.without(fast_paths), edited=ops)

    def __str__(self) -> str:
        if self.plain:
            return "plain PyTorch"
        names = sorted(self.fast) + [f"compiled {name}" for name in sorted(self.compiled)]
        edited = [f"plain {name}" for name in sorted(self.edited)]
        return ", ".join((names or ["PyTorch twins"]) + edited)


@cache
def _compiled(twin: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for any sizes, so that a new batch is never a new program."""
    program = torch.compile(twin, dynamic=True)

    def run(*arguments: Any) -> Any:
        # Whether an input has a gradient, or is a view, is nothing to a twin, and would be a reason to compile again.
        bare = [x.data if isinstance(x, torch.Tensor) else x for x in arguments]
        return program(*bare)

    return run
