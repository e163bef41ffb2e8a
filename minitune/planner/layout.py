"""How a run is laid out in memory: where each tensor lives, and which are kept. None of it changes the maths."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from minitune.training.objective import Learner

OnLoaded = Callable[[str], None]


@dataclass(frozen=True)
class Layout:
    """`train.micro_tokens`, `recompute`, `shard` and `offload`, with no `auto` left."""

    micro_tokens: int
    recomputed: int  # blocks
    shard: bool
    offload: str  # none, activations or all

    def describe(self, layers: int) -> str:
        recompute = {0: "none", layers: "all"}.get(self.recomputed, f"{self.recomputed} of {layers} blocks")
        shard = "all" if self.shard else "none"
        return f"micro_tokens {self.micro_tokens:,}, recompute {recompute}, shard {shard}, offload {self.offload}"

    def needs_as_much_as(self, other: "Layout") -> bool:
        """Of memory, as far as can be told with no trace."""
        is_placed_alike = (self.shard, self.offload) == (other.shard, other.offload)
        return is_placed_alike and self.micro_tokens >= other.micro_tokens and self.recomputed <= other.recomputed


def place(learner: Learner, layout: Layout, device: torch.device, mesh: Any, load: Callable[[OnLoaded], None]) -> None:
    """Calls `load`, and moves each weight to where `layout` keeps it as soon as it has arrived."""
    model = learner.model
    model.recomputed = layout.recomputed
    model.offloaded = layout.offload != "none"
    model.embedding_on_host = model.offloaded and not (model.spec.tied or model.embedding.weight.requires_grad)
    sharder = None
    if mesh is not None:
        from minitune.distributed.sharding import Sharder  # FSDP is slow to import

        sharder = Sharder(learner, model, mesh, device, layout.offload == "all")

    def on_loaded(name: str) -> None:
        if model.embedding_on_host and name == model.names.embedding_weight:
            # Not `embedding.cpu()`, which swaps tensors in place, and cannot do that to the planner's fake ones.
            model.embedding.weight = torch.nn.Parameter(model.embedding.weight.cpu(), requires_grad=False)
        elif sharder:
            sharder.on_loaded(name)

    load(on_loaded)
    if model.embedding_rows:
        model.embedding_rows.to(device)
    if sharder:
        sharder.finish()
