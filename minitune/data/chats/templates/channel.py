"""Some templates take reasoning apart from the answer, and write it between tags of their own: a channel.

    gpt-oss      {"thinking": R}     <|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final...
    Gemma 4      {"reasoning": R}    <|channel>thought R <channel|>
    Ministral    a part of content   [THINK]R[/THINK]

To such a template, <think> is text like any other. So a row's reasoning is taken out of its tags, and handed over in
the template's way. That way is found by trying each one on a sample.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from os.path import commonprefix

from minitune.data.chats.messages import END_THINK, THINK, Chat, Message
from minitune.data.chats.templates.reasoning import NEARBY, SWITCHES
from minitune.data.chats.templates.samples import (
    ANSWER,
    ASSISTANT_TURN,
    QUESTION,
    THOUGHT,
    USER_TURN,
    TrySample,
    calling,
)

REASONING = "channel_reasoning"  # where a message keeps its reasoning until it is rendered
IN_PARTS = "parts"
KEYS = ("reasoning_content", "reasoning", "thinking", IN_PARTS)


@dataclass(frozen=True)
class Channel:
    """How one template takes reasoning, and what it writes around it."""

    key: str  # one of KEYS
    opening: str  # between the answer's header and the reasoning
    closing: str  # between the reasoning and the answer
    lead: str  # between the header and an answer that has no reasoning
    takes_text_beside_calls: bool  # gpt-oss writes that text as reasoning
    end_tag: str  # the first marker in `closing`, or "" if it has none
    own_tags: frozenset[str]  # the markers that only a turn with reasoning has, such as [THINK]

    def taken_apart(self, chat: Chat) -> Chat:
        """Each answer has its reasoning under REASONING, and no longer in its content."""
        messages = []
        for message in chat.messages:
            if message["role"] == "assistant":
                reasoning, answer = self._split(message["content"])
                message = message | {"content": answer}
                if reasoning:
                    message[REASONING] = reasoning
            messages.append(message)
        return replace(chat, messages=messages)

    def _split(self, content: str) -> tuple[str, str]:
        """The reasoning and the answer. What a model wrote has the channel's own tags in place of <think>."""
        spellings = [(THINK, END_THINK)]
        if self.end_tag:
            spellings.append((self.opening.strip(), self.closing.strip()))
        for opening, closing in spellings:
            before, is_closed, answer = content.partition(closing)
            is_opened = before.lstrip().startswith(opening)  # or else the prompt may have had that tag
            has_other_tags = any(tag in before for tag in (opening, *self.own_tags))
            speaks_of_tags = has_other_tags or before.endswith((" ", "`", '"', "'"))
            if is_closed and (is_opened or not speaks_of_tags):
                return before.lstrip().removeprefix(opening).strip(), answer.lstrip()
        return "", content.removeprefix(self.lead) if self.end_tag else content

    def handed_over(self, message: Message) -> Message:
        """The message as the template takes it."""
        if REASONING not in message:
            return message
        message = dict(message)
        reasoning = message.pop(REASONING)
        return _with_reasoning(message, reasoning, self.key)

    def is_opened_by(self, prompt: str) -> bool:
        return prompt[-NEARBY:].rstrip().endswith(self.opening.strip())

    def is_closed_by(self, prompt: str) -> bool:
        """Whether the prompt ends in an empty thought."""
        empty = re.escape(self.opening.strip()) + r"\s*" + re.escape(self.closing.strip()) + r"\s*\Z"
        return re.search(empty, prompt[-NEARBY:]) is not None


def find_channel(sample: TrySample, header: str, find_markers: Callable[[str], list[str]]) -> Channel | None:
    """None if the template has no way of its own, or if that way is <think>, which a row's content has already."""
    thinking = dict.fromkeys(SWITCHES, True)
    after_question = sample([USER_TURN], **thinking).partition(QUESTION)[2]

    def after_header(text: str) -> str:
        text = text.partition(QUESTION)[2]
        if header and header in text:
            return text.partition(header)[2]
        return text.removeprefix(commonprefix([text, after_question]))

    for key in KEYS:
        turn = after_header(sample([USER_TURN, _with_reasoning(ASSISTANT_TURN, THOUGHT, key)], **thinking))
        opening, _, rest = turn.partition(THOUGHT)
        closing, has_both, _ = rest.partition(ANSWER)
        is_printed_list = key == IN_PARTS and "type" in closing  # by a template that knows nothing of parts
        if not has_both or is_printed_list or not opening.strip() or not closing.strip():
            continue
        if END_THINK in closing:
            return None

        plain = sample([USER_TURN, ASSISTANT_TURN], **thinking)
        lead = after_header(plain).partition(ANSWER)[0]
        end_tag = next(iter(find_markers(closing)), "")
        own_tags = frozenset(find_markers(opening + closing)) - set(find_markers(plain.partition(QUESTION)[2]))

        call = calling("x")
        as_reasoning = sample([USER_TURN, _with_reasoning(call, THOUGHT, key)], **thinking)
        as_text = sample([USER_TURN, call | {"content": THOUGHT}], **thinking)
        takes_text = THOUGHT in as_text and as_text == as_reasoning
        return Channel(key, opening, closing, lead, takes_text, end_tag, own_tags)
    return None


def _with_reasoning(message: Message, reasoning: str, key: str) -> Message:
    if key != IN_PARTS:
        return message | {key: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}]
    if message["content"]:
        parts.append({"type": "text", "text": message["content"]})
    return message | {"content": parts}
