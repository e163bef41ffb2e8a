"""Which form of attention runs, once each segment's keys lie end to end. minitune/ops/attention.py is the plain one."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from minitune.batch import Segments
from minitune.ops.backend import FLASH, TILED, Backend
from minitune.ops.fused.chunked_attention import attend_in_chunks, is_long
from minitune.ops.fused.flash_attention import WIDEST, flash_attention
from minitune.ops.fused.tiled_attention import TiledAttention
from minitune.ops.sinks import attention_with_sinks


def attend_fastest(
    plain: Callable[..., Tensor],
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
    if sinks is not None:  # these have plain code of their own
        return attention_with_sinks(q, k, v, sinks, segments, scale, backend, window)
    if TILED in backend.fast:  # for CPUs in bf16
        return TiledAttention.apply(q, k, v, segments, scale, window, slopes)

    # In DeepSeek's models, values are narrower than keys, and PyTorch's fast kernels take one width.
    value_width = v.shape[2]
    if value_width < k.shape[2]:
        v = F.pad(v, (0, k.shape[2] - value_width))
    if FLASH in backend.fast and slopes is None and k.shape[2] <= WIDEST:  # for GPUs
        out = flash_attention(q, k, v, segments, scale, window)
    elif is_long(segments) and "attention" not in backend.edited:  # the plain code, on a few queries at a time
        out = attend_in_chunks(plain, q, k, v, segments, scale, window, slopes)
    else:
        out = plain(q, k, v, segments, scale, window, slopes)
    return out if value_width == out.shape[2] else out[..., :value_width]
