"""Our own model's predictions, with only a weight or two in memory: each is merged when the forward pass reads it."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from minitune.batch import Example
from minitune.data.packing import Packing, pack
from minitune.export.merge import Merger
from minitune.io.progress import ProgressBar
from minitune.models.decoder import Decoder
from minitune.ops.backend import Backend


class OnDemand(nn.Module):
    """Stands in for a weight. PyTorch calls a parametrization whenever its weight is read."""

    def __init__(self, read: Callable[[str], Tensor], name: str) -> None:
        super().__init__()
        self.read = read
        self.name = name

    def forward(self, empty_weight: Tensor) -> Tensor:
        return self.read(self.name)


@torch.no_grad()
def log_probabilities(merger: Merger, examples: list[Example]) -> list[Tensor]:
    """For each example, [its supervised tokens, vocab]: what the reference code predicts there, in fp32."""
    model = Decoder(merger.source.spec, torch.float32, Backend(plain=True)).eval()
    model.images = merger.model.images
    read = lru_cache(maxsize=1)(merger.merged)  # a layer may look at its weight twice
    for name in merger.slots:
        module, _, attribute = name.rpartition(".")
        register_parametrization(model.get_submodule(module), attribute, OnDemand(read, name), unsafe=True)

    (batch,) = pack(examples, Packing())
    with ProgressBar("checking", len(model.blocks), unit="layer") as bar:
        for block in model.blocks:
            block.register_forward_hook(lambda *_: bar.update())
        logits = model.logits(model.hidden_states(model.embed(batch.tokens), batch))
    return [logits[batch.owners == i].log_softmax(dim=1) for i in range(len(examples))]
