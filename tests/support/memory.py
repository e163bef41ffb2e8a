import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watch(TorchDispatchMode):
    """Follows the tensors that are made while it is on: the largest, the peak of live bytes, and the ops."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.largest, self.ops = 0, 0, 0, Counter()
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        inputs = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        result = op(*args, **kwargs or {})
        self.ops[op.name()] += 1
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if storage._cdata not in inputs and storage not in self._seen:
                    self._seen.add(storage)
                    self._count(storage.nbytes())
                    weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size):
        self.live += size
        self.peak, self.largest = max(self.peak, self.live), max(self.largest, size)
