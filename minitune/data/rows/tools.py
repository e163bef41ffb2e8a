"""Tool calls, and the descriptions of tools, in any spelling -> OpenAI's, which templates take."""

from typing import Any

from minitune.data.files.json_files import parse_if_text
from minitune.data.rows import spellings
from minitune.data.rows.fields import Fields, Place, by_normalised_key
from minitune.data.rows.spellings import normalised

Call = dict[str, Any]
NO_NAME = 'has a tool call with no name. Write it as {"name": "...", "arguments": {...}}.'


def read_calls(value: Any, place: Place) -> list[Call]:
    """A list of calls or one alone, either of which may be JSON in a string."""
    value = parse_if_text(value, str(place))
    if not value:
        return []
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict):
            raise place.error(NO_NAME)
        fields = Fields(call, place.inside("a tool call"))
        calls.append(take_call(fields, place))
        fields.finish()
    return calls


def take_call(fields: Fields, place: Place) -> Call:
    """The call that these fields spell out."""
    fields.unwrap(spellings.CALL_WRAPPERS)
    fields.take_all(["type"])
    name = fields.take([*spellings.NAME_KEYS, "function", "tool"])
    if not isinstance(name, str) or not name.strip():
        raise place.error(NO_NAME)
    # OpenAI's arguments are a string. A template would quote that again, so it gets the object.
    arguments = parse_if_text(fields.take(spellings.ARGUMENTS_KEYS), f"{place}: a tool call's `arguments`")
    ids = fields.take_all([*spellings.CALL_ID_KEYS, "id"])  # beside a `call_id`, `id` is the log entry's

    call = {"id": ids[0]} if ids else {}
    return call | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def read_tools(value: Any, place: Place) -> list[dict[str, Any]] | None:
    value = parse_if_text(value, str(place))
    if not value:
        return None
    return _read_tool_list(value, place) or None


def _read_tool_list(value: Any, place: Place) -> list[dict[str, Any]]:
    """Bedrock and Gemini keep the list inside an object."""
    tools = []
    for tool in value if isinstance(value, list) else [value]:
        if not isinstance(tool, dict):
            raise place.error("is not a list of objects. Describe each tool as OpenAI's format does.")
        keys = by_normalised_key(tool)
        if "function" in tool:
            tools.append(tool)
        elif keys.keys() & {*spellings.TOOL_LISTS, "cache_point"}:
            fields = Fields(tool, place)
            tools += _read_tool_list(fields.take(spellings.TOOL_LISTS) or [], place)
            fields.take_all(["tool_choice", "cache_point"])
            fields.finish()
        elif isinstance(value, list):
            spec = keys.get("tool_spec")
            tools.append({"type": "function", "function": _read_function(spec if isinstance(spec, dict) else tool)})
        else:
            raise place.error("is not a list of objects. Describe each tool as OpenAI's format does.")
    return tools


def _read_function(tool: dict[str, Any]) -> dict[str, Any]:
    """Its other keys stay, in their order, since many templates write the whole object."""
    function = {}
    for key, value in tool.items():
        if normalised(key) in spellings.SCHEMA_KEYS and "parameters" not in tool:
            is_wrapped = isinstance(value, dict) and value.keys() == {"json"}
            function["parameters"] = value["json"] if is_wrapped else value
        elif (key, value) != ("type", "function") and key != "cache_control":
            function[key] = value
    return function
