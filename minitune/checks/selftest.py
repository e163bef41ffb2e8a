"""Each fast path against its twin, forward and backward, on the device that will run it.

A kernel can pass every test elsewhere and still fail on one card, driver or compiler. A run tries its
paths at the model's own widths, so what is checked is what is compiled for training.
"""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import torch
from torch import Tensor

from minitune import __version__
from minitune.batch import Segments
from minitune.checks.experts import grouped_case, nf4_stack_case
from minitune.hardware import DTYPES, Hardware
from minitune.layers.nf4 import NF4Weight
from minitune.ops import adamw8bit, fp8
from minitune.ops.attention import attention
from minitune.ops.backend import FAST_PATHS, FLASH, GROUPED, TILED, Backend, why_not
from minitune.ops.fused.lora import join_adapters, store_gradients
from minitune.ops.fused.rmsnorm import FusedAddRMSNorm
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
    has_experts: bool = True  # so that the table tries their paths too


@dataclass(frozen=True)
class Result:
    """How one fast path did."""

    error: float | None  # the distance from the twin, or None if the path did not run
    problem: str | None  # None if it passed


@torch.enable_grad()
def check(path: str, widths: Widths, device: torch.device, dtype: torch.dtype, compiled: bool = False) -> Result:
    backend = Backend(compiled=frozenset([path])) if compiled else Backend(fast=frozenset([path]))
    expected = CASES[path](_Bench(Backend(), widths, device, dtype))
    try:
        found = CASES[path](_Bench(backend, widths, device, dtype))
        distances = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        error = torch.stack(distances).max().item()
    except Exception as failure:  # compilers and drivers raise all sorts
        last_line = str(failure).strip().rpartition("\n")[2]
        return Result(None, f"{type(failure).__name__}: {last_line}")
    passed = error <= TOLERANCE[dtype]  # false for NaN
    return Result(error, None if passed else f"differs from its twin by {error:.1e}")


