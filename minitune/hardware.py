"""A description of the machine, and the few calls that depend on which device it has.

Choices are made from a `Hardware` value and never from a tensor's device, so a test can describe an A100
and send the meta device down the CUDA path. What that device cannot do is behind one function each:
`to_device`, `to_host`, `AsyncCopy` and `group_sizes`.
"""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from minitune.errors import UserError, first_line

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
M_TRIM_THRESHOLD = -1  # two options of glibc's `mallopt`
M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Hardware:
    """What a choice of type, kernel or layout may depend on. It may describe a machine other than this one."""

    kind: str  # cuda, mps or cpu
    name: str
    memory: int  # bytes
    bf16: bool  # in silicon. `torch.cuda.is_bf16_supported()` also counts a T4's emulation.
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability
    triton_problem: str | None = None  # why Triton kernels cannot run here, or None if they can
    host_memory: int | None = None  # beside a GPU's own, if it is known

    def shared_by(self, ranks: int) -> Self:
        """One rank's share, when so many are on this machine."""
        if self.kind != "cuda":
            return replace(self, memory=self.memory // ranks)
        if self.host_memory is None:
            return self
        return replace(self, host_memory=self.host_memory // ranks)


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
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        return Hardware(
            kind,
            card.name,
            card.total_memory,
            bf16=card.major >= 8,
            capability=(card.major, card.minor),
            triton_problem=_triton_problem(),
            host_memory=_ram(),
        )
    if kind == "mps":
        memory = torch.mps.recommended_max_memory()
        return Hardware(kind, "Apple GPU", memory, bf16=True, triton_problem="Triton has no backend for MPS")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return Hardware(
        kind,
        f"{platform.machine()} CPU, {torch.get_num_threads()} threads",
        _ram(),
        bf16=torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(),
        triton_problem=_triton_problem() if interpreted else "a CPU runs Triton only under TRITON_INTERPRET=1",
    )


def _ram() -> int:
    installed = 16 * 2**30  # a guess for Windows, which has no `sysconf`
    if hasattr(os, "sysconf"):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(installed, container_limit)
    return installed


def _triton_problem() -> str | None:
    try:
        import triton  # noqa: F401
    except Exception as error:  # a broken install raises more than ImportError
        return f"Triton does not import ({first_line(error)})"
    return None


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. From pinned memory, the copy does not wait for the GPU's queue to drain."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(numbers: dict[str, Tensor]) -> dict[str, float]:
    """Read scalars back, all in one wait for the device."""
    stacked = torch.stack([number.float() for number in numbers.values()])
    return dict(zip(numbers, stacked.tolist(), strict=True))


class AsyncCopy:
    """A copy between a GPU and pinned host memory, on a stream of its own, so that the GPU computes meanwhile."""

    def __init__(self, source: Tensor, device: torch.device | None) -> None:
        """With no `device`, it goes to the host."""
        pinned = device is None and (source.is_cuda or is_traced(source))
        self.source = source  # its memory must not be reused before the copy is done
        self.target = torch.empty(source.shape, dtype=source.dtype, device=device or "cpu", pin_memory=pinned)
        self.done: torch.cuda.Event | None = None

        card = device or source.device
        if card.type != "cuda":
            self.target.copy_(source)
            return
        stream = _copy_stream(card)
        stream.wait_stream(torch.cuda.current_stream(card))  # which may still be computing the source
        with torch.cuda.stream(stream):
            self.target.copy_(source, non_blocking=True)
        self.done = stream.record_event()

    def result(self) -> Tensor:
        """The GPU's later work waits for the copy. The host does not."""
        if self.done:
            self.done.wait()
        return self.target


@cache
def _copy_stream(card: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(card)


def is_traced(tensor: Tensor) -> bool:
    """It has a shape and no values: it is on the meta device, perhaps posing as on another."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def tune_for_cpu() -> None:
    """For the whole process, and before its first matmul.

    glibc hands each large block back to the system when it is freed, so every page of the next activation has to be
    faulted in and zeroed again. This has it keep them. And oneDNN keeps a program for each of its last 1,024 shapes.
    Packed batches rarely repeat a shape, and those programs, strewn over the heap, keep it from being reused.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**30)


def group_sizes(counts: Tensor, total: int) -> list[int]:
    """How many rows each expert got. The meta device has no values, so there they are dealt evenly."""
    if is_traced(counts):
        return [(total + i) // len(counts) for i in range(len(counts))]
    return counts.tolist()


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    message = str(error)  # only CUDA's allocator has an exception of its own
    return "out of memory" in message or "can't allocate memory" in message


def peak_memory(device: torch.device) -> int:
    """Bytes at the peak so far: of tensors on CUDA, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # MPS keeps no peak, but its cache rarely shrinks
    if sys.platform == "linux":  # here `getrusage` would count the parent process's peak too
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):  # the high-water mark, as in "VmHWM:  1234 kB"
                return int(line.split()[1]) * 1024
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # macOS counts bytes, and the others KiB
