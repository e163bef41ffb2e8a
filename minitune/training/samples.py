"""`train.samples`: the model's own answers to a few held-out prompts, to compare before and after training."""

from collections.abc import Sequence

import numpy as np
import torch

from minitune.data.examples import Example
from minitune.data.packing import Packing, collate
from minitune.data.tokenizer import Tokenizer
from minitune.ranks import Ranks
from minitune.training.objective import Learner

MAX_NEW_TOKENS = 24  # there is no cache of keys, so every new token costs a whole pass


def _split(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the first supervised span, and that span."""
    start = int(example.supervised.argmax())
    length = int(np.append(example.supervised[start:], False).argmin())
    return example.tokens[:start].tolist(), example.tokens[start : start + length].tolist()


@torch.no_grad()
def answer(learner: Learner, tokenizer: Tokenizer, examples: Sequence[Example], ranks: Ranks) -> list[str]:
    """Greedy: the likeliest token, again and again. Every rank takes the first one's, to keep in step."""
    learner.eval()
    prompts, answers = [_split(e)[0] for e in examples], [_split(e)[1] for e in examples]
    stops = {tokenizer.eos} | {ids[-1] for ids in answers if tokenizer.decode(ids[-1:]) in tokenizer.added}
    written: list[list[int]] = [[] for _ in examples]
    while going := [i for i, ids in enumerate(written) if len(ids) < MAX_NEW_TOKENS and not stops & set(ids[-1:])]:
        batch = collate({i: _asking_for_next(prompts[i] + written[i]) for i in going}, Packing()).to(ranks.device)
        for i, token in zip(going, ranks.from_first(learner.next_tokens(batch)).tolist(), strict=True):
            written[i].append(token)
    return [tokenizer.decode(ids) + ("" if ids[-1] in stops else "...") for ids in written]


def _asking_for_next(tokens: list[int]) -> Example:
    """The tokens, then a stand-in for the next one, which alone is supervised."""
    return Example(np.array([*tokens, 0], dtype=np.int32), np.arange(len(tokens) + 1) == len(tokens))


def show(tokenizer: Tokenizer, examples: Sequence[Example], before: list[str], after: list[str]) -> None:
    for example, old, new in zip(examples, before, after, strict=True):
        prompt, expected = map(tokenizer.decode, _split(example))
        prompt = prompt if len(prompt) <= 200 else f"...{prompt[-200:]}"
        print(example.source)
        for label, text in (("prompt", prompt), ("before", old), ("after", new), ("expected", expected[:200])):
            print(f"  {label:<9}" + text.replace("\n", "\\n"))
