"""The adapters' part of the fused linear layer. Neighbours share their matmuls, as one adapter of a higher rank.

    forward     low = drop(x) A^T              y = low B^T
    backward    d_low = dy B                   dx += drop(d_low A)
                dA = d_low^T drop(x)           dB^T = low^T dy

A and B are the joined matrices of minitune/ops/fused/lora.py, with the scales in B. They are made anew for each pass,
so they take no memory between passes, and are never out of date.

B is mostly zeros. On a GPU, a launch costs more than multiplying by them, so there is one matmul with all of B.
On a CPU, or at a high rank, there is one for each block on its diagonal.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from minitune.layers.lora import LoRA
from minitune.ops.backend import Backend
from minitune.ops.fused.lora import join_adapters, store_gradients
from minitune.ops.fused.tensors import gradient_so_far, side_by_side

MOST_RANK_WITH_ZEROS = 128  # up to about here, a GPU's matmul waits on memory and the zeros are free


class JoinedLoRA:
    """The adapters of neighbouring layers, for one forward pass and its backward."""

    def __init__(self, loras: Sequence[LoRA], layers: slice, columns: slice, backend: Backend) -> None:
        self.loras = loras
        self.layers = layers  # their places among the layers that were called together
        self.columns = columns  # and in those layers' outputs
        self.backend = backend
        self.parameters: list[Tensor] = [matrix for lora in loras for matrix in (lora.A, lora.B)]

        # Each adapter's rows and columns of B.
        self.outputs = _end_to_end([len(lora.B) for lora in loras])
        self.ranks = _end_to_end([len(lora.A) for lora in loras])
        self.is_one_matmul = "lora" in backend.fast and self.ranks[-1].stop <= MOST_RANK_WITH_ZEROS
        everything = (slice(None), slice(None))
        self.blocks = [everything] if self.is_one_matmul else list(zip(self.outputs, self.ranks, strict=True))

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor | None, Tensor]:
        """Fills y. Returns what backward needs besides x: dropout's mask, and `low`."""
        a, b = self._matrices(x.dtype)
        keep = self.loras[0].keep_mask(x)
        low = self.loras[0].drop(x, keep) @ a.T
        for outputs, ranks in self.blocks:
            y[:, outputs].addmm_(low[:, ranks], b[outputs, ranks].T, beta=0)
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
        for dy, (outputs, ranks) in zip(dys, self.blocks, strict=True):
            d_low[:, ranks].addmm_(dy, b[outputs, ranks], beta=0)
        if dx is not None and keep is None:
            dx.addmm_(d_low, a)
        elif dx is not None:
            dx += drop(d_low @ a, keep)
        if x is None:
            return [None] * len(self.parameters)

        d_a = d_low.T @ drop(x, keep)
        d_b = b.new_empty(b.T.shape)  # transposed, which a CPU finds twice as fast
        for dy, (outputs, ranks) in zip(dys, self.blocks, strict=True):
            d_b[ranks, outputs].addmm_(low[:, ranks].T, dy, beta=0)
        return self._share_out(d_a, d_b.T)

    def _matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        all_a = [lora.A for lora in self.loras]
        all_b = [lora.B for lora in self.loras]
        scales = [lora.scale for lora in self.loras]
        return self.backend.pick("lora", join_adapters)(all_a, all_b, scales, dtype)

    def _share_out(self, d_a: Tensor, d_b: Tensor) -> list[Tensor | None]:
        """From the gradients of the joined matrices to those of each adapter's own."""
        parts = []
        for lora, outputs, ranks in zip(self.loras, self.outputs, self.ranks, strict=True):
            parts += [(d_a[ranks], 1.0), (d_b[outputs, ranks], lora.scale)]

        for_autograd: list[Tensor | None] = []
        stores = []
        for parameter, (part, scale) in zip(self.parameters, parts, strict=True):
            if not parameter.requires_grad:
                for_autograd.append(None)
                continue
            so_far = gradient_so_far(parameter)
            if any(so_far is target for target, *_ in stores):  # two adapters share it, and their additions would race
                so_far = None
            target = torch.empty_like(parameter) if so_far is None else so_far
            for_autograd.append(target if so_far is None else None)
            stores.append((target, part, scale, so_far is not None))
        if stores:
            self.backend.pick("lora", store_gradients)(*zip(*stores, strict=True))
        return for_autograd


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
