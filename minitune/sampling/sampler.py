"""Writing text a token at a time. Each layer remembers its keys and values, so a new token is one new row.

It is the attention seam again: a sequence's segment has its new tokens as queries, and gathers all its keys.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from minitune.batch import Batch, Segments
from minitune.errors import UserError
from minitune.sampling.kv_cache import KVCache


@dataclass(frozen=True)
class Sampling:
    """How long an answer may be, and how each of its tokens is drawn."""

    max_tokens: int = 256
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "max_tokens": (self.max_tokens >= 1, "from 1 up"),
            "temperature": (0 <= self.temperature < math.inf, "from 0 up"),
            "top_k": (self.top_k is None or self.top_k >= 1, "from 1 up"),
            "top_p": (0 < self.top_p <= 1, "above 0, up to 1"),
            "seed": (0 <= self.seed < 2**32, "from 0 to 4294967295"),
        }
        for name, (holds, words) in rules.items():
            if not holds:
                raise UserError(f"{name} is {getattr(self, name)}. Set it to a number {words}.")
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            raise UserError(
                "top_k and top_p limit sampling, and at a temperature of 0 there is none. "
                "Set a temperature, such as 0.7."
            )

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        """logits: [vocabulary]. It draws on the CPU, so a seed means the same on every device."""
        if self.temperature == 0:
            return int(logits.argmax())
        top_k = min(self.top_k or len(logits), len(logits))
        top_logits, ids = logits.cpu().double().topk(top_k)
        probabilities = ((top_logits - top_logits[0]) / self.temperature).softmax(dim=0)
        mass_of_likelier = probabilities.cumsum(dim=0) - probabilities
        probabilities[mass_of_likelier >= self.top_p] = 0
        return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


@torch.no_grad()
def generate(
    next_logits: Callable[[Batch, KVCache], Tensor],
    prompts: Sequence[Sequence[int]],
    stop_tokens: Collection[int],
    sampling: Sampling,
    device: torch.device,
    long_after: int | None = None,
) -> Iterator[tuple[int, int]]:
    """Yields (which prompt, its next token), up to and with a stop token. All the prompts advance together.

    A sequence that grows past the spec's `long_after` is computed anew, since its cached keys are then wrong.
    """
    kv_cache = KVCache()
    generators = [torch.Generator().manual_seed(sampling.seed) for _ in prompts]
    cache_rows: list[list[int]] = [[] for _ in prompts]  # the cache's row for each token of each sequence
    cache_length = 0
    running = {sequence: list(prompt) for sequence, prompt in enumerate(prompts)}  # each one's tokens so far

    for _ in range(sampling.max_tokens):
        # Run the model on the new tokens, which take the cache's next rows.
        new_tokens = []
        for sequence, tokens in running.items():
            if len(cache_rows[sequence]) == long_after:
                cache_rows[sequence] = []
            new_tokens.append(tokens[len(cache_rows[sequence]) :])
            cache_rows[sequence] += range(cache_length, cache_length + len(new_tokens[-1]))
            cache_length += len(new_tokens[-1])
        key_rows = [cache_rows[sequence] for sequence in running]
        batch = _batch(new_tokens, key_rows, gathers=len(key_rows[0]) < cache_length)
        logits = next_logits(batch.to(device), kv_cache)
        if not (kv_cache.layers or kv_cache.states):
            raise UserError("this model cannot generate. Pass its keys and values through context.update_kv_cache.")

        # Draw each sequence's next token.
        sampled = {}
        for sequence, sequence_logits in zip(running, logits, strict=True):
            sampled[sequence] = sampling.choose(sequence_logits, generators[sequence])
            running[sequence].append(sampled[sequence])
        yield from sampled.items()

        running = {sequence: tokens for sequence, tokens in running.items() if tokens[-1] not in stop_tokens}
        if not running:
            return
        if len(running) < len(sampled):
            kv_cache.keep_states([row for row, sequence in enumerate(sampled) if sequence in running])


def _batch(new_tokens: list[list[int]], key_rows: list[list[int]], gathers: bool) -> Batch:
    query_lengths = [len(tokens) for tokens in new_tokens]
    key_lengths = [len(rows) for rows in key_rows]
    key_index = torch.tensor([row for rows in key_rows for row in rows]) if gathers else None
    positions = [torch.arange(n_keys - n, n_keys) for n, n_keys in zip(query_lengths, key_lengths, strict=True)]
    last_rows = torch.tensor(list(accumulate(query_lengths))) - 1
    nothing = torch.zeros(0, dtype=torch.long)
    return Batch(
        tokens=torch.tensor([token for tokens in new_tokens for token in tokens]),
        positions=torch.cat(positions),
        segments=Segments.of(query_lengths, key_lengths, key_index),
        last_block_segments=Segments.of([1] * len(key_lengths), key_lengths, key_index, last_rows),
        rows=last_rows,
        targets=nothing,
        owners=nothing,
        n_examples=len(new_tokens),
    )
