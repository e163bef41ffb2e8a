"""What every mixture of experts does once its router has chosen: sort the tokens by expert, run each, and add up.

    y[token] = the sum, over the token's choices i, of weights[token, i] * expert[chosen[token, i]](x[token])

The reference code is a loop over the experts. It launches every op once for each, and the host must wait to learn how
many tokens each has. The fast path, in grouped_linear.py, runs one projection of all the experts at once.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from minitune.device import group_sizes
from minitune.layers.gate_up_mlp import GateUpMLP
from minitune.layers.grouped_linear import Groups, Projection, grouped_linear
from minitune.layers.linear import Linear
from minitune.layers.stacked_lora import stack_loras
from minitune.layers.stacks import are_alike, each, lay_side_by_side
from minitune.ops.backend import GROUPED
from minitune.ops.edits import is_edited, is_hooked

# The classes whose `forward` the fast path computes, with their projections. Any other may do anything.
GROUPED_CLASSES = {
    "minitune.models.block.MLP": ("gate_proj", "up_proj", "down_proj"),
    "minitune.layers.gate_up_mlp.GateUpMLP": ("gate_up_proj", "down_proj"),
}
Sizes = list[int]  # how many tokens each expert has


class RouterLinear(Linear):
    """The small linear layer that scores a token for each expert. It has an adapter only if it is named.

    It works in fp32 and is never quantised, since near ties decide the choice.
    """

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def without_routers(linears: Mapping[str, Linear]) -> dict[str, Linear]:
    return {name: linear for name, linear in linears.items() if not isinstance(linear, RouterLinear)}


class RoutedExperts(nn.ModuleList):
    """A layer's experts. Each is a module that treats every token alone, usually an `MLP`.

    Each is made of ordinary linear layers, which is how checkpoints and adapters see them.
    """

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, earlier: list[Sizes] | None = None) -> Tensor:
        """x: [tokens, hidden]. `chosen` and `weights`: [tokens, per_token]. `earlier` is this pass's list of sizes."""
        # A token is copied once for each of its choices, and the copies are sorted by expert. Both reorderings
        # are permutations, so no two gradients race for one token and the result is the same every time.
        experts_of_rows, order = chosen.flatten().sort(stable=True)
        rows = x.repeat_interleave(chosen.shape[1], dim=0).index_select(0, order)
        # Expert e has the tokens from bounds[e] up to bounds[e + 1].
        bounds = torch.searchsorted(experts_of_rows, torch.arange(len(self) + 1, device=x.device), out_int32=True)

        projections = self.grouped_projections()
        if projections and len(rows):
            backend = projections[0].linears[0].backend
            outputs = self._run_together(rows, projections, Groups(bounds, experts_of_rows, backend))
        else:
            outputs = self._run_in_turn(rows, _sizes(bounds.diff(), len(rows), [] if earlier is None else earlier))
        del rows

        unsorted = torch.empty_like(outputs)
        unsorted[order] = outputs
        del outputs
        by_choice = unsorted.unflatten(0, chosen.shape)  # [tokens, per_token, hidden]
        return (by_choice * weights[..., None]).sum(dim=1).to(x.dtype)

    def _run_in_turn(self, rows: Tensor, sizes: Sizes) -> Tensor:
        # In training, an expert with no tokens runs too. FSDP needs a gradient for every parameter, if only zero.
        runs_idle = torch.is_grad_enabled() or not len(rows)
        groups = zip(self, rows.split(sizes), strict=True)
        return torch.cat([expert(group) for expert, group in groups if len(group) or runs_idle])

    # The rest is for the fast path.

    def _run_together(self, rows: Tensor, projections: list[Projection], groups: Groups) -> Tensor:
        """What one expert's `forward` does, for them all."""
        *widening, down_proj = projections
        wide = [grouped_linear(rows, projection, groups) for projection in widening]  # gate and up, apart or joined
        first: Any = self[0]
        activated = first.activate(*wide)
        return grouped_linear(activated, down_proj, groups)

    @property
    def is_grouped(self) -> bool:
        return bool(self.grouped_projections())

    def grouped_projections(self) -> list[Projection]:
        """Each projection of all the experts, or none if the loop must run."""
        experts: list[Any] = list(self)
        classes = [f"{kind.__module__}.{kind.__name__}" for kind in set(map(type, experts))]
        if len(classes) != 1 or classes[0] not in GROUPED_CLASSES or GROUPED not in experts[0].backend.fast:
            return []
        if isinstance(experts[0], GateUpMLP) and not are_alike(experts, "activation"):
            return []
        if is_edited("mlp") or is_hooked(experts):
            return []
        found = [Projection.of(each(experts, name)) for name in GROUPED_CLASSES[classes[0]]]
        return [] if None in found else cast(list[Projection], found)

    def stack_weights(self) -> None:
        """Once they are loaded, moves each projection's frozen weights into one tensor, so no pass has to copy them."""
        # A `Projection` would keep the old tensors alive until all were copied.
        for linears in [projection.linears for projection in self.grouped_projections()]:
            lay_side_by_side(linears)


def _sizes(counts: Tensor, total: int, earlier: list[Sizes]) -> Sizes:
    """The loop's one wait for the device. Recomputing needs no other, unless a fork ran the layer more than once."""
    is_recomputing = torch._C._current_graph_task_id() != -1  # only then does a forward run inside a backward
    if not (is_recomputing and len(earlier) == 1):
        earlier.append(group_sizes(counts, total))
    return earlier[-1]


def grouped_projections(model: nn.Module) -> list[Projection]:
    """Those of every layer of experts that will be grouped."""
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    return [projection for experts in layers for projection in experts.grouped_projections()]


def adapters_to_stack(model: nn.Module) -> list[Sequence[Linear]]:
    """The grouped projections whose adapters are all trained, or all frozen."""
    found = []
    for linears, _, _, loras in grouped_projections(model):
        if loras and all(are_alike(each(loras, matrix), "requires_grad") for matrix in "AB"):
            found.append(linears)
    return found


def stack_adapters(model: nn.Module) -> None:
    """Once they are loaded. See stacked_lora.py."""
    for linears in adapters_to_stack(model):
        stack_loras(linears)
