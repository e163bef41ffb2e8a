"""What one op costs: the FLOPs of its matmul, the bytes that it reads and writes, and its launch.

Every op but a view or an allocation counts as one launch, and so does a Triton kernel.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

# Each matmul, and the place of its left operand among its arguments. Attention's are counted in estimate.py.
MATMULS = {"mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1, "_grouped_mm": 0}
# These read of their first argument only its type, or only the rows that they give.
SKIP_FIRST = {"embedding", "index", "index_select", "gather", "new_zeros", "new_ones", "new_full"}
SKIP_FIRST |= {"zeros_like", "ones_like", "full_like", "copy_", "fill_", "zero_"}


@dataclass(frozen=True)
class Work:
    """What some ops cost between them."""

    flops: float = 0
    bytes: float = 0  # read from the device's memory, or written to it
    launches: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.bytes + other.bytes, self.launches + other.launches)

    def __sub__(self, other: "Work") -> "Work":
        return self + other * -1

    def __mul__(self, times: float) -> "Work":
        return Work(self.flops * times, self.bytes * times, self.launches * times)


@cache
def is_launched(op: Any) -> bool:
    return not (op.is_view or "empty" in op._opname or op.namespace in ("prim", "profiler"))


def work_of_op(op: Any, args: Any, result: Any) -> Work:
    """An op that works in place reads its first argument and writes it. An `out=` is only written."""
    name = op._opname
    read = args[1:] if name in SKIP_FIRST else args
    return Work(_flops(name, args, result), _bytes([read, result]), launches=1)


def work_of_kernel(arguments: Iterable[Any], result: Any) -> Work:
    """One launch, which reads or writes each of its tensors once."""
    return Work(bytes=_bytes([arguments, result]), launches=1)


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


def _flops(name: str, args: Any, result: Any) -> int:
    """Each element of the result is a sum of products along the left operand's last dimension."""
    if name not in MATMULS:
        return 0
    left = args[MATMULS[name]]
    if result.ndim > left.ndim:  # the groups divide that dimension among them, as in the experts' gradients
        return int(2 * result.shape[1:].numel() * left.shape[-1])
    return int(2 * result.numel() * left.shape[-1])
