"""A description of the machine, and the few calls that depend on which device it has.

Choices are made from a `Hardware` value and never from a tensor's device, so a test can describe an A100
and send the meta device down the CUDA path. What that device cannot do is behind one function each:
`to_device`, `to_host` and `group_sizes`.
"""

import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from minitune.errors import UserError, first_line

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Hardware:
    kind: str  # cuda, mps or cpu
    name: str
    memory: int  # bytes
    bf16: bool  # in silicon. `torch.cuda.is_bf16_supported()` also counts a T4's emulation.
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability
    triton_problem: str | None = None  # why Triton kernels cannot run here, or None if they can


def device_kind(device: str) -> str:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(kind for kind in available if available[kind]) if device == "auto" else device
    if not available[kind]:
        raise UserError(
            f"train.device is {kind}, but PyTorch {torch.__version__} sees no such device. "
            "Check the driver and the PyTorch build, or set train.device=auto."
        )
    return kind


def detect(device: str = "auto") -> Hardware:
    kind = device_kind(device)
    if kind == "cuda":
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        capability = (card.major, card.minor)
        return Hardware(kind, card.name, card.total_memory, card.major >= 8, capability, _triton_problem())
    if kind == "mps":
        memory = torch.mps.recommended_max_memory()
        return Hardware(kind, "Apple GPU", memory, bf16=True, triton_problem="Triton has no backend for MPS")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return Hardware(
        kind,
        f"{platform.machine()} CPU, {torch.get_num_threads()} threads",
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 * 2**30,
        bf16=torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported(),
        triton_problem=_triton_problem() if interpreted else "a CPU runs Triton only under TRITON_INTERPRET=1",
    )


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
    return dict(zip(numbers, torch.stack([n.float() for n in numbers.values()]).tolist(), strict=True))


def group_sizes(counts: Tensor, total: int) -> list[int]:
    """How many rows each expert got. The meta device has no values, so there they are dealt evenly."""
    if counts.is_meta:
        return [(total + i) // len(counts) for i in range(len(counts))]
    return counts.tolist()


def peak_memory(device: torch.device) -> int:
    """Bytes at the peak so far: of tensors on CUDA, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # MPS keeps no peak, but its cache rarely shrinks
    if sys.platform == "linux":  # here `getrusage` would count the parent process's peak too
        status = Path("/proc/self/status").read_text()
        if "VmHWM:" in status:
            return int(status.split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
