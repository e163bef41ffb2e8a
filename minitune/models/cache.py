"""What a layer may ask of `context.kv_cache`. The cache itself is minitune/sampling/kv_cache.py."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn


class Cache(Protocol):
    """What generating remembers of earlier tokens, as one pass sees it."""

    @property
    def is_decoding(self) -> bool:
        """Each segment is one new token. Otherwise each is a piece of a prompt, and perhaps not its first."""

    @property
    def is_long(self) -> bool:
        """The pass's texts are longer than the spec's `long_after`."""

    def update(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    # A recurrent layer reads each segment's state before it runs, and writes it after.

    def read_state(self, layer: nn.Module, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def write_state(self, layer: nn.Module, name: str, state: Tensor) -> None: ...
