"""An answer's reasoning: where a template takes it, and the tags between which a model writes it.

    Qwen3, R1    <think>R</think>
    gpt-oss      <|channel|>analysis<|message|>R<|end|><|start|>assistant
    Gemma 4      <|channel>thought R <channel|>
    Ministral    [THINK]R[/THINK]

A row has its reasoning between <think> tags, which are only text to a template that has other tags. So it is taken out,
and handed over under the key that the template reads.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from minitune.data.messages import END_THINK, THINK, Message
from minitune.data.templates.tool_calls import FIRST, calling

SWITCHES = ("thinking", "enable_thinking")  # the variables that give a template's prompt for thinking
IN_PARTS = "parts"
KEYS = ("reasoning_content", "reasoning", "thinking", IN_PARTS)
THOUGHT = "sample thought"
ANSWER = "sample answer"
NEARBY = 200  # how many characters at a prompt's end are searched for tags


@dataclass(frozen=True)
class Reasoning:
    """How one template deals with reasoning."""

    key: str | None = None  # one of KEYS, if it has tags of its own
    opening: str = THINK
    closing: str = f"\n{END_THINK}\n\n"
    lead: str = ""  # what comes before an answer's text, such as gpt-oss's <|channel|>final<|message|>

    def split(self, content: str) -> tuple[str, str]:
        """The reasoning and the answer. What a model wrote has the template's own tags in place of <think>."""
        for opening, closing in ((THINK, END_THINK), (self.opening.strip(), self.closing.strip())):
            before, is_closed, answer = content.partition(closing)
            if not is_closed:
                continue
            is_opened = before.lstrip().startswith(opening)  # or else the prompt may have had that tag
            speaks_of_tags = opening.partition(">")[0] in before or before.endswith((" ", "`", '"', "'"))
            if is_opened or not speaks_of_tags:
                return before.lstrip().removeprefix(opening).strip(), self._without_lead(answer.lstrip())
        return "", self._without_lead(content)

    def _without_lead(self, answer: str) -> str:
        """A model may put more before the lead's last marker, as in <|channel|>final <|constrain|>json<|message|>."""
        start, bracket, marker = self.lead.rpartition("<")
        header = (
            re.match(f" ?{re.escape(start.strip())}.{{0,40}}?{re.escape(bracket + marker)}", answer) if start else None
        )
        return answer[header.end() :] if header else answer.removeprefix(self.lead)

    def is_in_round(self, messages: list[Message], i: int) -> bool:
        """Whether answer i has reasoning, or must follow the prompt for it all the same.

        Gemma 4's switch is in the system turn, so it holds for all the calls and answers that follow a question.
        """
        if self.is_in(messages[i]):
            return True
        while self.key and i > 0 and messages[i - 1]["role"] != "user":
            i -= 1
            if self.is_in(messages[i]) and messages[i].get("weight", 1):
                return True
        return False

    def is_in(self, message: Message) -> bool:
        return message["role"] == "assistant" and bool(self.split(message["content"])[0])

    def left_out(self, message: Message) -> Message:
        return message | {"content": self.split(message["content"])[1]} if self.is_in(message) else message

    def handed_over(self, message: Message) -> Message:
        """An assistant's turn as the template takes it."""
        if self.key is None:
            return message
        reasoning, answer = self.split(message["content"])
        message = message | {"content": answer}
        return _under_key(message, reasoning, self.key) if reasoning else message

    def thought_at_end(self, prompt: str) -> str:
        """The opening tag or the empty thought that a prompt ends in, if any."""
        ending = prompt[-NEARBY:]
        match = ending.rstrip().endswith((self.opening.strip(), self.closing.strip())) and self.at_end.search(ending)
        return match[0] if match else ""

    def is_opened_by(self, prompt: str) -> bool:
        return self.thought_at_end(prompt).rstrip() == self.opening.strip()

    def is_closed_by(self, prompt: str) -> bool:
        return self.thought_at_end(prompt).rstrip().endswith(self.closing.strip())

    def without_thought(self, prompt: str) -> str:
        return prompt.removesuffix(self.thought_at_end(prompt))

    def without_empty_thought(self, completion: str) -> str:
        empty = self.empty.match(completion.lstrip())
        return completion.lstrip()[empty.end() :] if empty else completion

    @cached_property
    def empty(self) -> re.Pattern[str]:
        """What a template writes in place of reasoning. DeepSeek-V3.1's writes only </think>."""
        opening = rf"{re.escape(self.opening.strip())}\s*"
        closing = rf"{re.escape(self.closing.strip())}\s*"
        return re.compile(f"(?:{opening}){'' if self.key else '?'}{closing}")

    @cached_property
    def at_end(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self.empty.pattern}|{re.escape(self.opening.strip())}\s*)\Z")


def find_reasoning(written: Callable[[Message], str]) -> Reasoning:
    """`written` gives what the template writes for an answer, after its header, with thinking on."""
    answer = {"role": "assistant", "content": ANSWER}
    for key in KEYS:
        opening, _, rest = written(_under_key(answer, THOUGHT, key)).partition(THOUGHT)
        closing, has_both, _ = rest.partition(ANSWER)
        is_printed_list = key == IN_PARTS and "type" in opening + closing  # by a template that knows nothing of parts
        if not has_both or is_printed_list or not closing.strip():
            continue
        if END_THINK in closing:  # which a row's content has already
            break
        lead = written(answer).partition(ANSWER)[0]
        if lead.strip() and closing.endswith(lead) and closing != lead:
            return Reasoning(key, opening, closing.removesuffix(lead), lead)
        if opening.strip():
            return Reasoning(key, opening, closing)
    return _beside_calls(written)


def _beside_calls(written: Callable[[Message], str]) -> Reasoning:
    """The first of Gemma 4's templates write reasoning only there."""
    turn = calling(FIRST)
    opening, has_thought, rest = written(_under_key(turn, THOUGHT, KEYS[0])).partition(THOUGHT)
    closing = rest.removesuffix(written(turn))
    if has_thought and opening.strip() and closing != rest and closing.strip() not in ("", END_THINK):
        return Reasoning(KEYS[0], opening, closing)
    return Reasoning()


def _under_key(message: Message, reasoning: str, key: str) -> Message:
    if key != IN_PARTS:
        return message | {key: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}]
    if message["content"]:
        parts.append({"type": "text", "text": message["content"]})
    return message | {"content": parts}
