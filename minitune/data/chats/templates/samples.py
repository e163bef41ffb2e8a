"""A template declares nothing about itself, so it is asked with made-up chats. These are their parts."""

from collections.abc import Sequence
from typing import Any, Protocol

from minitune.data.chats.messages import Message

QUESTION = "sample question"
THOUGHT = "sample thought"
ANSWER = "sample answer"
USER_TURN: Message = {"role": "user", "content": QUESTION}
ASSISTANT_TURN: Message = {"role": "assistant", "content": ANSWER}


class TrySample(Protocol):
    """Renders a made-up chat, or gives "" if the template refuses it."""

    def __call__(self, messages: Sequence[Message], prompt: bool = False, /, **variables: Any) -> str: ...


def calling(*names: str) -> Message:
    """A turn that calls each of these tools. Its ids have the nine characters that Mistral's templates want."""
    calls = []
    for number, name in enumerate(names):
        calls.append({"id": f"sample{number:03}", "type": "function", "function": {"name": name, "arguments": {}}})
    return {"role": "assistant", "content": "", "tool_calls": calls}
