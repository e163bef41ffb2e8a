"""An answer as a model must write it after its prompt, where the two disagree about reasoning.

A template writes a past answer in one way, and prompts for a new one in another:

    its prompt ends in      the answer has reasoning                   the answer has none
    the header              the reasoning is put back                  as written
    <think>                 it goes on from that tag                   it closes that tag first
    </think>                the prompt for thinking is used instead    as written
"""

import re

from minitune.data.chats.messages import END_THINK, THINK

SWITCHES = ("thinking", "enable_thinking")  # the variables that give a template's prompt for thinking
NO_REASONING = rf"(?:{THINK}\s*)?{END_THINK}\s*"  # what a template writes for an answer that has none
NEARBY = 200  # how many characters around an answer's start are searched for tags


def after_reasoning(content: str) -> str:
    return content.rpartition(END_THINK)[2]


def has_reasoning(content: str) -> bool:
    return bool(content.rpartition(END_THINK)[0].strip().removeprefix(THINK))


def opens_reasoning(prompt: str) -> bool:
    return prompt[-NEARBY:].rstrip().endswith(THINK)


def closes_reasoning(prompt: str) -> bool:
    return prompt[-NEARBY:].rstrip().endswith(END_THINK)


def reasons_twice(text: str, start: int) -> bool:
    """Whether the answer at `start` opens its reasoning right after the template has closed it."""
    answer = text[start : start + NEARBY].lstrip()
    if closes_reasoning(text[max(0, start - NEARBY) : start]):
        return answer.startswith(THINK)
    return re.match(NO_REASONING + THINK, answer) is not None


def reopened(prompt: str) -> str:
    """A prompt that closes the reasoning, made to open it instead."""
    return prompt[:-NEARBY] + re.sub(NO_REASONING + r"\Z", THINK, prompt[-NEARBY:])


def without_empty_reasoning(written: str) -> str:
    empty = re.match(rf"\s*{NO_REASONING}", written)
    return written[empty.end() :] if empty else written


def continuing(prompt: str, answer: str) -> str:
    """The answer, less the tags that the prompt has written for it, and with the one that the prompt leaves to it."""
    if closes_reasoning(prompt):
        return without_empty_reasoning(answer)
    if not opens_reasoning(prompt):
        return answer
    if answer.lstrip().startswith(THINK):
        return answer.lstrip().removeprefix(THINK).lstrip()
    return answer if END_THINK in answer else f"{END_THINK}\n\n{answer.lstrip()}"
