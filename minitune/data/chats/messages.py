"""Turns as people write them -> messages as chat templates take them.

OpenAI's, ShareGPT's and their relatives' spellings all become {role, content}, with `tool_calls` where there
are any. Reasoning goes into the content between <think> tags, which is where templates look for it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minitune.data.files.json_files import too_deep
from minitune.data.files.record import folded
from minitune.errors import UserError

Message = dict[str, Any]
THINK, END_THINK = "<think>", "</think>"
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass
class Chat:
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None

    @property
    def answers(self) -> list[int]:
        """The turns to learn: the assistant's, but for those with a weight of 0."""
        return [i for i, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight", 1)]


def as_text(value: Any) -> str:
    """A null is empty, and a number or an object is written as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def with_reasoning(reasoning: str, answer: str) -> str:
    if not (reasoning := reasoning.strip().removeprefix(THINK).removesuffix(END_THINK).strip()):
        return answer
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}"


def unpacked(value: Any, where: str) -> Any:
    """A CSV's cells, and many data sets' tools and arguments, hold JSON as a string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value) if value.strip() else None
        json.dumps(parsed, ensure_ascii=False).encode()  # half a character would fail later, in the tokenizer
    except (ValueError, RecursionError):
        raise UserError(f"{where} is text, and not valid JSON: {value[:40]!r}. Write it as JSON.") from None
    if isinstance(parsed, dict | list) and too_deep(parsed):
        raise UserError(f"{where} nests too deeply. Flatten it.")
    return parsed


def read_tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    tools = unpacked(value, where) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"{where} is not a list of objects. Describe each tool as OpenAI's format does.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def read_messages(value: Any, source: str, column: str, note: Callable[[str], None]) -> list[Message]:
    turns = unpacked(value, f"{source}: `{column}`")
    if not isinstance(turns, list):
        raise UserError(f"{source}: `{column}` is not a list. Make it a list of {{role, content}} objects.")
    return [_message(turn, f"{source}: message {number}", note) for number, turn in enumerate(turns, start=1)]


def _message(turn: Any, where: str, note: Callable[[str], None]) -> Message:
    keys = {folded(key): value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    if (speaker := keys.pop("role", None) or keys.pop("from", None)) is None:
        raise UserError(f'{where} has no role. Write it as {{"role": "user", "content": "..."}}.')
    if (role := ROLES.get(speaker := folded(str(speaker)))) is None:
        raise UserError(f"{where} has the role {speaker!r}. Use system, user, assistant or tool.")
    body = keys.pop("content") if "content" in keys else keys.pop("value", None)
    if body is None and role != "assistant":
        raise UserError(f"{where} has no content. Add it, or remove the message.")

    text, reasoning, calls = ("", "", unpacked(body, where)) if speaker == "function_call" else _parts(body, where)
    message: Message = {"role": role, "content": text}
    if role == "assistant":
        reasoning += "".join(as_text(keys.pop(key, None)) for key in REASONING_KEYS)
        calls = calls or unpacked(keys.pop("tool_calls", None) or keys.pop("function_call", None), where)
        if (weight := keys.pop("weight", 1)) not in (0, 1):
            raise UserError(f"{where} has the weight {weight!r}. Use 1 to learn a turn, or 0 to keep it as context.")
        message["content"] = with_reasoning(reasoning, text)
        if calls:
            message["tool_calls"] = [
                _tool_call(call, where) for call in (calls if isinstance(calls, list) else [calls])
            ]
        elif weight and not text.strip():
            raise UserError(f"{where} is an empty answer. Fill it in, or remove it.")
        if not weight:
            message["weight"] = 0
    elif reasoning or calls or keys.get("tool_calls"):
        raise UserError(f"{where} is the {role}'s, and has reasoning or tool calls. Give those to the assistant.")
    message |= {key: keys.pop(key) for key in ("name", "tool_call_id") if key in keys}
    if unused := [key for key, value in keys.items() if value not in ("", []) and key != "weight"]:
        note(f"keys of messages not used: {', '.join(unused)}.")
    return message


def _parts(body: Any, where: str) -> tuple[str, str, list[Any]]:
    """A message's text, reasoning and tool calls. Its content may be a list of typed parts."""
    if not (isinstance(body, list) and all(isinstance(part, dict) and "type" in part for part in body)):
        return as_text(body), "", []
    text, reasoning, calls = "", "", []
    for part in body:
        kind = part["type"]
        value = next((part[key] for key in ("text", "value", "content", str(kind)) if key in part), None)
        if value is not None and kind in ("text", "input_text", "output_text"):
            text += as_text(value)
        elif value is not None and kind in REASONING_KEYS:
            reasoning += as_text(value)
        elif value is not None and kind == "tool_call":
            calls.append(unpacked(value, where))
        else:
            raise UserError(
                f"{where} has a part of type {kind!r} that is not text, reasoning or a tool call. Remove it."
            )
    return text, reasoning, calls


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'{where} has a tool call with no name. Write it as {{"name": "...", "arguments": {{...}}}}.')
    # OpenAI's arguments are a string. A template would quote that again, so it gets the object.
    arguments = unpacked(function.get("arguments", function.get("parameters")), f"{where}: a tool call's `arguments`")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
