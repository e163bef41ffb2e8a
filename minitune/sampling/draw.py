"""From logits to a token, for a batch of sequences, on the device, and with no sort.

Add Gumbel noise to each log-probability, and the largest sum is a fair draw. The noise comes from the host, where each
sequence has a generator of its own, so a seed means the same in any batch and on any device. To need little of it, a
block of the vocabulary is drawn first, and then a token in that block.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minitune.device import to_device
from minitune.errors import UserError

BLOCK = 256  # tokens
DIGIT_BITS = 10  # of a probability, that one round of the search for top-p's cut settles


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


def random_streams(prompts: Sequence[Sequence[int]], seed: int) -> Iterator[np.random.Generator]:
    """Each follows from the seed, the prompt's tokens and how often those came before, and from no other prompt."""
    seen: Counter[bytes] = Counter()
    for prompt in prompts:
        digest = hashlib.sha256(np.asarray(prompt, dtype="<i8").tobytes()).digest()
        yield np.random.default_rng([seed, seen[digest], int.from_bytes(digest)])
        seen[digest] += 1


def draw(logits: Tensor, sampling: Sampling, streams: Sequence[np.random.Generator]) -> tuple[list[int], list[float]]:
    """A token for each row, and its log-probability: at the temperature, but before top-k and top-p."""
    logits = logits.float()
    if sampling.temperature == 0:
        log_probabilities = logits.log_softmax(dim=1)
        tokens = logits.argmax(dim=1, keepdim=True)
    else:
        temperature = min(max(sampling.temperature, 1e-30), 1e30)  # within fp32
        log_probabilities = ((logits - logits.amax(dim=1, keepdim=True)) / temperature).log_softmax(dim=1)
        probabilities = log_probabilities.exp()
        if sampling.top_k:
            kth_largest = logits.topk(min(sampling.top_k, logits.shape[1]), dim=1).values[:, -1:]
            probabilities = probabilities * (logits >= kth_largest)
        if sampling.top_p < 1:
            probabilities = probabilities * (probabilities >= _top_p_cut(probabilities, sampling.top_p))
        tokens = _gumbel_draw(probabilities, streams)

    # The step's one wait for the device. fp32 holds any id below 2^24 exactly.
    both = torch.cat([tokens.float(), log_probabilities.gather(1, tokens)], dim=1).tolist()
    return [int(token) for token, _ in both], [log_probability for _, log_probability in both]


def _gumbel_draw(probabilities: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """[sequences, 1]. The probabilities need not add up to 1."""
    n_sequences, vocab = probabilities.shape
    blocks = F.pad(probabilities, (0, -vocab % BLOCK)).view(n_sequences, -1, BLOCK)
    noise = np.stack([stream.gumbel(size=blocks.shape[1] + BLOCK) for stream in streams]).astype(np.float32)
    noise_on_device = to_device(torch.from_numpy(noise), probabilities.device)

    block = (blocks.sum(dim=2).log() + noise_on_device[:, BLOCK:]).argmax(dim=1, keepdim=True)
    in_block = blocks.take_along_dim(block[..., None], dim=1)[:, 0]
    return block * BLOCK + (in_block.log() + noise_on_device[:, :BLOCK]).argmax(dim=1, keepdim=True)


def _top_p_cut(probabilities: Tensor, top_p: float) -> Tensor:
    """The largest probability such that the tokens from it up make `top_p` of the whole. [sequences, 1].

    Positive floats are ordered as their bits are, and those up to 1 have 30. So the cut is found ten bits at a time,
    from a histogram of the probabilities by those bits.
    """
    bits = probabilities.view(torch.int32)
    needed = top_p * probabilities.sum(dim=1, keepdim=True)
    n_digits = 2**DIGIT_BITS
    cut = bits.new_zeros(len(bits), 1)
    for shift in (2 * DIGIT_BITS, DIGIT_BITS, 0):
        digits = ((bits - cut) >> shift).clamp(-1, n_digits - 1)  # -1 for those that are known to be left out
        histogram = probabilities.new_zeros(len(bits), 1 + n_digits).scatter_add_(1, digits.long() + 1, probabilities)
        mass_from_digit_up = histogram[:, 2:].flip(1).cumsum(dim=1)
        is_enough = (mass_from_digit_up >= needed) & (mass_from_digit_up > 0)
        cut += is_enough.sum(dim=1, keepdim=True, dtype=torch.int32) << shift
    return cut.view(torch.float32)
