"""Turns as people write them -> messages as chat templates take them.

OpenAI's, ShareGPT's and their relatives' spellings all become {role, content}, with `tool_calls` where there
are any. Reasoning goes into the content between <think> tags, which is where templates look for it.

`where` is how an error would begin: the file, the line, and the part of the row.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minitune.data.files.json_files import too_deep
from minitune.data.files.record import folded
from minitune.errors import UserError

Message = dict[str, Any]
THINK = "<think>"
END_THINK = "</think>"
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_TYPES = ("text", "input_text", "output_text")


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


@dataclass
class Content:
    """What a message holds, by kind."""

    text: str = ""
    reasoning: str = ""
    calls: Any = None  # a list of tool calls, or one alone


def as_text(value: Any) -> str:
    """A null is empty, and a number or an object is written as JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def with_reasoning(reasoning: str, answer: str) -> str:
    reasoning = reasoning.strip().removeprefix(THINK).removesuffix(END_THINK).strip()
    if not reasoning:
        return answer
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}"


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


def read_tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    tools = parse_if_text(value, where)
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"{where} is not a list of objects. Describe each tool as OpenAI's format does.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def read_messages(value: Any, source: str, column: str, note: Callable[[str], None]) -> list[Message]:
    turns = parse_if_text(value, f"{source}: `{column}`")
    if not isinstance(turns, list):
        raise UserError(f"{source}: `{column}` is not a list. Make it a list of {{role, content}} objects.")
    return [_read_message(turn, f"{source}: message {number}", note) for number, turn in enumerate(turns, start=1)]


def _read_message(turn: Any, where: str, note: Callable[[str], None]) -> Message:
    # Each field is popped as it is used, so that those left over can be named.
    fields = {}
    if isinstance(turn, dict):
        fields = {folded(key): value for key, value in turn.items() if value is not None}

    speaker = fields.pop("role", None) or fields.pop("from", None)
    if speaker is None:
        raise UserError(f'{where} has no role. Write it as {{"role": "user", "content": "..."}}.')
    speaker = folded(str(speaker))
    if speaker not in ROLES:
        raise UserError(f"{where} has the role {speaker!r}. Use system, user, assistant or tool.")
    role = ROLES[speaker]

    body = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if body is None and role != "assistant":
        raise UserError(f"{where} has no content. Add it, or remove the message.")
    is_call = speaker == "function_call"  # ShareGPT's turn whose whole value is a tool call
    content = Content(calls=parse_if_text(body, where)) if is_call else _read_content(body, where)

    if role == "assistant":
        message = _assistant_message(content, fields, where)
    elif content.reasoning or content.calls or fields.get("tool_calls"):
        raise UserError(f"{where} is the {role}'s, and has reasoning or tool calls. Give those to the assistant.")
    else:
        message = {"role": role, "content": content.text}
    for key in ("name", "tool_call_id"):
        if key in fields:
            message[key] = fields.pop(key)

    unused = [key for key, value in fields.items() if value not in ("", []) and key != "weight"]
    if unused:
        note(f"keys of messages not used: {', '.join(unused)}.")
    return message


def _assistant_message(content: Content, fields: dict[str, Any], where: str) -> Message:
    """Its reasoning and its tool calls may be in its content, or in fields beside it."""
    reasoning = content.reasoning
    for key in REASONING_KEYS:
        reasoning += as_text(fields.pop(key, None))
    calls = content.calls
    if not calls:
        calls = parse_if_text(fields.pop("tool_calls", None) or fields.pop("function_call", None), where)
    weight = fields.pop("weight", 1)
    if weight not in (0, 1):
        raise UserError(f"{where} has the weight {weight!r}. Use 1 to learn a turn, or 0 to keep it as context.")

    message: Message = {"role": "assistant", "content": with_reasoning(reasoning, content.text)}
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_read_tool_call(call, where) for call in calls]
    elif weight == 1 and not content.text.strip():
        raise UserError(f"{where} is an empty answer. Fill it in, or remove it.")
    if weight == 0:
        message["weight"] = 0
    return message


def _read_content(body: Any, where: str) -> Content:
    """A message's content is text, or a list of typed parts."""
    has_parts = isinstance(body, list) and all(isinstance(part, dict) and "type" in part for part in body)
    if not has_parts:
        return Content(as_text(body))
    content = Content(calls=[])
    for part in body:
        kind = part["type"]
        value = _value_of_part(part)
        if value is not None and kind in TEXT_TYPES:
            content.text += as_text(value)
        elif value is not None and kind in REASONING_KEYS:
            content.reasoning += as_text(value)
        elif value is not None and kind == "tool_call":
            content.calls.append(parse_if_text(value, where))
        else:
            raise UserError(
                f"{where} has a part of type {kind!r} that is not text, reasoning or a tool call. Remove it."
            )
    return content


def _value_of_part(part: dict[str, Any]) -> Any:
    for key in ("text", "value", "content", str(part["type"])):
        if key in part:
            return part[key]
    return None


def _read_tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'{where} has a tool call with no name. Write it as {{"name": "...", "arguments": {{...}}}}.')
    # OpenAI's arguments are a string. A template would quote that again, so it gets the object.
    arguments = function.get("arguments", function.get("parameters"))
    arguments = parse_if_text(arguments, f"{where}: a tool call's `arguments`")

    standard = {}
    if "id" in call:
        standard["id"] = call["id"]
    standard["type"] = "function"
    standard["function"] = {"name": function["name"], "arguments": arguments or {}}
    return standard
