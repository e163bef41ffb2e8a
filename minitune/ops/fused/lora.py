"""Between adapters as they are stored, and the one pair of matrices that several make together.

Adapters that read the same input are one adapter of a higher rank. For q, k and v:

        [ A_q ]           [ s B_q    0      0   ]
    A = [ A_k ]       B = [   0    s B_k    0   ]        each with its own scale s
        [ A_v ]           [   0      0    s B_v ]

Each function here is a few small copies in PyTorch, and one launch as a kernel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def join_adapters(
    all_a: Sequence[Tensor], all_b: Sequence[Tensor], scales: Sequence[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A: [ranks, inputs] and B: [outputs, ranks], in `dtype`."""
    scaled = [scale * b for scale, b in zip(scales, all_b, strict=True)]
    if len(all_a) == 1:
        return all_a[0].to(dtype), scaled[0].to(dtype)
    return torch.cat(list(all_a)).to(dtype), torch.block_diag(*scaled).to(dtype)


def store_gradients(
    targets: Sequence[Tensor], parts: Sequence[Tensor], scales: Sequence[float], adds: Sequence[bool]
) -> None:
    """target += scale * part, or where `adds` is false, target = scale * part. They are matrices in any layout."""
    for target, part, scale, add in zip(targets, parts, scales, adds, strict=True):
        if add:
            target.add_(part, alpha=scale)
        else:
            target.copy_(part).mul_(scale)
