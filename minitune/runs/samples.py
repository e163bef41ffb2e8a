"""`train.samples`: the model's own answers to a few held-out prompts, to compare before and after training."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.example import Example
from minitune.distributed.ranks import Ranks
from minitune.sampling.sampler import Sampling, generate
from minitune.training.objective import Learner

MAX_TOKENS = 24  # few, because under FSDP each one gathers the whole model
MAX_CHARACTERS = 200  # that are shown of a prompt, and of the expected answer


def answer(
    learner: Learner, tokenizer: Tokenizer, examples: Sequence[Example], stops: list[int], ranks: Ranks
) -> list[str]:
    """The model's answer to each example's prompt. One that was cut short ends in dots."""

    def next_logits(*inputs: Any) -> Tensor:
        return ranks.broadcast(learner.next_logits(*inputs))  # every rank goes by the first one's, to keep in step

    learner.eval()
    answers = []
    for example in examples:
        prompt, _ = _prompt_and_answer(example)
        written = generate(next_logits, [prompt], stops, Sampling(MAX_TOKENS), ranks.device)
        tokens = [token for _, token in written]
        text = tokenizer.decode(tokens)
        if tokens[-1] not in stops:
            text += "..."
        answers.append(text)
    return answers


def show(tokenizer: Tokenizer, examples: Sequence[Example], before: list[str], after: list[str]) -> None:
    for example, answer_before, answer_after in zip(examples, before, after, strict=True):
        prompt_tokens, expected_tokens = _prompt_and_answer(example)
        prompt = tokenizer.decode(prompt_tokens)
        if len(prompt) > MAX_CHARACTERS:
            prompt = "..." + prompt[-MAX_CHARACTERS:]
        expected = tokenizer.decode(expected_tokens)[:MAX_CHARACTERS]

        print(example.source)
        _print_line("prompt", prompt)
        _print_line("before", answer_before)
        _print_line("after", answer_after)
        _print_line("expected", expected)


def _print_line(label: str, text: str) -> None:
    one_line = text.replace("\n", "\\n")
    print(f"  {label:<9}{one_line}")


def _prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the first supervised span, and that span."""
    start = int(example.supervised.argmax())
    end = start
    while end < len(example) and example.supervised[end]:
        end += 1
    return example.tokens[:start].tolist(), example.tokens[start:end].tolist()
