"""Which way each operation runs. The result is the same, up to rounding, in all three:

    plain    ordinary PyTorch and autograd. It defines the op, and hooks and a debugger see all of it.
    fused    one autograd function with a hand-written backward, which keeps less in memory. See `fused/`.
    kernel   the same function with Triton inside. The PyTorch that a kernel stands in for is called its twin.

Every op and layer is handed a `Backend`, and asks it. Nothing else decides, and `minitune/checks/` can only switch
a faster way off.
"""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self, TypeVar, cast

import torch

from minitune.errors import UserError
from minitune.hardware import Hardware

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


def choose_backend(
    setting: str, hardware: Hardware, dtype: torch.dtype, head_dim: int, compile: bool = False
) -> Backend:
    """What `train.kernels` asks for, as far as this hardware should be able to run it."""
    if setting == "plain":
        return Backend(plain=True)
    if setting == "triton" and hardware.triton_problem:
        raise UserError(f"train.kernels is triton, but {hardware.triton_problem}. Set train.kernels=auto.")

    # Off CUDA, Triton has only its interpreter, which is for checking kernels and far slower than the twins.
    wanted = (TILED, SPLIT, CASCADE, ONEDNN) if setting == "auto" and hardware.kind != "cuda" else FAST_PATHS
    fast = frozenset(path for path in wanted if why_not(path, hardware, dtype, head_dim) is None)
    compiled = COMPILABLE if compile else frozenset()
    return Backend(fast - compiled, compiled=compiled)


def why_not(path: str, hardware: Hardware, dtype: torch.dtype, head_dim: int) -> str | None:
    """What keeps a fast path from running here, or None if nothing does."""
    if path == GROUPED:  # elsewhere, PyTorch's grouped matmul is a loop that waits for the device at every call
        is_one_kernel = hardware.capability[0] in (9, 10) and dtype == torch.bfloat16
        return None if is_one_kernel else "needs bf16, on an NVIDIA card of compute capability 9 or 10 (H100, B200)"
    if path == "fp8" and not hardware.fp8:
        return "needs a card with FP8 units for e4m3fn and e5m2"  # and the interpreter rounds to FP8 wrongly
    if path == TILED:
        is_native = hardware.kind == "cpu" and hardware.bf16 and dtype == torch.bfloat16
        return None if is_native else "needs bf16, on a CPU with units for it"
    if path == SPLIT:
        return None if hardware.kind == "cpu" and dtype == torch.float32 else "needs fp32, on a CPU"
    if path == CASCADE:
        return None if hardware.kind == "cpu" else "needs a CPU"
    if path == ONEDNN:
        is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and hardware.bf16)
        has_it = hardware.kind == "cpu" and torch.backends.mkldnn.is_available()
        return None if has_it and is_native else "needs a CPU with oneDNN, and fp32, or bf16 with units for it"
    if path not in (FLASH, SINKS):
        return hardware.triton_problem
    if hardware.amd_arch:
        return "on ROCm, its causal mask is wrong where there are fewer queries than keys"
    if hardware.kind != "cuda" or hardware.capability < (8, 0):
        return "needs a CUDA card of compute capability 8.0 or later"
    if dtype == torch.float32:
        return "needs bf16 or fp16"
    if head_dim % 8 or head_dim > 256:
        return "needs a head size that is a multiple of 8, up to 256"
    return None


@cache
def _compiled(twin: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for any sizes, so that a new batch is never a new program."""
    program = torch.compile(twin, dynamic=True)

    def run(*arguments: Any) -> Any:
        # Whether an input has a gradient, or is a view, is nothing to a twin, and would be a reason to compile again.
        bare = [x.data if isinstance(x, torch.Tensor) else x for x in arguments]
        return program(*bare)

    return run