def print_table(hardware: Hardware) -> bool:
    """Every path in every type, in a form fit for a bug report. True if none failed."""
    versions = [f"{name} {_version(name)}" for name in ("torch", "triton", "numpy")]
    print(f"minitune {__version__}, {', '.join(versions)}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    cuda = ", sm{}{}, CUDA {}".format(*hardware.capability, torch.version.cuda) if hardware.kind == "cuda" else ""
    print(f"{hardware.name}, {hardware.memory / 2**30:.1f} GiB{cuda}\n")
    print(f"{'path':<17}{'dtype':<7}{'error':<10}{'limit':<8}result")
    all_passed = True
    for path in FAST_PATHS:
        for name, dtype in DTYPES.items():
            error, verdict = _table_row(path, dtype, hardware)
            print(f"{path:<17}{name:<7}{error:<10}{TOLERANCE[dtype]:<8.0e}{verdict}")
            all_passed &= not verdict.startswith("FAILED")
    return all_passed


def _table_row(path: str, dtype: torch.dtype, hardware: Hardware) -> tuple[str, str]:
    widths = Widths()
    if dtype == torch.bfloat16 and hardware.kind == "cuda" and not hardware.bf16:
        return "-", "not used: this card has no bf16"
    reason = why_not(path, hardware, dtype, widths.head_dim)
    if reason:
        return "-", f"not used: {reason}"
    result = check(path, widths, torch.device(hardware.kind), dtype)
    error = "-" if result.error is None else f"{result.error:.1e}"
    return error, f"FAILED: {result.problem}" if result.problem else "ok"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


class _Bench:
    """What a case runs on: a backend, and random inputs that are the same for every backend."""

    def __init__(self, backend: Backend, widths: Widths, device: torch.device, dtype: torch.dtype) -> None:
        self.backend = backend
        self.widths = widths
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def forward_and_backward(self, op: Callable[..., Tensor], trained: list[Tensor], *rest: object) -> list[Tensor]:
        """The op's output, and the gradients of its first arguments."""
        for x in trained:
            x.requires_grad_()
        y = op(*trained, *rest, self.backend)
        gradients = torch.autograd.grad(y, trained, self.random(*y.shape, dtype=y.dtype))
        return [x.detach().float() for x in (y, *gradients)]


def _rmsnorm(bench: _Bench) -> list[Tensor]:
    """A frozen weight and a trained one take different kernels, and so does a norm that adds to the residual."""

    def after_adding(x: Tensor, update: Tensor, weight: Tensor, backend: Backend) -> Tensor:
        return torch.cat(FusedAddRMSNorm.apply(x, update, weight, 1e-5, backend))

    width = bench.widths.hidden
    frozen = bench.forward_and_backward(rmsnorm, [bench.random(ROWS, width)], bench.random(width), 1e-5)
    x_and_weight = [bench.random(ROWS, width), bench.random(width, dtype=torch.float32)]
    trained = bench.forward_and_backward(rmsnorm, x_and_weight, 1e-5)
    x, update, weight = bench.random(ROWS, width), bench.random(ROWS, width), bench.random(width, dtype=torch.float32)
    added = bench.forward_and_backward(after_adding, [x, update], weight.to(x.dtype))
    return frozen + trained + added + bench.forward_and_backward(after_adding, [x, update, weight])


def _rope(bench: _Bench) -> list[Tensor]:
    widths = bench.widths
    angles = 3 * bench.random(ROWS, widths.rope // 2, dtype=torch.float32)
    results = []
    for heads in (widths.heads, widths.kv_heads):
        x = bench.random(ROWS, heads, widths.rope)
        results += bench.forward_and_backward(rope, [x], angles.cos(), angles.sin())
    return results


def _swiglu(bench: _Bench) -> list[Tensor]:
    gate = bench.random(ROWS, bench.widths.ffn)
    up = bench.random(ROWS, bench.widths.ffn)
    return bench.forward_and_backward(swiglu, [gate, up])


def _nf4(bench: _Bench) -> list[Tensor]:
    out = bench.random(ROWS, bench.widths.hidden)  # so that an element left unwritten shows
    NF4Weight.quantize(bench.random(*out.shape)).dequantize_into(out, bench.backend)
    stacks = nf4_stack_case(bench.backend, bench.device, bench.dtype) if bench.widths.has_experts else []
    return [out.float(), *stacks]


def _fp8(bench: _Bench) -> list[Tensor]:
    """The scales are powers of two, so that no value lands on the other side of a tie."""
    x = bench.random(ROWS + 1, bench.widths.hidden)
    values = fp8.cast(x, fp8.VALUES, bench.backend, torch.tensor(2.0**-8, device=bench.device))
    gradients = fp8.cast(x.T, fp8.GRADIENTS, bench.backend, torch.tensor(2.0**-14, device=bench.device))
    return [values.codes.float(), gradients.codes.float()]


def _lora(bench: _Bench) -> list[Tensor]:
    """The adapters of q, k and v, each with a rank and a scale of its own."""
    widths = bench.widths
    ranks, scales = (16, 8, 3), (2.0, 0.3, 1.0)
    outputs = [heads * widths.head_dim for heads in (widths.heads, widths.kv_heads, widths.kv_heads)]
    all_a = [bench.random(rank, widths.hidden, dtype=torch.float32) for rank in ranks]
    all_b = [bench.random(*shape, dtype=torch.float32) for shape in zip(outputs, ranks, strict=True)]
    joined = bench.backend.pick("lora", join_adapters)(all_a, all_b, scales, bench.dtype)

    gradients = [bench.random(*x.shape, dtype=torch.float32) for x in (*all_a, *all_b)]
    parts = [bench.random(*a.shape) for a in all_a] + [bench.random(*b.T.shape).T for b in all_b]
    bench.backend.pick("lora", store_gradients)(gradients, parts, 2 * scales, 3 * (True, False))
    return [x.float() for x in (*joined, *gradients)]


def _adamw8bit(bench: _Bench) -> list[Tensor]:
    """One update of a matrix and of a vector, from a random state."""
    results = []
    for n_rows, width in ((8, bench.widths.hidden), (bench.widths.hidden, 1)):
        blocks = math.ceil(width / adamw8bit.BLOCK)
        random = partial(bench.random, n_rows, dtype=torch.float32)
        rows = adamw8bit.Rows(
            weight=random(width),
            grad=random(width),
            m_codes=(40 * random(width)).clamp(-127, 127).to(torch.int8),
            m_scale=random(blocks).abs(),
            v_codes=(150 + 40 * random(width)).clamp(50, 255).to(torch.uint8),
            v_scale=random(blocks).abs(),
        )
        bench.backend.pick("adamw8bit", adamw8bit.update)(rows, adamw8bit.Step.at(3, lr=1.0, weight_decay=0.1))
        # A moment near a tie may take either code. With the offset, a few such pass, and wrong codes do not.
        results += [rows.weight, rows.m_scale, rows.v_scale, rows.m_codes.float() + 1000, rows.v_codes.float() + 1000]
    return results


def _cross_entropy(bench: _Bench) -> list[Tensor]:
    vocab = bench.widths.vocab
    hidden = bench.random(4, 16)
    head = bench.random(vocab, 16)
    targets = torch.tensor([0, 1, vocab // 2, vocab - 1], device=bench.device)
    with torch.no_grad():
        evaluated = token_losses(hidden, head, targets, bench.backend)
    return [evaluated, *bench.forward_and_backward(token_losses, [hidden, head], targets)]


def _attention(bench: _Bench) -> list[Tensor]:
    widths = bench.widths
    qkv = [bench.random(160, heads, widths.head_dim) for heads in (widths.heads, widths.kv_heads, widths.kv_heads)]
    segments = Segments.of([137, 1, 22]).to(bench.device)
    results = []
    for window in (None, 20):
        results += bench.forward_and_backward(partial(attention, window=window), qkv, segments, widths.head_dim**-0.5)
    return results


CASES: dict[str, Callable[[_Bench], list[Tensor]]] = {
    "rmsnorm": _rmsnorm,
    "rope": _rope,
    "swiglu": _swiglu,
    "nf4": _nf4,
    GROUPED: lambda bench: grouped_case(bench.backend, bench.device, bench.dtype),
    "fp8": _fp8,
    "lora": _lora,
    "adamw8bit": _adamw8bit,
    "cross_entropy": _cross_entropy,
    FLASH: _attention,
    TILED: _attention,
}
