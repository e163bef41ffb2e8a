"""What one op costs: the FLOPs of its matmul, the bytes that it reads and writes, and its launches on CUDA."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# Each matmul, and the place of its left operand among its arguments.
MATMULS = {"mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1}
BATCHED_MATMULS = {"bmm": 0, "baddbmm": 1, "baddbmm_": 1}
GROUPED_MATMULS = {"_grouped_mm", "_scaled_grouped_mm"}

# These are not marked as views, and yet they touch no values.
NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
NO_LAUNCH |= {"unsafe_split", "unsafe_split_with_sizes", "resize_", "record_stream", "is_same_size"}
# These read of their first argument only its type, or only the rows that they give.
SKIP_FIRST = {"embedding", "index", "index_select", "gather", "new_zeros", "new_ones", "new_full"}
SKIP_FIRST |= {"zeros_like", "ones_like", "full_like", "copy_", "fill_", "zero_"}

# A kernel's arguments must fit in 4 kB, so PyTorch cuts an op on many tensors into several launches.
CAT_TENSORS = 128
FOREACH_TENSORS = (110, 64, 48, 36, 30)  # by the number of lists
FOREACH_ELEMENTS = 320 * 65536


@dataclass(frozen=True)
class Work:
    """What some ops cost between them."""

    flops: float = 0
    bytes: float = 0  # read from the device's memory, or written to it
    launches: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.bytes + other.bytes, self.launches + other.launches)

    def __mul__(self, times: float) -> "Work":
        return Work(self.flops * times, self.bytes * times, self.launches * times)


def work_of_op(op: Any, args: Any, result: Any, counts_batched: bool = True) -> Work | None:
    """None if it launches nothing. `counts_batched` says whether a batched matmul's FLOPs are wanted."""
    name = op._opname
    if op.is_view or name in NO_LAUNCH or op.namespace in ("prim", "profiler"):
        return None
    if any(tag.name == "inplace_view" for tag in op.tags):
        return None
    touched = tensors_in([args[1:] if name in SKIP_FIRST else args, result])
    if not any(x.numel() for x in touched):
        return None
    return Work(_flops(name, args, result, counts_batched), _bytes(touched), _launches(name, args, result))


def work_of_kernel(arguments: Iterable[Any]) -> Work:
    """One launch, which reads or writes each of its tensors once."""
    return Work(bytes=_bytes(tensors_in(arguments)), launches=1)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _bytes(tensors: list[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _flops(name: str, args: Any, result: Any, counts_batched: bool) -> int:
    """Each element of the result is a sum of products along the left operand's last dimension."""
    if name in MATMULS:
        return int(2 * result.numel() * args[MATMULS[name]].shape[-1])
    if name in BATCHED_MATMULS and counts_batched:
        return int(2 * result.numel() * args[BATCHED_MATMULS[name]].shape[-1])
    if name in GROUPED_MATMULS:
        left, right = args[:2]
        if left.ndim == right.ndim == 2:  # the groups divide that dimension among them, as in a weight's gradient
            return int(2 * left.numel() * right.shape[1])
        return int(2 * result.numel() * left.shape[-1])
    return 0


def _launches(name: str, args: Any, result: Any) -> int:
    if name in ("cat", "stack"):
        if any(x.dtype != result.dtype for x in args[0]):  # each is then copied by itself
            return len(args[0])
        at_once = CAT_TENSORS if all(x.is_contiguous() for x in args[0]) else CAT_TENSORS // 2
        return math.ceil(len(args[0]) / at_once)
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        return _foreach_launches(name, args)
    return 1


def _foreach_launches(name: str, args: Any) -> int:
    lists = [x for x in args if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor)]
    if name.startswith("_foreach_") and not _can_go_together(lists, may_cast=name == "_foreach_copy_"):
        return len(lists[0])
    n_lists = len(lists) if name.endswith("_") else len(lists) + 1  # the results are a list too
    at_once = FOREACH_TENSORS[min(n_lists, len(FOREACH_TENSORS)) - 1]
    elements = sum(x.numel() for x in lists[0])
    return max(math.ceil(len(lists[0]) / at_once), math.ceil(elements / FOREACH_ELEMENTS))


def _can_go_together(lists: list[Any], may_cast: bool) -> bool:
    """Otherwise a foreach op is a loop of ordinary ones. It needs one type, like strides, and no gaps between rows."""
    types = [{x.dtype for x in tensors} for tensors in lists]
    if any(len(found) > 1 or not (may_cast or found == types[0]) for found in types):
        return False
    for first, *others in zip(*lists, strict=True):
        is_dense = first.is_contiguous() or (first.ndim > 1 and first.mT.is_contiguous())
        if not is_dense or any(_steps(x) != _steps(first) for x in others):
            return False
    return True


def _steps(x: Tensor) -> list[int]:
    """Its strides, along the dimensions where they matter."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
