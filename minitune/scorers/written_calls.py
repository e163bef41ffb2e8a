"""The tool calls in a model's text. Each family writes them in a way of its own:

JSON             {"name": "f", "arguments": {"x": 1}}           Qwen, Llama (with "parameters"), the first Mistrals
a name, JSON     [TOOL_CALLS]f[ARGS]{"x": 1}                    Ministral, DeepSeek, gpt-oss
XML              <function=f><parameter=x>1</parameter>...      Qwen3.5
Gemma 4's        call:f{x:1,y:<|"|>text<|"|>}
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

NAME = r"([\w.\-]+)"
BEFORE_JSON = [
    rf"\[TOOL_CALLS\]\s*{NAME}\s*(?:\[CALL_ID\]\s*\w+\s*)?\[ARGS\]\s*",
    rf"tool▁sep｜>{NAME}\s*```json\s*",
    rf"tool▁call▁begin｜>{NAME}<｜tool▁sep｜>\s*(?=\{{)",
    rf"to=functions\.{NAME}[^{{}}]{{0,80}}<\|message\|>\s*",
]
GEMMA_QUOTE = '<|"|>'


class Call(NamedTuple):
    """One call of a tool."""

    name: str
    arguments: Any


def calls_in(text: str) -> list[Call]:
    """One that is cut off or malformed is left out."""
    for find in (_named_json_calls, _xml_calls, _gemma_calls, _json_calls):
        calls = list(find(text))
        if calls:
            return calls
    return []


def _named_json_calls(text: str) -> Iterator[Call]:
    for pattern in BEFORE_JSON:
        for match in re.finditer(pattern, text):
            arguments, end = _json_at(text, match.end())
            if end:
                yield Call(match[1], _parsed_if_json(arguments))


def _xml_calls(text: str) -> Iterator[Call]:
    for name, body in re.findall(rf"<function={NAME}>(.*?)</function>", text, re.DOTALL):
        parameters = re.findall(r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
        if parameters or not body.strip():
            yield Call(name, {key: _parsed_if_json(value) for key, value in parameters})
        else:
            yield Call(name, _parsed_if_json(body))


def _gemma_calls(text: str) -> Iterator[Call]:
    """With its strings and its keys in quotes, it is JSON."""
    for match in re.finditer(rf"call:{NAME}(\{{.*?)<tool_call\|>", text, re.DOTALL):
        pieces = match[2].split(GEMMA_QUOTE)
        pieces[1::2] = [json.dumps(string) for string in pieces[1::2]]
        pieces[::2] = [re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', outside) for outside in pieces[::2]]
        arguments, end = _json_at("".join(pieces), 0)
        if end:
            yield Call(match[1], arguments)


def _json_calls(text: str) -> Iterator[Call]:
    read_up_to = 0
    for match in re.finditer(r'\{\s*"', text):
        if match.start() < read_up_to:
            continue
        value, end = _json_at(text, match.start())
        if end and isinstance(value.get("name"), str) and not value.keys().isdisjoint(["arguments", "parameters"]):
            read_up_to = end
            yield Call(value["name"], _parsed_if_json(value.get("arguments", value.get("parameters"))))


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts there, and its end, which is 0 if there is none."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0


def _parsed_if_json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    parsed, end = _json_at(value.strip(), 0)
    return parsed if end and end == len(value.strip()) else value
