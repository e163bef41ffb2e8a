"""The tool calls in a model's answer. Each family writes them in a way of its own:

    JSON             {"name": "f", "arguments": {"x": 1}}           Qwen, Llama, the first Mistrals
    a name, JSON     [TOOL_CALLS]f[ARGS]{"x": 1}                    Ministral, DeepSeek, gpt-oss
    tags             <function=f><parameter=x>1</parameter>...      Qwen3.5, GLM
    Gemma 4's        call:f{x:1,y:<|"|>text<|"|>}
    Python           [f(x=1)]                                       OLMo 3, LFM

Between tags, `1` may be a number or a text. Only the tool's schema tells which.
"""

import ast
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

NAME = r"([\w.\-]+)"
BEFORE_JSON = [
    rf"\[TOOL_CALLS\]\s*{NAME}\s*(?:\[CALL_ID\]\s*\w+\s*)?\[ARGS\]\s*",
    rf"tool▁sep｜>{NAME}\s*```json\s*",
    rf"tool▁call▁begin｜>{NAME}<｜tool▁sep｜>\s*(?=\{{)",
    rf"to=functions\.{NAME}[^{{}}]{{0,80}}<\|message\|>\s*",
]
# A call's name and body -> an argument's name and text in that body.
TAGGED = {
    rf"<function={NAME}>(.*?)</function>": r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>",
    rf"<tool_call>{NAME}\s*(<arg_key>.*?|)</tool_call>": r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    rf'(?:invoke|function) name="{NAME}">(.*?)</[^<>]*(?:invoke|function)>': (
        r'param\w* name="([^"]+)"[^<>]*>(?:<!\[CDATA\[)?(.*?)(?:\]\]>)?</[^<>]*param\w*>'
    ),
}
BEFORE_PYTHON = r"<\|tool_call_start\|>|<function_calls>|\A(?=\s*\[[\w.]+\()"
PYTHON = rf"(?:{BEFORE_PYTHON})(.*?)(?:<\|tool_call_end\|>|</function_calls>|\Z)"
GEMMA_QUOTE = '<|"|>'
ARGUMENTS_KEYS = ("arguments", "parameters", "args")
CONSTANTS = {"true": True, "false": False, "null": None}
BEGINS_A_CALL = re.compile(r"<[^<>]{0,9}(tool.call|function[_=])|\[TOOL_CALLS\]|to=functions\.")
NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError)

Tools = list[dict[str, Any]] | None  # as a chat has them


class Call(NamedTuple):
    """One call of a tool."""

    name: str
    arguments: Any


Found = Iterator[tuple[int, Call]]  # each with its place in the text


def calls_in(text: str, tools: Tools = None) -> list[Call]:
    """One that is cut off or malformed is left out."""
    return [call for _, call in _find(text, tools)]


def begins_a_call(text: str, names: Collection[str]) -> bool:
    """Llama's call is bare JSON, which only a tool's name tells from an answer."""
    bare = re.match(rf'\s*\{{\s*"name":\s*"{NAME}"', text)
    return bool(BEGINS_A_CALL.search(text) or (bare and bare[1] in names))


def text_before_calls(text: str) -> str:
    starts = [start for start, _ in _find(text, None)] + [match.start() for match in BEGINS_A_CALL.finditer(text)]
    return text[: min(starts, default=len(text))]


def _find(text: str, tools: Tools) -> list[tuple[int, Call]]:
    """The form that comes first counts: an argument may quote another."""
    forms = [_named_json(text), _tagged(text, tools), _gemma(text), _python(text), _json(text)]
    return min(filter(None, map(list, forms)), key=lambda calls: calls[0][0], default=[])


def _named_json(text: str) -> Found:
    for pattern in BEFORE_JSON:
        for match in re.finditer(pattern, text):
            arguments, end = _json_at(text, match.end())
            if end:
                yield match.start(), Call(match[1], _unquoted(arguments))


