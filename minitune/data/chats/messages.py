"""A chat as templates take it. `turns.py` makes one from the many ways in which people write it.

A message is {role, content}, and its content is always text. Reasoning is in that text, between <think> tags, which
is where most templates look for it (for the others, see templates/channel.py). A message may also have:

    tool_calls           [{id, type, function: {name, arguments}}], with the arguments as an object
    name, tool_call_id   as the row gave them
    weight               0, on an assistant's turn that is only context
    content_value        the object or list that a tool returned. `content` is then its JSON.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from minitune.data.files.json_files import too_deep
from minitune.errors import UserError

Message = dict[str, Any]
THINK = "<think>"
END_THINK = "</think>"


@dataclass
class Chat:
    """A conversation, and the tools that the assistant may call in it."""

    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own, for the template

    @property
    def answers(self) -> list[int]:
        """The indices of the turns to learn: the assistant's, but for those with a weight of 0."""
        indices = []
        for index, message in enumerate(self.messages):
            if message["role"] == "assistant" and message.get("weight", 1):
                indices.append(index)
        return indices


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
    if not reasoning:
        return answer
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}"


def with_string_arguments(message: Message) -> Message:
    """A turn of calls as DeepSeek's templates take it, which is also only beside a null content."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        function = call["function"] | {"arguments": arguments}
        calls.append(call | {"function": function})
    return message | {"content": message["content"] or None, "tool_calls": calls}


def parse_if_text(value: Any, where: str) -> Any:
    """A CSV's cells, and many data sets' tools and arguments, hold JSON as a string."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False).encode()  # half a character would fail later, in the tokenizer
    except (ValueError, RecursionError):
        raise UserError(f"{where} is text, and not valid JSON: {value[:40]!r}. Write it as JSON.") from None
    if isinstance(parsed, dict | list) and too_deep(parsed):
        raise UserError(f"{where} nests too deeply. Flatten it.")
    return parsed
