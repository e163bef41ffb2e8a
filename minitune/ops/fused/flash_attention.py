"""Every segment's attention in one launch, by PyTorch's variable-length flash attention."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from minitune.batch import Segments

EVERY_KEY = -1
WIDEST = 256  # head. Gemma 4 has some layers with wider ones, and those take the plain code.


def flash_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None) -> Tensor:
    return _varlen_attn()(
        q,
        k,
        v,
        segments.query_offsets,
        segments.key_offsets,
        max(segments.query_lengths),
        max(segments.key_lengths),
        scale=scale,
        window_size=(keys_to_the_left(segments, window), 0),  # and none to the right: the default is not causal
    )


def keys_to_the_left(segments: Segments, window: int | None) -> int:
    return window - 1 if window and window < max(segments.key_lengths) else EVERY_KEY


@cache
def _varlen_attn() -> Callable[..., Any]:
    """torch 2.11 takes grouped heads as they come. Later versions must be told."""
    from torch.nn.attention.varlen import varlen_attn

    must_be_told = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if must_be_told else varlen_attn