def _tagged(text: str, tools: Tools) -> Found:
    for call_pattern, argument_pattern in TAGGED.items():
        for match in re.finditer(call_pattern, text, re.DOTALL):
            name, body = match.groups()
            written = re.findall(argument_pattern, body, re.DOTALL)
            arguments = {key: _typed(value, _types_of(tools, name, key)) for key, value in written}
            yield match.start(), Call(name, arguments if written or not body.strip() else _unquoted(body))


def _gemma(text: str) -> Found:
    """With its strings and its keys in quotes, it is JSON."""
    for match in re.finditer(rf"call:{NAME}(\{{.*?)<tool_call\|>", text, re.DOTALL):
        pieces = match[2].split(GEMMA_QUOTE)
        pieces[1::2] = [json.dumps(string) for string in pieces[1::2]]
        pieces[::2] = [re.sub(r"([{,])\s*([^{}\[\],:]+):", r'\1"\2":', outside) for outside in pieces[::2]]
        try:
            yield match.start(), Call(match[1], _literal(_parsed_as_python("".join(pieces))))
        except NOT_A_LITERAL:
            continue


def _python(text: str) -> Found:
    for match in re.finditer(PYTHON, text, re.DOTALL):
        try:
            nodes = [node for node in ast.walk(ast.parse(match[1].strip())) if isinstance(node, ast.Call)]
            for node in nodes:
                arguments = {str(i): _literal(value) for i, value in enumerate(node.args)}
                arguments |= {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords}
                yield match.start(), Call(ast.unparse(node.func), arguments)
        except NOT_A_LITERAL:
            continue


def _json(text: str) -> Found:
    read_up_to = 0
    for match in re.finditer(r'\{\s*"', text):
        if match.start() < read_up_to:
            continue
        value, end = _json_at(text, match.start())
        if end and list(value) == ["name"] and BEGINS_A_CALL.search(text, 0, match.start()):
            value["arguments"] = {}
        key = next((key for key in ARGUMENTS_KEYS if end and key in value), None)
        if key and isinstance(value.get("name"), str):
            read_up_to = end
            yield match.start(), Call(value["name"], _unquoted(value[key]))


# Values.


def _types_of(tools: Tools, name: str, argument: str) -> set[str]:
    """The JSON types that the schema allows, if it says."""
    try:
        function = next(tool["function"] for tool in tools or () if tool["function"]["name"] == name)
        schema = function["parameters"]["properties"][argument]
        stated = [option["type"] for option in schema.get("anyOf") or schema.get("oneOf") or [schema]]
        return {kind for one in stated for kind in ([one] if isinstance(one, str) else one)}
    except (StopIteration, KeyError, TypeError, AttributeError):
        return set()


def _typed(text: str, types: set[str]) -> Any:
    """Templates write a value as JSON, or as Python prints it."""
    try:
        value = _literal(_parsed_as_python(text))
    except NOT_A_LITERAL:
        return text
    is_text = isinstance(value, str) or types - {"null"} == {"string"}
    return text if is_text and not (value is None and "null" in types) else value


def _parsed_as_python(text: str) -> ast.expr:
    """JSON is parsed as JSON, since Python reads a few of its escapes otherwise."""
    value, end = _json_at(text.strip(), 0)
    return ast.Constant(value) if end and end == len(text.strip()) else ast.parse(text.strip(), mode="eval").body


def _literal(node: ast.expr) -> Any:
    """`ast.literal_eval`, which runs no code, but with JSON's names for constants too."""

    class WithConstants(ast.NodeTransformer):
        """Any other name is a KeyError."""

        def visit_Name(self, name: ast.Name) -> ast.Constant:
            return ast.Constant(CONSTANTS[name.id])

    return json.loads(json.dumps(ast.literal_eval(WithConstants().visit(node))))


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts there, and its end, which is 0 if there is none."""
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0


def _unquoted(arguments: Any) -> Any:
    """OpenAI's calls have them as JSON in a string."""
    return _typed(arguments, set()) if isinstance(arguments, str) else arguments
