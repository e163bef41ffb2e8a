"""The layouts that the planner chooses among, from the simplest to the leanest.

    every activation kept  ->  blocks recomputed  ->  the same, sharded
                           ->  activations on the host  ->  shards on the host too

Each rung comes at several micro-batch sizes. A setting that is not `auto` holds on every rung.
"""

from collections.abc import Sequence
from dataclasses import replace

from minitune.config import TrainConfig
from minitune.planner.layout import Layout


def ladder(
    config: TrainConfig, sizes: Sequence[int], least: int, layers: int, world_size: int, can_offload: bool
) -> list[Layout]:
    """`least` is a micro-batch for when nothing else fits. The last layout is the leanest, and some may repeat."""
    several = world_size > 1
    rungs = []
    for shard in (False, several):
        for recomputed in (0, layers):
            rungs += [Layout(size, recomputed, shard, "none") for size in sizes]
    if can_offload:
        rungs += [Layout(size, layers, several, "activations") for size in (*sizes, least)]
        if config.shard != "none":
            rungs += [Layout(size, layers, True, "all") for size in sizes]
    rungs.append(replace(rungs[-1], micro_tokens=least))
    return [_as_configured(rung, config, layers, several) for rung in rungs]


def _as_configured(rung: Layout, config: TrainConfig, layers: int, several: bool) -> Layout:
    micro_tokens = config.micro_tokens if isinstance(config.micro_tokens, int) else rung.micro_tokens
    offload = rung.offload if config.offload == "auto" else config.offload

    recomputed = rung.recomputed
    if config.recompute == "none":
        recomputed = 0
    elif config.recompute == "all" or offload == "activations":  # only a recomputed block has any to offload
        recomputed = layers

    shard = rung.shard and several if config.shard == "auto" else config.shard == "all"
    return Layout(micro_tokens, recomputed, shard or offload == "all", offload)
