"""What one op costs: the FLOPs of its matmul, the bytes that it reads and writes, and its launch.

Every op but a view or an allocation counts as one launch, and so does a Triton kernel.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

# Each matmul, and the place of its left operand among its arguments. Attention's are counted in estimate.py.
MATMULS = {"mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1}
WIDE = 256  # a matmul with a smaller size than this, such as an adapter's, waits on memory
# These read of their first argument only its type, or only the rows that they give.
SKIP_FIRST = {"embedding", "index", "index_select", "gather", "new_zeros", "new_ones", "new_full"}
SKIP_FIRST |= {"zeros_like", "ones_like", "full_like", "copy_", "fill_", "zero_"}


@dataclass(frozen=True)
class Work:
    """What some ops cost between them."""

    flops: float = 0
    bytes: float = 0  # read from the device's memory, or written to it
    launches: float = 0
    matmul_bytes: float = 0  # those of `bytes` that move while a wide matmul computes

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops,
            self.bytes + other.bytes,
            self.launches + other.launches,
            self.matmul_bytes + other.matmul_bytes,
        )

    def __sub__(self, other: "Work") -> "Work":
        return self + other * -1

    def __mul__(self, times: float) -> "Work":
        return Work(self.flops * times, self.bytes * times, self.launches * times, self.matmul_bytes * times)


@cache
def is_launched(op: Any) -> bool:
    is_view = op.is_view or op._opname == "_unsafe_view"
    return not (is_view or "empty" in op._opname or op.namespace in ("prim", "profiler"))


def work_of_op(op: Any, args: Any, result: Any) -> Work:
    """An op that works in place reads its first argument and writes it. An `out=` is only written."""
    name = op._opname
    read = args[1:] if name in SKIP_FIRST else args
    moved = _bytes([read, result])
    if name not in MATMULS:
        return Work(bytes=moved, launches=1)
    return _work_of_matmul((*result.shape, args[MATMULS[name]].shape[1]), moved)


def work_of_kernel(arguments: Iterable[Any], result: Any) -> Work:
    """One launch, which reads or writes each of its tensors once."""
    return Work(bytes=_bytes([arguments, result]), launches=1)


def work_of_grouped_matmul(arguments: Sequence[Any], result: None) -> Work:
    """Its first two tensors have the same rows, and their widths are those of an expert's matrix."""
    left, right, *_ = arguments
    return _work_of_matmul((*left.shape, right.shape[1]), _bytes(arguments))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _bytes(values: Iterable[Any]) -> int:
    return sum(x.nbytes for x in tensors_in(values))


def _work_of_matmul(sizes: Sequence[int], moved: int) -> Work:
    """`sizes` are the result's rows and columns, and the length of each sum, in any order."""
    return Work(2 * math.prod(sizes), moved, launches=1, matmul_bytes=moved if min(sizes) >= WIDE else 0)
