"""Writing text a token at a time. Each layer remembers its keys and values, so a new token is one new row.

It is the attention seam again: a sequence's segment has its new tokens as queries, and gathers all its keys.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from minitune.batch import Batch, Segments
from minitune.sampling.kv_cache import KVCache


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        """logits: [vocabulary]. It draws on the CPU, so a seed means the same on every device."""
        if self.temperature == 0:
            return int(logits.argmax())
        best, ids = logits.double().cpu().topk(min(self.top_k or len(logits), len(logits)))
        p = ((best - best[0]) / self.temperature).softmax(dim=0)
        p[p.cumsum(dim=0) - p >= self.top_p] = 0  # the likelier tokens already add up to top_p
        return int(ids[torch.multinomial(p, 1, generator=generator)])


@torch.no_grad()
def generate(
    next_logits: Callable[[Batch, KVCache], Tensor],
    prompts: Sequence[Sequence[int]],
    stops: Collection[int],
    sampling: Sampling,
    device: torch.device,
) -> Iterator[tuple[int, int]]:
    """Yields (which prompt, its next token), up to and with a stop token. All the prompts advance together."""
    cache, generators = KVCache(), [torch.Generator().manual_seed(sampling.seed) for _ in prompts]
    unseen = {i: list(prompt) for i, prompt in enumerate(prompts)}
    places: list[list[int]] = [[] for _ in prompts]  # the cache's row for each token of each sequence
    for _ in range(sampling.max_tokens):
        for i, tokens in unseen.items():
            filled = sum(map(len, places))
            places[i] += range(filled, filled + len(tokens))
        batch = _batch(list(unseen.values()), [places[i] for i in unseen], gathers=len(prompts) > 1)
        logits = next_logits(batch.to(device), cache)
        chosen = {i: sampling.choose(row, generators[i]) for i, row in zip(unseen, logits, strict=True)}
        yield from chosen.items()
        if not (unseen := {i: [token] for i, token in chosen.items() if token not in stops}):
            return


def _batch(unseen: list[list[int]], places: list[list[int]], gathers: bool) -> Batch:
    queries, keys = list(map(len, unseen)), list(map(len, places))
    index = torch.tensor([row for rows in places for row in rows]) if gathers else None
    last, nothing = torch.tensor(list(accumulate(queries))) - 1, torch.zeros(0, dtype=torch.long)
    return Batch(
        tokens=torch.tensor([token for tokens in unseen for token in tokens]),
        positions=torch.cat([torch.arange(n_keys - n, n_keys) for n, n_keys in zip(queries, keys, strict=True)]),
        segments=Segments.of(queries, keys, index),
        last_segments=Segments.of([1] * len(keys), keys, index, last),
        rows=last,
        targets=nothing,
        owners=nothing,
        n_examples=len(unseen),
    )
