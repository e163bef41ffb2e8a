"""What a model wrote -> its reasoning, its answer and its tool calls. Whatever reads a model's output calls this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minitune.data.encoder import Encoder
from minitune.data.messages import THINK, Message, with_reasoning
from minitune.data.templates.reasoning import Reasoning
from minitune.data.tokenizer.vocabulary import any_of
from minitune.scorers.calls import Call, Tools, calls_in

THINK_TAGS = Reasoning()
PROMPT_END = 16  # tokens, which show whether the prompt has opened a thought


@dataclass(frozen=True)
class Reply:
    """One assistant turn."""

    content: str  # all of it as a row would have it, with any reasoning between <think> tags
    reasoning: str
    answer: str  # what follows that, with any calls as they were written. Reasoning that was cut off has none.
    calls: list[Call]

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": call._asdict()} for call in self.calls]

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        return message | {"tool_calls": self.tool_calls} if self.calls else message


def parse_reply(text: str, tags: Reasoning = THINK_TAGS, tools: Tools = None) -> Reply:
    """`tags` are the template's own for reasoning, and `tools` give the types of a call's arguments."""
    for opening, closing in ((THINK, THINK_TAGS.closing), (tags.opening.strip(), tags.closing)):
        if text.lstrip().startswith(opening) and closing.strip() not in text:
            reasoning = text.lstrip().removeprefix(opening).strip()
            return Reply(text if opening == THINK else f"{THINK}\n{reasoning}", reasoning, "", [])
    reasoning, answer = tags.split(text)
    content = with_reasoning(reasoning, answer) if tags.key else text
    return Reply(content, reasoning, answer.strip(), calls_in(answer, tools))


def read_reply(
    prompt: list[int], ids: Sequence[int], stops: Sequence[int], encoder: Encoder, tools: Tools, expected: str = ""
) -> Reply:
    """From the tokens that followed a prompt.

    Special tokens are left out, as TRL leaves them out, unless they mark reasoning or calls, or are `expected`.
    """
    tokenizer = encoder.tokenizer
    tags = encoder.template.reasoning if encoder.template else THINK_TAGS
    text = tokenizer.decode_after(prompt, [token for token in ids if token not in stops])
    if tags.is_opened_by(tokenizer.decode(prompt[-PROMPT_END:])):
        text = f"{tags.opening.strip()}\n{text}"
    reply = parse_reply(text, tags, tools)
    if reply.calls:
        return reply

    written = {tokenizer.decode([token]) for token in tokenizer.special.intersection(ids)}
    kept = THINK_TAGS.opening + THINK_TAGS.closing + expected
    stray = re.compile(any_of(token for token in written if token not in kept))
    return Reply(stray.sub("", reply.content), reply.reasoning, stray.sub("", reply.answer), [])
