"""How well a model predicts the supervised tokens of some examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from tqdm import tqdm

from minitune.data.example import Example
from minitune.data.packing import Packing, pack
from minitune.models.decoder import Decoder
from minitune.ops.loss import CHUNK_ROWS

GROUP = 64  # examples packed at once


@dataclass(frozen=True)
class Scores:
    loss: float  # the mean over supervised tokens, as in metrics.jsonl
    perplexity: float
    accuracy: float  # the share of them that were the model's first choice
    tokens: int
    examples: tuple[tuple[str, float], ...] = field(repr=False)  # each one's file:line and mean loss, in order


@torch.no_grad()
def score(model: Decoder, examples: Sequence[Example], micro_tokens: int | str) -> Scores:
    how = Packing(micro_tokens if isinstance(micro_tokens, int) else 2048, model.has_shortcuts, model.has_shortcuts)
    sums = torch.zeros(len(examples), 3, dtype=torch.float64)  # of losses, first choices and tokens
    for start in tqdm(range(0, len(examples), GROUP), desc="scoring", leave=False, disable=None):
        for batch in pack(examples[start : start + GROUP], how):
            on_device = batch.to(model.head.device)
            hidden = model.hidden_states(model.embed(on_device.tokens), on_device)
            chunks = (x.split(CHUNK_ROWS) for x in (hidden, on_device.targets, batch.owners))
            for rows, targets, owners in zip(*chunks, strict=True):
                logits = model.logits(rows).float()
                losses, right = F.cross_entropy(logits, targets, reduction="none"), logits.argmax(dim=1) == targets
                each_row = torch.stack([losses, right, torch.ones_like(losses)], dim=1)
                sums.index_add_(0, start + owners, each_row.cpu().double())
    total, right_total, tokens = sums.sum(dim=0).tolist()
    each = tuple(zip((example.source for example in examples), (sums[:, 0] / sums[:, 2]).tolist(), strict=True))
    return Scores(total / tokens, math.exp(min(total / tokens, 700)), right_total / tokens, int(tokens), each)
