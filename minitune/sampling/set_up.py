"""A sampler for a model: its spare memory, shared between dense copies and the cache, and a graph where one works."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from minitune.batch import Batch
from minitune.errors import first_line, logger
from minitune.hardware import can_capture_graph
from minitune.layers.experts import RoutedExperts
from minitune.layers.merged import MergedWeights
from minitune.models.context import Cache
from minitune.models.decoder import Decoder
from minitune.ops.backend import CACHED
from minitune.ops.edits import edited_ops, is_hooked
from minitune.sampling.cuda_graph import distance_from_eager
from minitune.sampling.sampler import Sampler

COPIES_SHARE = 0.75  # the most of the spare memory that dense copies take
CACHE_SHARE = 0.5  # of the rest. The other part is for a pass's activations.
GPU_SLOTS = 256
GRAPH_TOLERANCE = 1e-3  # it launches the same kernels, so it should not differ at all


def set_up_sampler(
    model: Decoder,
    device: torch.device,
    spare_bytes: int,
    next_logits: Callable[[Batch, Cache], Tensor] | None = None,
    is_sharded: bool = False,
) -> Sampler:
    """`next_logits` is a way to call the model's own, such as through FSDP's root. The weights must not change."""
    copies_bytes, cache_bytes = share_out(model, spare_bytes)
    copies = MergedWeights(model, model.backend, copies_bytes)

    def forward(batch: Batch, kv_cache: Cache) -> Tensor:
        with copies.in_use(), torch.no_grad():
            return (next_logits or model.next_logits)(batch, kv_cache)

    sampler = Sampler(forward, model.spec, device, cache_bytes, copies_bytes)
    if device.type == "cuda":
        sampler = replace(sampler, most_slots=GPU_SLOTS)
    if not is_sharded and can_capture_graph(device) and _never_waits_for_the_host(model):
        sampler = replace(sampler, uses_graph=_graph_passes_its_check(sampler))
    return sampler


def share_out(model: Decoder, spare_bytes: int) -> tuple[int, int]:
    """The most for dense copies, and the most for the cache and the logits."""
    spare_bytes = max(0, spare_bytes)
    copies_bytes = min(int(COPIES_SHARE * spare_bytes), dense_bytes(model))
    return copies_bytes, int(CACHE_SHARE * (spare_bytes - copies_bytes))


def dense_bytes(model: Decoder) -> int:
    n_weights = model.head.numel() + sum(linear.inputs * linear.outputs for linear in model.linears().values())
    return n_weights * model.dtype.itemsize


def _never_waits_for_the_host(model: Decoder) -> bool:
    are_grouped = all(module.is_grouped for module in model.modules() if isinstance(module, RoutedExperts))
    runs_python = edited_ops() or is_hooked([*model.linears().values(), *model.loras().values(), model.lm_head])
    is_fused = CACHED in model.backend.fast and are_grouped and not runs_python  # a replay would skip that Python
    return is_fused and not (model.embedding_on_host or model.backend.compiled)


def _graph_passes_its_check(sampler: Sampler) -> bool:
    """A fork's layer may read a length on the host, which a graph would never see change."""
    try:
        distance = distance_from_eager(sampler.forward, sampler.device)
        problem = f"differs from eager decoding by {distance:.1e}" if distance > GRAPH_TOLERANCE else None
    except RuntimeError as error:
        problem = first_line(error)
    if problem:
        logger.warning(
            f"Decoding by a CUDA graph failed its check ({problem}). Going without: same results, less speed."
        )
    return problem is None
