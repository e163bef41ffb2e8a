"""The base of the small fused ops. For one token, autograd's bookkeeping takes longer than their arithmetic."""

from typing import Any

import torch


class _NothingSaved:
    """Stands in for `ctx` where no backward will come."""

    def save_for_backward(self, *tensors: Any) -> None:
        pass


class FusedFunction(torch.autograd.Function):
    """An autograd function that, with no gradients, is only its `forward`."""

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            return super().apply(*arguments)
        return cls.forward(_NothingSaved(), *arguments)
