"""Each fast path against its twin, forward and backward, on the device that will run it.

A kernel can pass every test elsewhere and still fail on one card, driver or compiler. A run tries its
paths at the model's own widths, so what is checked is what is compiled for training.
"""

import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import torch
from torch import Tensor

from minitune import __version__
from minitune.batch import Segments
from minitune.errors import UserError, notice
from minitune.hardware import DTYPES, Hardware
from minitune.ops import fp8, nf4
from minitune.ops.attention import attention
from minitune.ops.backend import FAST_PATHS, FLASH, TILED, Backend, why_not
from minitune.ops.loss import token_losses
from minitune.ops.rmsnorm import rmsnorm
from minitune.ops.rope import rope
from minitune.ops.swiglu import swiglu

# A few roundings of each type, as a share of the whole result's size.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
ROWS = 48


@dataclass(frozen=True)
class Widths:
    """The sizes to try. The defaults are those of Llama 3 8B."""

    hidden: int = 4096
    ffn: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 128256
    rope: int = 128


@dataclass(frozen=True)
class Result:
    path: str
    error: float | None  # the distance from the twin, or None if the path did not run
    problem: str | None  # None if it passed


@torch.enable_grad()
def check(path: str, widths: Widths, device: torch.device, dtype: torch.dtype, compiled: bool = False) -> Result:
    expected = _run(path, Backend(), widths, device, dtype)
    try:
        backend = Backend(compiled=frozenset([path])) if compiled else Backend(frozenset([path]))
        found = _run(path, backend, widths, device, dtype)
        distances = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        error = torch.stack(distances).max().item()
    except Exception as failure:  # compilers and drivers raise all sorts
        last_line = (str(failure).strip().splitlines() or [""])[-1]
        return Result(path, None, f"{type(failure).__name__}: {last_line}")
    passed = error <= TOLERANCE[dtype]  # false for NaN
    return Result(path, error, None if passed else f"differs from its twin by {error:.1e}")


def keep_working(backend: Backend, results: Iterable[Result], strict: bool) -> Backend:
    """`paths` without those that failed. If `strict`, a failure is an error."""
    for result in results:
        if result.problem is None:
            continue
        failed = f"the fast path for {result.path} failed its check ({result.problem})."
        if strict:
            raise UserError(f"train.kernels is triton, but {failed} Set train.kernels=auto to use its twin.")
        notice(f"On this device, {failed} Using its twin: same results, less speed. See `minitune selftest`.")
        backend = backend.without({result.path})
    return backend


def print_table(hardware: Hardware) -> bool:
    """Every path in every type, in a form fit for a bug report. True if none failed."""
    versions = {name: _version(name) for name in ("torch", "triton", "numpy")}
    print(f"minitune {__version__}, " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    cuda = ", sm{}{}, CUDA {}".format(*hardware.capability, torch.version.cuda) if hardware.kind == "cuda" else ""
    print(f"{hardware.name}, {hardware.memory / 2**30:.1f} GiB{cuda}\n")
    print(f"{'path':<17}{'dtype':<7}{'error':<10}{'limit':<8}result")
    widths, all_passed = Widths(), True
    for path in FAST_PATHS:
        for name, dtype in DTYPES.items():
            emulated = dtype == torch.bfloat16 and hardware.kind == "cuda" and not hardware.bf16
            if reason := "this card has no bf16" if emulated else why_not(path, hardware, dtype, widths.head_dim):
                error, verdict = None, f"not used: {reason}"
            else:
                result = check(path, widths, torch.device(hardware.kind), dtype)
                error, verdict = result.error, f"FAILED: {result.problem}" if result.problem else "ok"
                all_passed &= result.problem is None
            print(f"{path:<17}{name:<7}{'-' if error is None else f'{error:.1e}':<10}{TOLERANCE[dtype]:<8.0e}{verdict}")
    return all_passed


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _run(path: str, backend: Backend, w: Widths, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """One path's outputs and gradients, on inputs that are the same at every call."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def both_ways(op: Callable[..., Tensor], trained: list[Tensor], *rest: object) -> list[Tensor]:
        y = op(*(x.requires_grad_() for x in trained), *rest, backend)
        gradients = torch.autograd.grad(y, trained, random(*y.shape, dtype=y.dtype))
        return [x.detach().float() for x in (y, *gradients)]

    if path == "rmsnorm":  # a frozen weight and a trained one take different kernels
        frozen = both_ways(rmsnorm, [random(ROWS, w.hidden)], random(w.hidden), 1e-5)
        return frozen + both_ways(rmsnorm, [random(ROWS, w.hidden), random(w.hidden, dtype=torch.float32)], 1e-5)
    if path == "rope":
        angles = 3 * random(ROWS, w.rope // 2, dtype=torch.float32)
        inputs = (random(ROWS, heads, w.rope) for heads in (w.heads, w.kv_heads))
        return [y for x in inputs for y in both_ways(rope, [x], angles.cos(), angles.sin())]
    if path == "swiglu":
        return both_ways(swiglu, [random(ROWS, w.ffn), random(ROWS, w.ffn)])
    if path == "nf4":
        out = random(ROWS * w.hidden)
        backend.pick("nf4", nf4.dequantize)(*nf4.quantize(random(ROWS, w.hidden)), out)
        return [out.float()]
    if path == "fp8":  # scales that are powers of two, so that no value lands on the other side of a tie
        x, scales = random(ROWS + 1, w.hidden), torch.tensor([2.0**-8, 2.0**-14], device=device)
        casts = (
            fp8.cast(x, fp8.VALUES, backend, scales[0].clone()),
            fp8.cast(x.T, fp8.GRADIENTS, backend, scales[1].clone()),
        )
        return [cast.codes.float() for cast in casts]
    if path == "cross_entropy":
        h, head = random(4, 16), random(w.vocab, 16)
        targets = torch.tensor([0, 1, w.vocab // 2, w.vocab - 1], device=device)
        with torch.no_grad():
            evaluated = token_losses(h, head, targets, backend)
        return [evaluated, *both_ways(token_losses, [h, head], targets)]
    assert path in (FLASH, TILED), path
    qkv = [random(160, heads, w.head_dim) for heads in (w.heads, w.kv_heads, w.kv_heads)]
    where = Segments.of([137, 1, 22]).to(device), w.head_dim**-0.5
    return both_ways(attention, qkv, *where) + both_ways(partial(attention, window=20), qkv, *where)
