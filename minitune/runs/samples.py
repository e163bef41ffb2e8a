"""`train.samples`: the model's own answers to a few held-out prompts, to compare before and after training."""

from collections.abc import Sequence

import numpy as np

from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.example import Example
from minitune.distributed.ranks import Ranks
from minitune.sampling.sampler import Sampling, generate
from minitune.training.objective import Learner

MAX_TOKENS = 24  # few, because under FSDP each one gathers the whole model


def _split(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the first supervised span, and that span."""
    start = int(example.supervised.argmax())
    length = int(np.append(example.supervised[start:], False).argmin())
    return example.tokens[:start].tolist(), example.tokens[start : start + length].tolist()


def answer(
    learner: Learner, tokenizer: Tokenizer, examples: Sequence[Example], stops: list[int], ranks: Ranks
) -> list[str]:
    """Every rank goes by the first one's logits, to keep in step."""
    learner.eval()
    answers = []
    for example in examples:
        written = generate(
            lambda *inputs: ranks.broadcast(learner.next_logits(*inputs)),
            [_split(example)[0]],
            stops,
            Sampling(MAX_TOKENS),
            ranks.device,
        )
        ids = [token for _, token in written]
        answers.append(tokenizer.decode(ids) + ("" if ids[-1] in stops else "..."))
    return answers


def show(tokenizer: Tokenizer, examples: Sequence[Example], before: list[str], after: list[str]) -> None:
    for example, old, new in zip(examples, before, after, strict=True):
        prompt, expected = map(tokenizer.decode, _split(example))
        prompt = prompt if len(prompt) <= 200 else f"...{prompt[-200:]}"
        print(example.source)
        for label, text in (("prompt", prompt), ("before", old), ("after", new), ("expected", expected[:200])):
            print(f"  {label:<9}" + text.replace("\n", "\\n"))
