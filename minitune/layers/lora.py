"""LoRA leaves a matrix W frozen and learns a change of low rank beside it (Hu et al., 2021).

    y = x W^T + scale * dropout(x) A^T B^T        A: [rank, in]   B: [out, rank]   scale = alpha / rank

B starts at zero, so training starts from the base model exactly. A and B are kept in fp32, where small
updates survive, and are cast to the activations' type for each use.

`LoRA` is the reference. `JoinedLoRA` is the adapters' part of the fused linear layer in linear.py.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minitune.ops.backend import Backend
from minitune.ops.edits import reference

MOST_RANK_WITH_ZEROS = 128  # up to about here, a GPU's matmul waits on memory and the zeros are free


class LoRA(nn.Module):
    """An adapter: the two thin matrices whose output is added to a linear layer's."""

    @reference("lora", checksum="a4dd8a05")
    def __init__(self, inputs: int, outputs: int, rank: int, alpha: float, dropout: float) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(rank, inputs, device="meta"))
        self.B = nn.Parameter(torch.empty(outputs, rank, device="meta"))
        self.alpha = alpha
        self.scale = alpha / rank
        self.dropout = dropout
        self.enabled = True

    @reference("lora", checksum="8fdab2ba")
    def forward(self, x: Tensor) -> Tensor:
        x = self.drop(x, self.keep_mask(x))
        low = F.linear(x, self.A.to(x.dtype))  # [tokens, rank]
        return self.scale * F.linear(low, self.B.to(x.dtype))

    def add_to(self, y: Tensor, x: Tensor) -> Tensor:
        """The adapted layer's output, given y, which is the base layer's."""
        return y + self(x)

    def initialize(self, generator: torch.Generator, device: torch.device) -> None:
        """Draws on the CPU, so that a seed gives the same adapter on every device."""
        bound = self.A.shape[1] ** -0.5  # as for a new nn.Linear, which is what PEFT uses
        self.A = nn.Parameter(torch.empty(self.A.shape).uniform_(-bound, bound, generator=generator))
        self.B = nn.Parameter(torch.zeros(self.B.shape))
        self.to(device)

    # For saving. Routed experts' adapters answer otherwise: see stacked_lora.py.

    @property
    def stored_rank(self) -> int:
        return len(self.A)

    def own_tensors(self) -> dict[str, Tensor]:
        return self.state_dict(keep_vars=True)

    # Dropout comes in two steps, because the fused backward needs the mask again.

    def keep_mask(self, x: Tensor) -> Tensor | None:
        """Which elements of x this call's dropout keeps, or None for all of them."""
        if not (self.training and self.dropout):
            return None
        return torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - self.dropout)

    @reference("lora", checksum="7863925c")
    def drop(self, x: Tensor, keep: Tensor | None) -> Tensor:
        return x if keep is None else x * keep / (1 - self.dropout)


class JoinedLoRA:
    """The adapters of layers that read one input, as one adapter of a higher rank. For q, k and v:

            [ A_q ]           [ s B_q    0      0   ]
        A = [ A_k ]       B = [   0    s B_k    0   ]        each with its own scale s
            [ A_v ]           [   0      0    s B_v ]

        forward     low = drop(x) A^T              y = low B^T
        backward    d_low = dy B                   dx += drop(d_low A)
                    dA = d_low^T drop(x)           dB^T = low^T dy        and dB_q is s times its block of dB

    The joined matrices are made anew for each pass, so they take no memory between passes, and are never out of date.
    """

    def __init__(self, loras: Sequence[LoRA], layer: int | None, backend: Backend) -> None:
        self.lora = loras[0]  # for dropout. One that has any is never joined with another.
        self.layer = layer  # its place among the layers that were called together, or None if it is for them all
        self.backend = backend
        self.all_a = [lora.A for lora in loras]
        self.all_b = [lora.B for lora in loras]
        self.scales = [lora.scale for lora in loras]  # backward must use these, even if the adapters change meanwhile

        # B is mostly zeros. On a GPU, a launch costs more than multiplying by them, so there is one matmul with all
        # of B. On a CPU, or at a high rank, there is one for each block on its diagonal.
        zeros_are_free = "lora" in backend.fast and sum(b.shape[1] for b in self.all_b) <= MOST_RANK_WITH_ZEROS
        self.is_one_matmul = zeros_are_free or len(loras) == 1

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor | None, ...]:
        """Fills y, which is its layers' outputs side by side. Returns what backward needs besides x."""
        a, b = self.backend.pick("lora", join_adapters)(self.all_a, self.all_b, self.scales, x.dtype)
        keep = self.lora.keep_mask(x)
        low = F.linear(self.lora.drop(x, keep), a)
        if self.is_one_matmul:
            torch.mm(low, b.T, out=y)
        else:
            for rows, columns in _diagonal(self.all_b):
                torch.mm(low[:, columns], b[rows, columns].T, out=y[:, rows])
        return a, b, keep, low

    def backward(
        self, dys: Sequence[Tensor], x: Tensor | None, saved: Sequence[Any], dx: Tensor | None
    ) -> Sequence[Tensor | None]:
        """Adds to dx. Returns the gradient of each A and then each B, or None for one that it has added to `.grad`."""
        a, b, keep, low = saved
        if self.is_one_matmul:
            dy = side_by_side(dys)
            d_low = dy.mm(b)
            d_b = low.T.mm(dy)  # transposed, which a CPU finds twice as fast
        else:
            d_low = torch.empty_like(low)
            d_b = b.new_empty(b.T.shape)
            for dy, (rows, columns) in zip(dys, _diagonal(self.all_b), strict=True):
                torch.mm(dy, b[rows, columns], out=d_low[:, columns])
                torch.mm(low[:, columns].T, dy, out=d_b[columns, rows])

        if dx is not None and keep is None:
            dx.addmm_(d_low, a)
        elif dx is not None:
            dx += self.lora.drop(d_low @ a, keep)
        if x is None:
            return [None] * 2 * len(self.scales)
        return self._split_gradients(d_low.T.mm(self.lora.drop(x, keep)), d_b)

    def _split_gradients(self, d_a: Tensor, d_b: Tensor) -> list[Tensor | None]:
        """From the gradients of the joined matrices to those of each adapter's own.

        In a step's first micro-batch they are returned, and autograd puts them in `.grad`. In later ones they are
        added to `.grad` here, which saves a GPU one launch for each.
        """
        parameters = self.all_a + self.all_b
        earlier = gradients_so_far(parameters)
        adds = [so_far is not None for so_far in earlier]
        targets = [
            p.new_empty(p.shape) if so_far is None else so_far for p, so_far in zip(parameters, earlier, strict=True)
        ]
        self.backend.pick("lora", split_gradients)(d_a, d_b, targets, self.scales, adds)
        return [None if is_added else target for target, is_added in zip(targets, adds, strict=True)]


