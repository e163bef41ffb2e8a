"""Counting the bytes of live tensors, on any device, the meta device included.

Every op passes through here. A storage is entered when an op returns it, and struck out when it is freed.
What is not a tensor is not seen: the CUDA context, fragmentation, and scratch space inside an op.
"""

import weakref
from collections import Counter
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minitune.ranks import is_sharded


class Ledger(TorchDispatchMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.label = "tensors"  # what new storages are booked under
        self.live, self.at_peak = Counter[str](), Counter[str]()
        self._entries: dict[int, tuple[str, int]] = {}

    @property
    def peak(self) -> int:
        return self.at_peak.total()

    def book(self, storage: UntypedStorage, label: str) -> None:
        """Enters a storage, or corrects its entry."""
        if (key := storage._cdata) in self._entries:
            self._strike(key)
        else:
            weakref.finalize(storage, self._strike, key)
        self._entries[key] = label, storage.nbytes()
        self.live[label] += storage.nbytes()
        if self.live.total() > self.peak:
            self.at_peak = +self.live

    def _strike(self, key: int) -> None:
        label, size = self._entries.pop(key)
        self.live[label] -= size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_sharded, types)):
            return NotImplemented  # a DTensor's op comes back here as ops on this rank's rows
        result = op(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, Tensor)
                and not isinstance(tensor, FakeTensor)
                and tensor.device.type == self.device_type
            ):
                storage = tensor.untyped_storage()
                if storage._cdata not in self._entries and not op.is_view:
                    self.book(storage, self.label)
        return result

    def __enter__(self) -> Self:
        """FSDP drops a gathered weight by resizing its storage to nothing, which is not an op."""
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
