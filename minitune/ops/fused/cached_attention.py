"""The choice among the ways to read the KV cache in place: a Triton kernel on a GPU, and a cascade on a CPU."""

import importlib

from torch import Tensor

from minitune.batch import Segments
from minitune.ops.backend import CACHED, CASCADE, Backend
from minitune.ops.cached_segments import CachedSegments
from minitune.ops.fused.cascade_attention import cascade_attention


def can_read_in_place(k: Tensor, v: Tensor, segments: Segments, backend: Backend) -> bool:
    if not isinstance(segments, CachedSegments) or k.shape != v.shape:
        return False
    return CACHED in backend.fast or (CASCADE in backend.fast and bool(segments.blocks))


def attend_in_place(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    scale: float,
    backend: Backend,
    window: int | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """As `attention`."""
    assert isinstance(segments, CachedSegments)
    if CACHED not in backend.fast:
        return cascade_attention(q, k, v, segments, scale, window, slopes, sinks)
    kernel = importlib.import_module(f"minitune.kernels.{CACHED}").cached_attention
    out: Tensor = kernel(q, k, v, segments.table, segments.slots, segments.positions, scale, window, slopes, sinks)
    return out
