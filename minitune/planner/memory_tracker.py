"""Counting the bytes of live tensors, and the work of ops, whether or not the tensors have values.

Every op passes through here. A storage is counted from when an op returns it until it is freed.
What is not a tensor is not seen: the CUDA context, fragmentation, and scratch inside any op but flash attention.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, UntypedStorage
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from minitune.distributed.ranks import is_sharded
from minitune.planner.work import Work, is_launched, tensors_in, work_of_kernel, work_of_op

HOST = "host"  # the label of what is in the host's memory. Every other label is on the device.


class Allocation(NamedTuple):
    """How one storage is counted."""

    label: str
    size: int  # bytes


class MemoryTracker(TorchDispatchMode):
    """While it is on, it keeps the live bytes under each label, the same at the device's peak, and the work."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.label = "tensors"  # what new storages are counted under
        self.live: Counter[str] = Counter()
        self.at_peak: Counter[str] = Counter()
        self.host_peak = 0
        self.work = Work()
        self._allocations: dict[int, Allocation] = {}  # by the storage's address
        self._inside_kernel = False

    def book(self, storage: UntypedStorage, label: str, size: int | None = None) -> None:
        """Counts a storage under `label` until it is freed. If it is counted already, this corrects that."""
        address = storage._cdata
        if address in self._allocations:
            self._release(address)
        else:
            weakref.finalize(storage, self._release, address)
        if size is None:
            size = storage.nbytes()
        self._allocations[address] = Allocation(label, size)
        self.live[label] += size

        self.host_peak = max(self.host_peak, self.live[HOST])
        device_bytes = self.live.total() - self.live[HOST]
        if device_bytes > self.at_peak.total():
            self.at_peak = self._live_on_device()

    def allocations_of(self, tensors: Iterable[Tensor]) -> Counter[str]:
        """The bytes that these tensors hold, by label."""
        held: Counter[str] = Counter()
        for address in {x.untyped_storage()._cdata for x in tensors} & self._allocations.keys():
            label, size = self._allocations[address]
            held[label] += size
        return held

    def next_part(self) -> Counter[str]:
        """Returns the peak so far, and starts looking for a new one."""
        peak = self.at_peak
        self.at_peak = self._live_on_device()
        self.host_peak = self.live[HOST]
        return peak

    def as_one_op(self, function: Callable[..., Any], work: Callable[..., Work] = work_of_kernel) -> Callable[..., Any]:
        """As a kernel would run it: it is one launch, and only what it returns takes memory."""

        def run(*arguments: Any) -> Any:
            self._inside_kernel = True
            result = function(*arguments)
            self._inside_kernel = False
            self._count_new_tensors(result)
            self.work += work(arguments, result)
            return result

        return run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default and type(args[0]) is FakeTensor:  # half of all ops ask only this
            return args[0].fake_device
        if any(is_sharded(tensor_type) for tensor_type in types):
            return NotImplemented  # a DTensor's op comes back here as ops on this rank's rows
        kwargs = dict(kwargs or {})
        pinned = kwargs.pop("pin_memory", False)
        result = op(*args, **kwargs)
        if op.is_view or op.namespace == "prim" or self._inside_kernel:
            return result
        if active_fake_mode() is not self._fake_mode:  # DTensor finds shapes under its own, and those never exist
            return result

        if pinned:  # PyTorch rounds pinned memory up to a power of two
            self.book(result.untyped_storage(), HOST, _next_power_of_2(result.nbytes))
        else:
            self._count_new_tensors(result)
        if is_launched(op):
            self.work += work_of_op(op, args, result)
        if op is torch.ops.aten._flash_attention_backward.default:
            self._count_flash_scratch(q=args[1], k=args[2])
        return result

    def _count_new_tensors(self, result: Any) -> None:
        for output in tensors_in([result]):
            device = output.fake_device if isinstance(output, FakeTensor) else output.device  # which would be an op
            if device.type != self.device_type:
                continue
            storage = output.untyped_storage()
            if storage._cdata not in self._allocations:
                self.book(storage, self.label)

    def _count_flash_scratch(self, q: Tensor, k: Tensor) -> None:
        """Its backward sums dq in fp32, and with grouped heads it keeps dk and dv for each query head."""
        n_queries, heads, width = q.shape
        n_keys, kv_heads, _ = k.shape
        size = n_queries * heads * width * torch.float32.itemsize
        if kv_heads < heads:
            size += 2 * n_keys * heads * width * k.itemsize
        stand_in = torch.empty(0).untyped_storage()  # freed on return, so the scratch shows only in a peak
        self.book(stand_in, "attention's scratch", size)

    def _live_on_device(self) -> Counter[str]:
        return Counter({label: size for label, size in self.live.items() if size and label != HOST})

    def _release(self, address: int) -> None:
        allocation = self._allocations.pop(address)
        self.live[allocation.label] -= allocation.size

    def __enter__(self) -> Self:
        """FSDP drops a gathered weight by resizing its storage to nothing, which is not an op."""
        self._fake_mode = active_fake_mode()
        self._resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: UntypedStorage, size: int) -> Any:
            self._resize(storage, size)
            self.book(storage, "gathered weights")
            return storage

        torch.UntypedStorage.resize_ = resize_and_count  # type: ignore[method-assign, assignment]
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*exception)


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
