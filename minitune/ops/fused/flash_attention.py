"""Every segment's attention in one launch, by PyTorch's variable-length flash attention."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from minitune.batch import Segments

EVERY_KEY = -1


def flash_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None) -> Tensor:
    most_queries = max(segments.query_lengths)
    most_keys = max(segments.key_lengths)
    keys_to_the_left = window - 1 if window and window < most_keys else EVERY_KEY
    return _varlen_attn()(
        q,
        k,
        v,
        segments.query_offsets,
        segments.key_offsets,
        most_queries,
        most_keys,
        scale=scale,
        window_size=(keys_to_the_left, 0),  # and none to the right: the default is not causal
    )


@cache
def _varlen_attn() -> Callable[..., Any]:
    """torch 2.11 takes grouped heads as they come. Later versions must be told."""
    from torch.nn.attention.varlen import varlen_attn

    must_be_told = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return partial(varlen_attn, enable_gqa=True) if must_be_told else varlen_attn
