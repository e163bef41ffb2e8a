"""Which fast paths a machine should be able to run. This is the one place where hardware decides how an op runs."""

import torch

from minitune.errors import UserError
from minitune.hardware import Hardware
from minitune.ops.backend import BF16_SCORES, CASCADE, COMPILABLE, FAST_PATHS, FLASH, GROUPED, ONEDNN, SINKS, Backend


def choose_backend(
    setting: str, hardware: Hardware, dtype: torch.dtype, head_dim: int, compile: bool = False
) -> Backend:
    """What `train.kernels` asks for, as far as this hardware should be able to run it."""
    if setting == "plain":
        return Backend(plain=True)
    if setting == "triton" and hardware.triton_problem:
        raise UserError(f"train.kernels is triton, but {hardware.triton_problem}. Set train.kernels=auto.")

    # Off CUDA, Triton has only its interpreter, which is for checking kernels and far slower than the fallbacks.
    wanted = (BF16_SCORES, CASCADE, ONEDNN) if setting == "auto" and hardware.kind != "cuda" else FAST_PATHS
    fast = frozenset(path for path in wanted if why_not(path, hardware, dtype, head_dim) is None)
    compiled = COMPILABLE if compile else frozenset()
    return Backend(fast - compiled, compiled=compiled)


def why_not(path: str, hardware: Hardware, dtype: torch.dtype, head_dim: int) -> str | None:
    """What keeps a fast path from running here, or None if nothing does."""
    if path in (GROUPED, "delta_rule") and hardware.kind == "cuda" and not hardware.bf16:
        return "needs compute capability 8.0, before which Triton's matmul has no tensor cores"
    if path == "fp8" and not hardware.fp8:
        return "needs a GPU with FP8 units for e4m3fn and e5m2"  # and the interpreter rounds to FP8 wrongly
    if path == BF16_SCORES:
        is_native = hardware.kind == "cpu" and hardware.bf16 and dtype == torch.bfloat16
        return None if is_native else "needs bf16, on a CPU with units for it"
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
        return "needs a CUDA GPU of compute capability 8.0 or later"
    if dtype == torch.float32:
        return "needs bf16 or fp16"
    if head_dim % 8 or head_dim > 256:
        return "needs a head size that is a multiple of 8, up to 256"
    return None
