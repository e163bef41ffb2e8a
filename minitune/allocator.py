"""The memory allocators: their settings, their peak, and their running out."""

import ctypes
import os
import platform
import sys
from pathlib import Path

import torch

M_TRIM_THRESHOLD = -1  # two options of glibc's `mallopt`
M_MMAP_THRESHOLD = -3
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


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
