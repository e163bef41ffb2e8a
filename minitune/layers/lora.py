"""LoRA leaves a matrix W frozen and learns a change of low rank beside it (Hu et al., 2021).

    y = x W^T + scale * dropout(x) A^T B^T        A: [rank, in]   B: [out, rank]   scale = alpha / rank

B starts at zero, so training starts from the base model exactly. A and B are kept in fp32, where small
updates survive, and are cast to the activations' type for each use.

`LoRA` is the reference. `JoinedLoRA` is the adapters' part of the fused linear layer in linear.py.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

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

    def __init__(self, loras: Sequence[LoRA], layers: slice, output_slice: slice, backend: Backend) -> None:
        self.loras = loras
        self.layers = layers  # their places among the layers that were called together
        self.output_slice = output_slice  # and in those layers' outputs
        self.backend = backend
        self.parameters: list[Tensor] = [matrix for lora in loras for matrix in (lora.A, lora.B)]
        self.scales = [lora.scale for lora in loras]  # backward must use these, even if the adapters change meanwhile

        # Each adapter's block of B. Its rows are its layer's outputs, and its columns are also its rows of A.
        self.b_rows = _end_to_end([len(lora.B) for lora in loras])
        self.b_columns = _end_to_end([len(lora.A) for lora in loras])

        # B is mostly zeros. On a GPU, a launch costs more than multiplying by them, so there is one matmul with all
        # of B. On a CPU, or at a high rank, there is one for each block on its diagonal.
        self.is_one_matmul = "lora" in backend.fast and self.b_columns[-1].stop <= MOST_RANK_WITH_ZEROS
        everything = (slice(None), slice(None))
        self.diagonal = [everything] if self.is_one_matmul else list(zip(self.b_rows, self.b_columns, strict=True))

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor | None, Tensor]:
        """Fills y. Returns what backward needs besides x: dropout's mask, and `low`."""
        a, b = self._matrices(x.dtype)
        keep = self.loras[0].keep_mask(x)
        low = self.loras[0].drop(x, keep) @ a.T
        for rows, columns in self.diagonal:
            y[:, rows].addmm_(low[:, columns], b[rows, columns].T, beta=0)
        return keep, low

    def backward(
        self, dys: Sequence[Tensor], x: Tensor | None, keep: Tensor | None, low: Tensor, dx: Tensor | None
    ) -> list[Tensor | None]:
        """Adds to dx. Returns the gradients of `self.parameters`, with None for each that it has added to `.grad`."""
        a, b = self._matrices(low.dtype)
        drop = self.loras[0].drop
        if self.is_one_matmul:
            dys = [side_by_side(dys)]

        d_low = torch.empty_like(low)
        for dy, (rows, columns) in zip(dys, self.diagonal, strict=True):
            d_low[:, columns].addmm_(dy, b[rows, columns], beta=0)
        if dx is not None and keep is None:
            dx.addmm_(d_low, a)
        elif dx is not None:
            dx += drop(d_low @ a, keep)
        if x is None:
            return [None] * len(self.parameters)

        d_a = d_low.T @ drop(x, keep)
        d_b = b.new_empty(b.T.shape)  # transposed, which a CPU finds twice as fast
        for dy, (rows, columns) in zip(dys, self.diagonal, strict=True):
            d_b[columns, rows].addmm_(low[:, columns].T, dy, beta=0)
        return self._split_gradients(d_a, d_b.T)

    def _matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        all_a = self.parameters[0::2]
        all_b = self.parameters[1::2]
        return self.backend.pick("lora", join_adapters)(all_a, all_b, self.scales, dtype)

    def _split_gradients(self, d_a: Tensor, d_b: Tensor) -> list[Tensor | None]:
        """From the gradients of the joined matrices to those of each adapter's own.

        In a step's first micro-batch they are returned, and autograd puts them in `.grad`. In later ones they are
        added to `.grad` here, which saves a GPU one launch for each.
        """
        parts = []
        for scale, rows, columns in zip(self.scales, self.b_rows, self.b_columns, strict=True):
            parts += [(d_a[columns], 1.0), (d_b[rows, columns], scale)]

        for_autograd: list[Tensor | None] = []
        stores = []  # the arguments of `store_gradients`, for each parameter
        earlier = gradients_so_far(self.parameters)
        for parameter, so_far, (part, scale) in zip(self.parameters, earlier, parts, strict=True):
            if not parameter.requires_grad:
                for_autograd.append(None)
            elif so_far is None:
                gradient = torch.empty_like(parameter)
                stores.append((gradient, part, scale, False))
                for_autograd.append(gradient)
            else:
                stores.append((so_far, part, scale, True))
                for_autograd.append(None)
        if stores:
            kernel = self.backend.pick("lora", store_gradients)
            kernel(*zip(*stores, strict=True))
        return for_autograd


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
    return [p.grad if p.requires_grad and p.is_leaf and not p._backward_hooks else None for p in parameters]


def join_neighbours(adapters: Sequence[LoRA | None], widths: Sequence[int], backend: Backend) -> list[JoinedLoRA]:
    """All of the adapters, in as few groups as can be. `widths` are their layers' outputs."""
    columns = _end_to_end(widths)
    groups = []
    for has_adapters, neighbours in groupby(range(len(adapters)), lambda i: adapters[i] is not None):
        if not has_adapters:
            continue
        places = list(neighbours)
        # Under dropout each adapter has a mask of its own, so no two read the same input.
        runs = [[i] for i in places] if any(_drops(adapters[i]) for i in places) else [places]
        for run in runs:
            layers = slice(run[0], run[-1] + 1)
            loras = [lora for lora in adapters[layers] if lora is not None]
            groups.append(JoinedLoRA(loras, layers, slice(columns[run[0]].start, columns[run[-1]].stop), backend))
    return groups


def _drops(lora: LoRA | None) -> bool:
    return lora is not None and lora.training and lora.dropout > 0


def _end_to_end(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]


# The PyTorch fallbacks of kernels/lora.py. Each is a few small copies here, and one launch there.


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
