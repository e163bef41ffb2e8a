"""Which form of each op runs. The result is the same, up to rounding, in all three:

    reference   ordinary PyTorch and autograd. It defines the op, and runs whenever it is edited or hooked (edits.py).
    fused       one autograd function with a hand-written backward, which keeps less in memory. It is the default.
    kernel      the fused form with Triton inside. Without Triton, a PyTorch fallback of the same name runs there.

Every op and layer is handed a `Backend`, and asks it. minitune/checks/choose.py makes one to suit the hardware.
"""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import Any, Self, cast

import torch

from minitune.ops.edits import Function, edited_ops, is_edited

CACHED = "cached_attention"
GROUPED = "grouped_experts"
# The other kernels fall back to Python loops.
COMPILABLE = frozenset({"rmsnorm", "rope", "swiglu", "cross_entropy", "divergence", "fp8"})
KERNELS = (*sorted(COMPILABLE), "nf4", "lora", "adamw8bit", "delta_rule", CACHED, GROUPED)  # the files of kernels/
FLASH = "flash_attention"
SINKS = "flash_sinks"
BF16_SCORES = "bf16_scores"
CASCADE = "cascade_attention"
ONEDNN = "onednn_linear"
FAST_PATHS = (*KERNELS, FLASH, SINKS, BF16_SCORES, CASCADE, ONEDNN)
ATTENTION_PATHS = (FLASH, SINKS, BF16_SCORES, CACHED, CASCADE)


@dataclass(frozen=True)
class Backend:
    """The choice of a form for each op. By default every op is fused, and none has a kernel."""

    fast: frozenset[str] = frozenset()  # those of FAST_PATHS that are on
    plain: bool = False  # every op runs its reference
    compiled: frozenset[str] = frozenset()  # PyTorch fallbacks that go through torch.compile

    def fuses(self, op: str) -> bool:
        return not self.plain and not is_edited(op)

    def pick(self, kernel: str, fallback: Function) -> Function:
        """`fallback`, or if `kernel` is on, the function of the same name in kernels/<kernel>.py."""
        if kernel in self.compiled:
            return cast(Function, _compiled(fallback))
        if kernel in self.fast:
            picked: Function = getattr(kernel_file(kernel), fallback.__name__)
            return picked
        return fallback

    def without(self, fast_paths: Iterable[str]) -> Self:
        names = frozenset(fast_paths)
        return replace(self, fast=self.fast - names, compiled=self.compiled - names)

    def __str__(self) -> str:
        if self.plain:
            return "plain PyTorch"
        names = sorted(self.fast) + [f"compiled {name}" for name in sorted(self.compiled)]
        edited = [f"plain {name}" for name in edited_ops()]
        return ", ".join((names or ["fused PyTorch"]) + edited)


class FusedFunction(torch.autograd.Function):
    """An autograd function that, with no gradients, is only its `forward`.

    For one token, autograd's bookkeeping takes longer than a small op's arithmetic.
    """

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return super().apply(*arguments)
        return cls.forward(_NothingSaved(), *arguments)


class _NothingSaved:
    """Stands in for `ctx` where no backward will come."""

    def save_for_backward(self, *tensors: Any) -> None:
        pass


@cache
def kernel_file(kernel: str) -> ModuleType:
    return importlib.import_module(f"minitune.kernels.{kernel}")


@cache
def _compiled(fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for any sizes, so that a new batch is never a new program."""
    program = torch.compile(fallback, dynamic=True)

    def run(*arguments: Any) -> Any:
        # Whether an input has a gradient, or is a view, would be a reason to compile again, and makes no difference.
        bare = [x.data if isinstance(x, torch.Tensor) else x for x in arguments]
        return program(*bare)

    return run
