"""The GPUs that `plan --gpu` knows, and the rates that an estimate of time starts from."""

import re
from typing import NamedTuple

import torch

from minitune.errors import UserError
from minitune.hardware import GIB, Hardware

TERA = 1e12
GIGA = 1e9


class Gpu(NamedTuple):
    """Its maker's peak rates. Matmuls are dense, and add up in fp32."""

    memory: float  # the GiB that the driver reports, which is less than the name says
    capability: tuple[int, int]
    half_matmul: float  # TFLOP/s in 16 bits
    fp32_matmul: float
    bandwidth: float  # GB/s
    link: float  # GB/s each way to another GPU: NVLink, or else PCIe


GPUS = {
    "t4": Gpu(14.7, (7, 5), 65, 8.1, 320, 16),
    "v100": Gpu(15.7, (7, 0), 125, 15.7, 900, 150),
    "3060": Gpu(11.7, (8, 6), 25, 12.7, 360, 32),
    "3090": Gpu(23.6, (8, 6), 71, 35.6, 936, 32),
    "a10": Gpu(22.0, (8, 6), 125, 31.2, 600, 32),
    "l4": Gpu(22.0, (8, 9), 121, 30.3, 300, 32),
    "4090": Gpu(23.6, (8, 9), 165, 82.6, 1008, 32),
    "5090": Gpu(31.3, (12, 0), 209, 104.8, 1792, 64),
    "l40s": Gpu(44.4, (8, 9), 362, 91.6, 864, 32),
    "a6000": Gpu(47.4, (8, 6), 155, 38.7, 768, 32),
    "a100-40": Gpu(39.4, (8, 0), 312, 19.5, 1555, 300),
    "a100": Gpu(79.1, (8, 0), 312, 19.5, 2039, 300),
    "h100": Gpu(79.1, (9, 0), 989, 67, 3350, 450),
    "h200": Gpu(139.7, (9, 0), 989, 67, 4800, 450),
}
LIKE_UNKNOWN = "a6000"
REACHED = 0.7  # the share of a peak rate that real work is taken to reach
PCIE = 32  # GB/s each way to the host, at most


class Rates(NamedTuple):
    """What a device is taken to do in a second."""

    flops: float
    bytes: float
    link: float  # bytes to or from another device
    host_link: float  # and to or from the host
    assumption: str  # in words


def named_gpu(name: str) -> Hardware:
    key = name.lower().replace(" ", "").removeprefix("rtx")
    if key not in GPUS:
        raise UserError(  # with no guess, since a name that is one digit off is another GPU
            f"--gpu: {name} is not known. Choose one of its generation, and set train.memory to what yours has. "
            f"These are known: {', '.join(GPUS)}."
        )
    gpu = GPUS[key]
    return Hardware("cuda", key.upper(), int(gpu.memory * GIB), gpu.capability >= (8, 0), gpu.capability)


def rates_of(hardware: Hardware, dtype: torch.dtype) -> Rates:
    if hardware.kind == "mps":
        return _guessed(flops=4 * TERA, bandwidth=100 * GIGA)
    if hardware.kind == "cpu":
        per_thread = 200 * GIGA if dtype == torch.bfloat16 and hardware.bf16 else 60 * GIGA
        return _guessed(flops=per_thread * torch.get_num_threads(), bandwidth=20 * GIGA)

    key = _key_of(hardware.name)
    assumption = f"{REACHED:.0%} of the {(key or LIKE_UNKNOWN).upper()}'s published rates"
    if key is None:
        assumption += f", since those of the {hardware.name} are not known"
    gpu = GPUS[key or LIKE_UNKNOWN]
    flops = TERA * (gpu.fp32_matmul if dtype == torch.float32 else gpu.half_matmul)
    peaks = (flops, GIGA * gpu.bandwidth, GIGA * gpu.link, GIGA * min(gpu.link, PCIE))
    flops, bandwidth, link, host_link = (REACHED * peak for peak in peaks)
    return Rates(flops, bandwidth, link, host_link, assumption)


def _guessed(flops: float, bandwidth: float) -> Rates:
    assumption = f"{flops / GIGA:,.0f} GFLOP/s and {bandwidth / GIGA:,.0f} GB/s, which are guesses for this device"
    return Rates(flops, bandwidth, bandwidth, bandwidth, assumption)


def _key_of(name: str) -> str | None:
    """The driver's name for a GPU, such as NVIDIA A100-SXM4-40GB -> a100-40."""
    words = set(re.split(r"[ -]", name.lower()))
    if "a100" in words and words & {"40", "40gb"}:
        return "a100-40"
    if "laptop" in words:  # another chip, under the same number
        return None
    return next((key for key in GPUS if key in words), None)
