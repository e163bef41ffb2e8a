"""A description of the machine.

Choices are made from a `Hardware` value and never from a tensor's device, so a test can describe an A100
and send the meta device down the CUDA path.
"""

import os
import platform
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from minitune.allocator import is_out_of_memory
from minitune.errors import UserError, counted, first_line

GIB = 2**30
CPU = torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
CONTEXT_BYTES = 2**29  # about what CUDA itself takes of a GPU, for one process

# AMD's architectures, by how their names begin. MI300 (gfx942) has 8-bit floats too, but in other formats than ours.
AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
AMD_WITH_FP8 = ("gfx95", "gfx120")


@dataclass(frozen=True)
class Hardware:
    """What a choice of type, kernel or layout may depend on. It may describe a machine other than this one."""

    kind: str  # cuda, mps or cpu. To PyTorch, an AMD GPU is cuda too.
    name: str
    memory: int  # the bytes that a run may count on: a GPU's VRAM, less those `in_use`
    bf16: bool  # in silicon. `torch.cuda.is_bf16_supported()` also counts a T4's emulation.
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability, which only NVIDIA's GPUs have
    triton_problem: str | None = None  # why Triton kernels cannot run here, or None if they can
    host_memory: int | None = None  # beside a GPU's own, if it is known
    amd_arch: str | None = None  # an AMD GPU's architecture, such as gfx942
    in_use: int = 0  # bytes of the GPU that something else holds

    @property
    def fp8(self) -> bool:
        """It multiplies e4m3fn and e5m2 matrices in silicon."""
        if self.amd_arch:
            return self.amd_arch.startswith(AMD_WITH_FP8)
        return self.capability >= (8, 9)

    @property
    def usual_budget(self) -> int:
        """What `train.memory=auto` means, in bytes."""
        if self.kind == "cuda":  # the rest is for the CUDA context and fragmentation
            return max(0, int(0.95 * self.memory - GIB))
        return int(0.8 * self.memory)  # and here for Python and other programs

    def with_in_use(self, in_use: int) -> Self:
        """The same GPU, when something else holds so many bytes of it."""
        return replace(self, memory=max(0, self.memory + self.in_use - in_use), in_use=in_use)

    def shared_by(self, ranks: int) -> Self:
        """One rank's share, when so many are on this machine."""
        if self.kind != "cuda":
            return replace(self, memory=self.memory // ranks)
        if self.host_memory is None:
            return self
        return replace(self, host_memory=self.host_memory // ranks)


def weakest(gpus: Sequence[Hardware]) -> Hardware:
    """A GPU that can do only what all of these can: the oldest, with the smallest memory."""
    oldest = min(gpus, key=lambda gpu: (gpu.bf16, gpu.fp8, gpu.capability))
    smallest = min(gpus, key=lambda gpu: gpu.memory)
    return replace(oldest, memory=smallest.memory, in_use=smallest.in_use)


def device_kind(device: str) -> str:
    """`train.device` -> cuda, mps or cpu."""
    available = []  # the fastest first
    if torch.cuda.is_available():
        available.append("cuda")
    if torch.backends.mps.is_available():
        available.append("mps")
    available.append("cpu")

    if device == "auto":
        return available[0]
    if device not in available:
        raise UserError(
            f"train.device is {device}, but PyTorch {torch.__version__} sees no such device. "
            "Check the driver and the PyTorch build, or set train.device=auto."
        )
    return device


def detect(device: str = "auto") -> Hardware:
    """A description of this machine."""
    kind = device_kind(device)
    if kind == "cuda":
        return _detect_gpu()
    if kind == "mps":
        memory = torch.mps.recommended_max_memory()
        return Hardware(kind, "Apple GPU", memory, bf16=True, triton_problem="Triton has no backend for MPS")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return Hardware(
        kind,
        f"{platform.machine()} CPU, {counted(torch.get_num_threads(), 'thread')}",
        _ram(),
        bf16=torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(),
        triton_problem=_triton_problem() if interpreted else "a CPU runs Triton only under TRITON_INTERPRET=1",
    )


def _detect_gpu() -> Hardware:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    in_use = 0 if gpu.is_integrated else _bytes_in_use(gpu.total_memory)  # in RAM, cached files would count as in use
    hardware = Hardware(
        "cuda",
        gpu.name,
        gpu.total_memory - in_use,
        bf16=gpu.major >= 8,
        capability=(gpu.major, gpu.minor),
        triton_problem=_triton_problem(),
        host_memory=_ram(),
        in_use=in_use,
    )
    if not torch.version.hip:
        return hardware
    # ROCm makes `major` and `minor` from the architecture's name, so an MI200 would pass for an H100.
    arch = gpu.gcnArchName.partition(":")[0]  # as in gfx90a:sramecc+:xnack-
    return replace(hardware, bf16=arch.startswith(AMD_WITH_BF16), capability=(0, 0), amd_arch=arch)


def _bytes_in_use(total: int) -> int:
    """By other programs, and by this one's live tensors. The planner leaves room for CUDA's context by itself."""
    try:
        free, _ = torch.cuda.mem_get_info()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return total  # there is no room even for a context
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()  # PyTorch hands these out again
    return max(0, total - free - cached - CONTEXT_BYTES)


def _ram() -> int:
    installed = 16 * GIB  # a guess for Windows, which has no `sysconf`
    if hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(installed, container_limit)
    return installed


def lack_of_room(folder: Path, needed: int, what: str) -> str | None:
    """A sentence, if `what` does not fit on that folder's disk."""
    free = shutil.disk_usage(folder).free
    if 0 < free < needed:  # some network file systems say 0
        return f"{folder} has {free / GIB:.3g} GiB free, and {what} would take {needed / GIB:.3g}."
    return None


def _triton_problem() -> str | None:
    try:
        import triton  # noqa: F401
    except Exception as error:  # a broken install raises more than ImportError
        return f"Triton does not import ({first_line(error)})"
    return None
