"""What generation remembers between tokens. Latent attention keeps its expanded keys here, like any other."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

SPARE_ROWS = 256  # so that growing, which copies, is rare


@dataclass
class _LayerCache:
    """One layer's keys and values, [rows, kv_heads, width], of which the first `length` rows are filled."""

    keys: Tensor
    values: Tensor
    length: int = 0


class KVCache:
    """Each attention layer's keys and values so far, while generating, and each recurrent layer's state."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, _LayerCache] = {}
        self.states: dict[nn.Module, tuple[Tensor, ...]] = {}  # each has a row for each sequence that is running

    def keep_states(self, rows: list[int]) -> None:
        """The other sequences have ended."""
        for layer, state in self.states.items():
            self.states[layer] = tuple(part[rows] for part in state)

    def update(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Appends the new tokens' keys and values, and returns all of them."""
        if layer not in self.layers:
            self.layers[layer] = _LayerCache(k[:0], v[:0])
        cache = self.layers[layer]
        start = cache.length
        end = start + len(k)
        if end > len(cache.keys):
            cache.keys = _grown(cache.keys[:start], len(k) + SPARE_ROWS)
            cache.values = _grown(cache.values[:start], len(v) + SPARE_ROWS)
        cache.keys[start:end] = k
        cache.values[start:end] = v
        cache.length = end
        return cache.keys[:end], cache.values[:end]


def _grown(x: Tensor, more_rows: int) -> Tensor:
    return torch.cat([x, x.new_empty(more_rows, *x.shape[1:])])
