"""How a run is laid out in memory: where each tensor lives, and which are kept. None of it changes the maths.

The planner chooses among these memory strategies, each at several micro-batch sizes:

    every activation kept  ->  gradient checkpointing  ->  the same, sharded
                           ->  activations on the host  ->  shards on the host too

A setting that is not `auto` holds in all of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from minitune.config.settings import TrainConfig
from minitune.layers.experts import stack_adapters
from minitune.training.objective import Root

OnLoaded = Callable[[str], None]


@dataclass(frozen=True)
class Layout:
    """`train.micro_tokens`, `recompute`, `shard` and `offload`, with no `auto` left."""

    micro_tokens: int
    recomputed: int  # blocks with gradient checkpointing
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


def place(
    root: Root, layout: Layout, device: torch.device, mesh: Any, load: Callable[[OnLoaded], None], stacks: bool = True
) -> None:
    """Calls `load`, and moves each weight to where `layout` keeps it as soon as it has arrived.

    `stacks` is whether experts' adapters may be stacked.
    """
    model = root.model
    model.recomputed = layout.recomputed
    model.offloaded = layout.offload != "none"
    model.embedding_on_host = model.offloaded and not (model.spec.tied or model.embedding.weight.requires_grad)
    sharder = None
    if mesh is not None:
        from minitune.distributed.sharding import Sharder  # FSDP is slow to import

        sharder = Sharder(root, model, mesh, device, layout.offload == "all")

    def on_loaded(name: str) -> None:
        if model.embedding_on_host and name == model.names.embedding_weight:
            # Not `embedding.cpu()`, which swaps tensors in place, and cannot do that to the planner's fake ones.
            model.embedding.weight = torch.nn.Parameter(model.embedding.weight.cpu(), requires_grad=False)
        elif sharder:
            sharder.on_loaded(name)

    load(on_loaded)
    if stacks:
        stack_adapters(model)
    if model.embedding_rows:
        model.embedding_rows.to(device)
    if sharder:
        sharder.finish()


def candidate_layouts(
    config: TrainConfig, sizes: Sequence[int], least: int, layers: int, world_size: int, can_offload: bool
) -> list[Layout]:
    """`least` is a micro-batch for when nothing else fits. The last layout is the leanest, and some may repeat."""
    several = world_size > 1
    layouts = []
    for shard in (False, several):
        for recomputed in (0, layers):
            layouts += [Layout(size, recomputed, shard, "none") for size in sizes]
    if can_offload:
        layouts += [Layout(size, layers, several, "activations") for size in (*sizes, least)]
        if config.shard != "none":
            layouts += [Layout(size, layers, True, "all") for size in sizes]
    layouts.append(replace(layouts[-1], micro_tokens=least))
    return [_as_configured(layout, config, layers, several) for layout in layouts]


def _as_configured(layout: Layout, config: TrainConfig, layers: int, several: bool) -> Layout:
    micro_tokens = config.micro_tokens if isinstance(config.micro_tokens, int) else layout.micro_tokens
    offload = layout.offload if config.offload == "auto" else config.offload

    recomputed = layout.recomputed
    if config.recompute == "none":
        recomputed = 0
    elif config.recompute == "all" or offload == "activations":  # only a recomputed block has any to offload
        recomputed = layers

    shard = layout.shard and several if config.shard == "auto" else config.shard == "all"
    return Layout(micro_tokens, recomputed, shard or offload == "all", offload)
