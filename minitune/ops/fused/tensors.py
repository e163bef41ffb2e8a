"""Two ways in which a hand-written backward avoids a copy."""

from collections.abc import Sequence

import torch
from torch import Tensor


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat(parts, dim=1)`, to be read only. If they already lie so in one buffer, it is a view of that."""
    first = parts[0]
    if len(parts) == 1:
        return first
    width = 0
    for part in parts:
        in_same_rows = part.untyped_storage() is first.untyped_storage() and part.stride() == (first.stride(0), 1)
        if not in_same_rows or part.storage_offset() != first.storage_offset() + width:
            return torch.cat(list(parts), dim=1)
        width += part.shape[1]
    return first.as_strided((len(first), width), first.stride())


def gradient_so_far(parameter: Tensor) -> Tensor | None:
    """In backward: `parameter.grad`, if autograd would do nothing with a new gradient but add it to that.

    The caller may then add it there itself, and hand autograd None. There is no `.grad` in a step's first micro-batch,
    nor ever under FSDP, which takes it away after each backward.
    """
    # The private call is false under `torch.autograd.grad` and `backward(inputs=...)`, which must leave `.grad` alone.
    if not torch.autograd._is_checkpoint_valid():
        return None
    if not parameter.is_leaf or parameter._backward_hooks:  # a hook must see the gradient, and may change it
        return None
    return parameter.grad
