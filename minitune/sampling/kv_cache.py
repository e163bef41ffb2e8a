"""What generation remembers between tokens. Latent attention keeps its expanded keys here, like any other."""

import torch
from torch import Tensor, nn


class KVCache:
    """Each attention layer's keys and values so far, while generating."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, tuple[int, list[Tensor]]] = {}

    def extend(self, layer: nn.Module, *new: Tensor) -> list[Tensor]:
        filled, stores = self.layers.get(layer, (0, [x[:0] for x in new]))
        if (end := filled + len(new[0])) > len(stores[0]):  # with room to spare, so that growing is rare
            stores = [torch.cat([x[:filled], x.new_empty(end - filled + 256, *x.shape[1:])]) for x in stores]
        for store, x in zip(stores, new, strict=True):
            store[filled:end] = x
        self.layers[layer] = end, stores
        return [store[:end] for store in stores]
