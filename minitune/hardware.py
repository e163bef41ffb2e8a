"""A description of the machine, and the few calls that depend on which device it has.

Choices are made from a `Hardware` value and never from a tensor's device, so a test can describe an A100
and send the meta device down the CUDA path. What that device cannot do is behind one function each:
`to_device`, `to_host`, `AsyncCopy`, `group_sizes` and `capture_graph`.
"""

import ctypes
import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from minitune.errors import UserError, counted, first_line

GIB = 2**30
CPU = torch.device("cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
M_TRIM_THRESHOLD = -1  # two options of glibc's `mallopt`
M_MMAP_THRESHOLD = -3
CONTEXT_BYTES = 2**29  # about what CUDA itself takes of a GPU, for one process
PINNED_BYTES = 2**24  # the largest block of pinned RAM to ask for. PyTorch rounds each up to a power of two.
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")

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


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. From pinned memory, the copy does not wait for the GPU's queue to drain."""
    if device.type == "cuda" and tensor.nbytes <= PINNED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """A tensor that is made once and stays on the device, where a CUDA graph can read it at every replay.

    It outlives whatever first asks for it, so it is an ordinary tensor even inside the planner's trace.
    """
    with _disable_current_modes(), torch.inference_mode(False):
        return torch.tensor(values, device=device)


def to_host(numbers: dict[str, Tensor]) -> dict[str, float]:
    """Read scalars back, all in one wait for the device."""
    stacked = torch.stack([number.float() for number in numbers.values()])
    return dict(zip(numbers, stacked.tolist(), strict=True))


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """In here, random numbers follow from `seed`. Afterwards the caller's own go on from where they were."""
    gpus = [device] if device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(gpus, device_type="mps" if device.type == "mps" else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:  # `torch.manual_seed` would seed every other GPU too
            torch.get_device_module(gpu).manual_seed(seed)
        yield


def pinned_page(piece: Tensor) -> Tensor:
    """Room on the host for a flat `piece`, at the start of a block of PINNED_BYTES.

    A GPU can copy to and from pinned memory with no help from the CPU.
    """
    pinned = piece.is_cuda or is_traced(piece)
    page = torch.empty(PINNED_BYTES // piece.itemsize, dtype=piece.dtype, device="cpu", pin_memory=pinned)
    return page[: len(piece)]


class AsyncCopy:
    """Copies between a GPU and pinned host memory, on a stream of their own, so that the GPU computes meanwhile."""

    def __init__(self, sources: Sequence[Tensor], targets: Sequence[Tensor], gpu: torch.device) -> None:
        self.tensors = (sources, targets)  # their memory must not be reused before the copies are done
        self.done: torch.cuda.Event | None = None
        if gpu.type != "cuda":
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source)
            return

        stream = _copy_stream(gpu)
        stream.wait_stream(torch.cuda.current_stream(gpu))  # which may still be computing the sources
        with torch.cuda.stream(stream):
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        self.done = stream.record_event()

    def wait(self) -> None:
        """The GPU's later work waits for the copies. The host does not."""
        if self.done:
            self.done.wait()

    @staticmethod
    def finish_all(gpu: torch.device) -> None:
        """The host waits for every copy so far."""
        if gpu.type == "cuda":
            _copy_stream(gpu).synchronize()


@cache
def _copy_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def can_capture_graph(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Records what `run` launches, and runs none of it. Each call of the result does, into the same output."""
    graph = torch.cuda.CUDAGraph()
    # The outer stream is put back even if recording fails. Other threads, such as NCCL's, may go on meanwhile.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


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


def tune_for_cuda() -> None:
    """Turns on expandable segments for the whole process, unless the user has set the allocator up.

    PyTorch's allocator cuts tensors from segments, and cannot join what is free in two of them. Packed batches differ
    in size, so such gaps add up. An expandable segment grows in place instead, and hands its unused pages back.
    """
    is_wsl = "microsoft" in platform.release().lower()
    if sys.platform != "linux" or is_wsl or torch.version.hip:  # there they are missing, or depend on the driver
        return
    settings_so_far = getattr(torch._C, "_accelerator_getAllocatorSettings", str)  # older versions cannot say
    if settings_so_far() or any(os.environ.get(name) for name in ALLOCATOR_VARIABLES):
        return

    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.cuda.empty_cache()  # so that the next tensor needs a new segment
        torch.empty(2**24, dtype=torch.uint8, device="cuda")
    except RuntimeError:  # some virtual GPUs cannot map memory
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")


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
