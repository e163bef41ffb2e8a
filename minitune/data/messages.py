"""What every row becomes, whatever its format: a chat, or a text that goes through no template.

A message is {role, content}, and its content is always text. Reasoning is in that text, between <think> tags.
An image is in it too, as a mark: its name, and then its file's hash, between two characters that are in no real text.
A message may also have:

    tool_calls           [{id, type, function: {name, arguments}}], with the arguments as an object
    name, tool_call_id   as the row gave them
    weight               0, on an assistant's turn that is only context
    content_value        the object or list that a tool returned. `content` is then its JSON.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Self

Message = dict[str, Any]
THINK = "<think>"
END_THINK = "</think>"
IMAGE_MARK = re.compile("\ufdd2([^\ufdd2\ufdd3]*)\ufdd3")
IMAGE_MARKER = "<image>"  # how people write one


@dataclass
class Chat:
    """Turns, and the tools that the assistant may call in them."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own, for the template

    @property
    def answers(self) -> list[int]:
        """The indices of the turns to learn: the assistant's, but for those with a weight of 0."""
        return [i for i, turn in enumerate(self.messages) if turn["role"] == "assistant" and turn.get("weight", 1)]

    @property
    def contents(self) -> list[str]:
        return [turn["content"] for turn in self.messages]

    def before(self, index: int) -> Self:
        return type(self)(self.messages[:index], self.tools, self.variables)


@dataclass
class Text:
    """Text that goes to the tokenizer as it is. With no prompt, it is plain text."""

    prompt: str
    answer: str
    starts: bool = True  # false for the later parts of a text file,
    ends: bool = True  # and for the earlier ones


@dataclass
class Row:
    """All that a row of the data says. Each objective and command takes from it what it needs."""

    conversations: list[Chat | Text]  # one, or a pair's two: the chosen, and then the rejected
    columns: dict[str, Any] = field(default_factory=dict)  # its cells, for scorers
    expected: str | None = None  # the right answer to its last prompt, if that is given apart from the conversation
    n_calls: int = 0  # of tools, in `expected`
    prompt_is_text: bool = False  # it was text in a column `prompt`, which TRL's rewards expect to get as text
    context: str | None = None  # distill.context with its columns filled, if it has any

    def as_json(self) -> str:
        return json.dumps(vars(self) | {"conversations": list(map(vars, self.conversations))}, default=str)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        stored = json.loads(text)
        conversations = [Chat(**one) if "messages" in one else Text(**one) for one in stored.pop("conversations")]
        return cls(conversations, **stored)


def image_mark(name: str) -> str:
    return f"\ufdd2{name}\ufdd3"


def as_context(messages: list[Message]) -> list[Message]:
    """The assistant's turns in a prompt are not learned."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def as_text(value: Any) -> str:
    """A null is empty, and a number or an object is written as JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def without_spaces(text: str) -> str:
    return "".join(text.split())


def without_think_tags(reasoning: str) -> str:
    return reasoning.strip().removeprefix(THINK).removesuffix(END_THINK).strip()


def with_reasoning(reasoning: str, answer: str) -> str:
    reasoning = without_think_tags(reasoning)
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}" if reasoning else answer
