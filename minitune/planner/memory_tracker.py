"""Counting the bytes of live tensors, and the work of matmuls, whether or not the tensors have values.

Every op passes through here. A storage is entered when an op returns it, and struck out when it is freed.
What is not a tensor is not seen: the CUDA context, fragmentation, and scratch inside any op but flash attention.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minitune.distributed.ranks import is_sharded

HOST = "host"
LEFT_OPERAND = {"aten::mm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::addmm_": 1}


class MemoryTracker(TorchDispatchMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type, self.label = device_type, "tensors"  # what new storages are booked under
        self.live, self.at_peak = Counter[str](), Counter[str]()
        self.host_peak = self.flops = 0
        self._entries: dict[int, tuple[str, int]] = {}
        self._muted = False

    def book(self, storage: UntypedStorage, label: str, size: int | None = None) -> None:
        """Enters a storage, or corrects its entry."""
        if (key := storage._cdata) in self._entries:
            self._strike(key)
        else:
            weakref.finalize(storage, self._strike, key)
        self._entries[key] = label, storage.nbytes() if size is None else size
        self.live[label] += self._entries[key][1]
        self.host_peak = max(self.host_peak, self.live[HOST])
        if self.live.total() - self.live[HOST] > self.at_peak.total():
            self.at_peak = self._on_device()

    def next_part(self) -> Counter[str]:
        """Returns the peak so far, and starts looking for a new one."""
        ended, self.at_peak = self.at_peak, self._on_device()
        return ended

    def as_one_op(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As a kernel would run it: only what it returns takes memory."""

        def run(*arguments: Any) -> Any:
            self._muted = True
            result = function(*arguments)
            self._muted = False
            self._enter_new(result)
            return result

        return run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_sharded, types)):
            return NotImplemented  # a DTensor's op comes back here as ops on this rank's rows
        kwargs = dict(kwargs or {})
        pinned = kwargs.pop("pin_memory", False)
        result = op(*args, **kwargs)
        if pinned:  # PyTorch rounds pinned memory up to a power of two
            self.book(result.untyped_storage(), HOST, 1 << (result.nbytes - 1).bit_length())
        elif not (op.is_view or self._muted or active_fake_mode() is not self._fake_mode):
            self._enter_new(result)
        if (at := LEFT_OPERAND.get(op._schema.name)) is not None:
            self.flops += 2 * result.numel() * args[at].shape[1]
        if op._schema.name == "torch_attn::_varlen_attn_backward":
            self._flash_scratch(*args[1:3])
        return result

    def _flash_scratch(self, q: Tensor, k: Tensor) -> None:
        """Its backward sums dq in fp32, and with grouped heads it keeps dk and dv for each query head."""
        rows = 4 * len(q) + (2 * k.itemsize * len(k) if k.shape[1] < q.shape[1] else 0)
        self.book(torch.empty(0).untyped_storage(), "attention's scratch", rows * q.shape[1] * q.shape[2])

    def _enter_new(self, result: Any) -> None:
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            is_here = isinstance(tensor, Tensor) and tensor.device.type == self.device_type
            if is_here and tensor.untyped_storage()._cdata not in self._entries:
                self.book(tensor.untyped_storage(), self.label)

    def _on_device(self) -> Counter[str]:
        return Counter({label: size for label, size in self.live.items() if size and label != HOST})

    def _strike(self, key: int) -> None:
        label, size = self._entries.pop(key)
        self.live[label] -= size

    def __enter__(self) -> Self:
        """FSDP drops a gathered weight by resizing its storage to nothing, which is not an op."""
        self._fake_mode = active_fake_mode()  # DTensor works out shapes under another, and those tensors never exist
        self._resize = resize = torch.UntypedStorage.resize_

        def resize_and_book(storage: UntypedStorage, size: int) -> Any:
            resize(storage, size)
            self.book(storage, "gathered weights")
            return storage

        torch.UntypedStorage.resize_ = resize_and_book  # type: ignore[method-assign, assignment]
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*exception)
