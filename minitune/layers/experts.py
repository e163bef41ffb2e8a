"""What every mixture of experts does once its router has chosen: sort the rows by expert, run each, and add up.

    y[token] = the sum, over the token's choices i, of weights[token, i] * expert[chosen[token, i]](x[token])

The plain code is a loop over the experts. It launches every op once for each, and the host must wait to learn how
many rows each has. The fast path, in grouped_linear.py, runs one projection of all the experts at once.
"""

import torch
from torch import Tensor, nn

from minitune.hardware import group_sizes
from minitune.layers.grouped_linear import Groups, can_group, grouped_linear
from minitune.layers.linear import Linear
from minitune.layers.stacks import lay_side_by_side
from minitune.ops.backend import GROUPED, Backend
from minitune.ops.swiglu import swiglu


class RoutedExperts(nn.ModuleList):
    """A layer's experts. Each is a gated MLP, with a `gate_proj`, an `up_proj` and a `down_proj`.

    Each keeps its own parameters, so checkpoints, adapters and optimizers see ordinary linear layers.
    """

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, known_sizes: dict[nn.Module, list[int]]) -> Tensor:
        """x: [tokens, hidden]. `chosen` and `weights`: [tokens, per_token]. `known_sizes` is the context's."""
        # A token is copied once for each of its choices, and the copies are sorted by expert. Both reorderings
        # are permutations, so no two gradients race for one row and the result is the same every time.
        experts_of_rows, order = chosen.flatten().sort(stable=True)
        rows = x.repeat_interleave(chosen.shape[1], dim=0).index_select(0, order)
        # Expert e has the rows from bounds[e] up to bounds[e + 1].
        bounds = torch.searchsorted(experts_of_rows, torch.arange(len(self) + 1, device=x.device), out_int32=True)

        if self.is_grouped and len(rows):
            outputs = self._run_together(rows, Groups.of(bounds))
        else:
            if self not in known_sizes:  # the loop's one wait for the device
                known_sizes[self] = group_sizes(bounds.diff(), len(rows))
            outputs = self._run_in_turn(rows, known_sizes[self])

        unsorted = torch.empty_like(outputs)
        unsorted[order] = outputs
        del outputs
        by_choice = unsorted.unflatten(0, chosen.shape)  # [tokens, per_token, hidden]
        return (by_choice * weights[..., None]).sum(dim=1).to(x.dtype)

    def _run_in_turn(self, rows: Tensor, sizes: list[int]) -> Tensor:
        # In training, an expert with no rows runs too. FSDP needs a gradient for every parameter, if only zero.
        runs_idle = torch.is_grad_enabled() or not len(rows)
        groups = zip(self, rows.split(sizes), strict=True)
        return torch.cat([expert(group) for expert, group in groups if len(group) or runs_idle])

    # The rest is for the fast path.

    def _run_together(self, rows: Tensor, groups: Groups) -> Tensor:
        """What one expert's `forward` does, for them all."""
        gate_projs, up_projs, down_projs = self.projections
        gate = grouped_linear(rows, gate_projs, groups)
        up = grouped_linear(rows, up_projs, groups)
        return grouped_linear(self.activate(gate, up), down_projs, groups)

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        """A family whose experts have another activation overrides this."""
        return swiglu(gate, up, self.backend)

    @property
    def is_grouped(self) -> bool:
        return GROUPED in self.backend.fast and all(can_group(linears) for linears in self.projections)

    @property
    def projections(self) -> list[list[Linear]]:
        """Every expert's `gate_proj`, then every `up_proj`, then every `down_proj`."""
        return [[getattr(expert, name) for expert in self] for name in ("gate_proj", "up_proj", "down_proj")]

    @property
    def backend(self) -> Backend:
        backend: Backend = self[0].gate_proj.backend
        return backend

    def stack_weights(self) -> None:
        """Once they are loaded, moves each projection's frozen weights into one tensor, so no pass has to copy them."""
        if self.is_grouped:
            for linears in self.projections:
                lay_side_by_side(linears)