def gradients_so_far(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """In backward: each one's `.grad`, if autograd would do nothing with a new gradient but add it to that.

    The caller may then add it there itself, and hand autograd None. There is no `.grad` in a step's first micro-batch,
    nor ever under FSDP, which takes it away after each backward.
    """
    # The private call is false under `torch.autograd.grad` and `backward(inputs=...)`, which must leave `.grad` alone.
    fills_grad = torch.autograd._is_checkpoint_valid()
    has_repeats = len(set(map(id, parameters))) < len(parameters)  # additions to one tensor would race in one launch
    if has_repeats or not fills_grad:
        return [None] * len(parameters)
    # A hook must see the gradient, and may change it.
    gradients = [p.grad if p.requires_grad and p.is_leaf and not p._backward_hooks else None for p in parameters]
    return [gradient if gradient is not None and gradient.is_contiguous() else None for gradient in gradients]


def group_adapters(adapters: Sequence[LoRA | None], backend: Backend) -> list[JoinedLoRA]:
    """All of the adapters as one, if every layer has one. Under dropout, no two read the same input."""
    loras = [lora for lora in adapters if lora is not None]
    if len(loras) == len(adapters) and not any(map(_drops, loras)):
        return [JoinedLoRA(loras, None, backend)]
    return [JoinedLoRA([lora], i, backend) for i, lora in enumerate(adapters) if lora is not None]


def _drops(lora: LoRA) -> bool:
    return lora.training and lora.dropout > 0


def _diagonal(all_b: Sequence[Tensor]) -> Iterator[tuple[slice, slice]]:
    """Each adapter's block of the joined B. Its rows are its layer's outputs, and its columns are its rows of A."""
    top = left = 0
    for outputs, rank in (b.shape for b in all_b):
        yield slice(top, top + outputs), slice(left, left + rank)
        top += outputs
        left += rank


# The PyTorch fallbacks of kernels/lora.py. Each is a few small copies here, and one launch there.


def join_adapters(
    all_a: Sequence[Tensor], all_b: Sequence[Tensor], scales: Sequence[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A: [ranks, inputs] and B: [outputs, ranks], in `dtype`."""
    scaled = [scale * b for scale, b in zip(scales, all_b, strict=True)]
    if len(all_a) == 1:
        return all_a[0].to(dtype), scaled[0].to(dtype)
    return torch.cat(list(all_a)).to(dtype), torch.block_diag(*scaled).to(dtype)


def split_gradients(
    d_a: Tensor, d_b: Tensor, targets: Sequence[Tensor], scales: Sequence[float], adds: Sequence[bool]
) -> None:
    """From the joined dA and dB^T into `targets`, which are for each A and then each B. `adds` is for each target."""
    blocks = list(_diagonal(targets[len(scales) :]))
    parts = [d_a[columns] for _, columns in blocks] + [d_b[columns, rows].T for rows, columns in blocks]
    for target, part, scale, add in zip(targets, parts, [1] * len(scales) + [*scales], adds, strict=True):
        if add:
            target.add_(part, alpha=scale)
        else:
            target.copy_(part).mul_(scale)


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
