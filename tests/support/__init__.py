"""What the tests share. Only `reference.py` needs transformers, so the GPU tests run without it."""

from pathlib import Path

import pytest
import torch

from minitune.distributed.ranks import Ranks
from minitune.hardware import Hardware
from minitune.ops.backend import GROUPED, KERNELS, Backend

ROOT = Path(__file__).resolve().parents[2]
FUSED, TRITON, PLAIN = Backend(), Backend(frozenset(KERNELS)), Backend(plain=True)
ON_CPU, ON_META = Ranks(torch.device("cpu")), Ranks(torch.device("meta"))
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])

_FALLBACK = pytest.param(FUSED, "cpu", id="pytorch")
_KERNELS = [
    pytest.param(TRITON, "cpu", id="interpreter", marks=pytest.mark.interpreter),
    pytest.param(TRITON, "cuda", id="gpu", marks=pytest.mark.gpu),
]
EACH_KERNEL = pytest.mark.parametrize(("backend", "device"), _KERNELS)
EACH_FUSED_PATH = pytest.mark.parametrize(("backend", "device"), [_FALLBACK, *_KERNELS])
EACH_PATH = pytest.mark.parametrize(
    ("backend", "device"), [pytest.param(PLAIN, "cpu", id="plain"), _FALLBACK, *_KERNELS]
)

T4 = Hardware("cuda", "T4", 15 * 2**30, bf16=False, capability=(7, 5))
A100 = Hardware("cuda", "A100", 80 * 2**30, bf16=True, capability=(8, 0))
RTX4090 = Hardware("cuda", "RTX 4090", 24 * 2**30, bf16=True, capability=(8, 9))
H100 = Hardware("cuda", "H100", 80 * 2**30, bf16=True, capability=(9, 0))


class Grouping(Backend):
    """Experts take the grouped path, with its matmuls' definitions in place of the kernel, which is slow on a CPU."""

    calls = 0

    def pick(self, kernel, fallback):
        Grouping.calls += kernel == GROUPED
        return fallback if kernel == GROUPED else super().pick(kernel, fallback)


GROUPING = Grouping(frozenset([GROUPED]))


def real(name):
    """A public file from the folder beside the checkout."""
    path = ROOT.parent / "shared" / "real" / name
    if not path.exists():
        pytest.skip(f"the public test files are not beside the checkout: no {path}")
    return path


def slow_but(quick, cases):
    """Parameters for a matrix: the `quick` ones stay in the default suite."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def distance(found, expected):
    """The error as a share of the whole tensor's size."""
    assert found.shape == expected.shape
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return ((found - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def rounding(dtype):
    """The distance allowed after one operation: two roundings in 16 bits, and a long sum's in fp32."""
    return 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps


def assert_all_close(found, expected, limit):
    assert found.keys() == expected.keys()
    distances = {name: distance(found[name], expected[name]) for name in expected}
    assert not {name: d for name, d in distances.items() if not d <= limit}


def skip_without(dtype, device):
    if device == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
