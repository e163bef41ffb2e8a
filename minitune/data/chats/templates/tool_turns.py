"""Tool calls and their replies, in the form that a template takes.

Templates disagree. Most take a call's arguments as an object, and DeepSeek's as a string. Mistral's want ids of nine
characters. Llama's write a reply as JSON themselves, where others print it as it is.
"""

import hashlib
import json
import re
import string
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from minitune.data.chats.messages import Chat, Message, with_string_arguments
from minitune.data.chats.templates.template import SAMPLE_TOOLS, SETTING, ChatTemplate, Refusal, TemplateLimitError
from minitune.errors import UserError

T = TypeVar("T")
ID_CHARACTERS = string.ascii_letters + string.digits
ID_LENGTH = 9
MADE_UP_IDS = "needs ids of nine characters for tool calls, so they are made up, the same each time"


class ToolTurns:
    """Finds the form of a chat that one template takes."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._takes_objects: dict[type, bool] = {}

    def with_results(self, chat: Chat) -> tuple[Chat, bool]:
        """A tool's result as an object, or else as its JSON text. Also says whether any is an object."""
        if not any("content_value" in message for message in chat.messages):
            return chat, False
        messages = []
        has_objects = False
        for original in chat.messages:
            message = dict(original)
            value = message.pop("content_value", None)
            if isinstance(value, dict | list) and self._takes(type(value)):
                message["content"] = value
                has_objects = True
            messages.append(message)
        return replace(chat, messages=messages), has_objects

    def _takes(self, kind: type) -> bool:
        """Whether the template has a way of its own to write such a result, which is not Python's."""
        if kind not in self._takes_objects:
            result = {"key": "sample result"}
            value = result if issubclass(kind, dict) else [result]
            try:
                text = self._render_result(value)
                is_written = "sample result" in text and repr(result) not in text
                self._takes_objects[kind] = is_written and text != self._render_result(json.dumps(value))
            except Refusal:
                self._takes_objects[kind] = False
        return self._takes_objects[kind]

    def _render_result(self, result: Any) -> str:
        call_id = "x" * ID_LENGTH
        call = {"id": call_id, "type": "function", "function": {"name": "x", "arguments": {}}}
        messages: list[Message] = [
            {"role": "user", "content": "x"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": result, "name": "x", "tool_call_id": call_id},
        ]
        return self.template.render(Chat(messages, SAMPLE_TOOLS), SETTING, prompt=True)

    def with_linked_replies(self, chat: Chat, source: str) -> Chat:
        """Gemma 4's template names a reply after the call with its id, and so misnames one that has none."""
        lacks_id = any(message["role"] == "tool" and "tool_call_id" not in message for message in chat.messages)
        if lacks_id and self.template.call_format.names_replies_by_id:
            return _with_new_ids(chat, source)
        return chat

    def first_taken(self, chat: Chat, source: str, attempt: Callable[[Chat], T], new_ids: bool) -> tuple[T, set[str]]:
        """What `attempt` gives for the first form of the chat that it succeeds on, and what the user should know."""
        forms: list[Callable[[Chat], Chat]] = [lambda chat: chat]
        if any("tool_calls" in message for message in chat.messages):
            forms.append(_with_arguments_as_strings)

        errors = []
        for makes_ids in (False, True):
            for form in forms:
                try:
                    return attempt(form(chat)), {MADE_UP_IDS} if makes_ids else set()
                except TemplateLimitError:
                    raise
                except UserError as error:
                    errors.append(error)
            reads_ids = "tool_call_id" in self.template.source
            if makes_ids or not new_ids or len(forms) == 1 or not reads_ids or not isinstance(errors[0], Refusal):
                break
            chat = _with_new_ids(chat, source)

        # A form that the template could write at all shows the real trouble.
        raise next((error for error in errors if not isinstance(error, Refusal)), errors[-len(forms)])


def _with_arguments_as_strings(chat: Chat) -> Chat:
    messages = [with_string_arguments(message) if "tool_calls" in message else message for message in chat.messages]
    return replace(chat, messages=messages)


def _with_new_ids(chat: Chat, source: str) -> Chat:
    """Each call has an id of nine characters, and each reply has that of its call."""
    messages: list[Message] = []
    unanswered: list[tuple[dict[str, Any], str]] = []  # the latest turn's calls as they were, with their new ids
    earlier_ids: dict[str, str] = {}
    for index, message in enumerate(chat.messages):
        if "tool_calls" in message:
            calls = message["tool_calls"]
            unanswered = [(call, _id_for(call, index, position)) for position, call in enumerate(calls)]
            earlier_ids |= {str(call["id"]): new_id for call, new_id in unanswered if "id" in call}
            message = message | {"tool_calls": [call | {"id": new_id} for call, new_id in unanswered]}
        elif message["role"] == "tool":
            call_id = _id_of_call_answered(message, unanswered, earlier_ids)
            if call_id is None:
                raise UserError(
                    f"{source}: message {index + 1} is a tool's reply, and answers none of the calls before it. "
                    "Give it the `id` of its call as `tool_call_id`."
                )
            message = message | {"tool_call_id": call_id}
        messages.append(message)
    return replace(chat, messages=messages)


def _id_for(call: dict[str, Any], index: int, position: int) -> str:
    """Its own if that will do. Or else a hash, so that a model sees ids as varied as a server's."""
    own = call.get("id")
    if isinstance(own, str) and re.fullmatch(f"[{ID_CHARACTERS}]{{{ID_LENGTH}}}", own):
        return own
    digest = hashlib.sha256(ascii([index, position, call["function"]]).encode()).digest()
    return "".join(ID_CHARACTERS[byte % len(ID_CHARACTERS)] for byte in digest[:ID_LENGTH])


def _id_of_call_answered(
    reply: Message, unanswered: list[tuple[dict[str, Any], str]], earlier_ids: dict[str, str]
) -> str | None:
    """By the reply's id, or else by its name, or else in order. The call is taken out of `unanswered`."""
    own = str(reply["tool_call_id"]) if "tool_call_id" in reply else None
    is_known = own in earlier_ids
    for position, (call, new_id) in enumerate(unanswered):
        if is_known:
            matches = str(call.get("id")) == own
        else:
            name = call["function"]["name"]
            matches = reply.get("name", name) == name and (own is None or "id" not in call)
        if matches:
            del unanswered[position]
            return new_id
    return None if own is None else earlier_ids.get(own)
