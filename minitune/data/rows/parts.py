"""A message's content -> its text, reasoning, tool calls and tools' replies.

A list or an object is either parts, as providers write them, or data. Data is written as JSON only where it is an
answer or a tool's reply. Anywhere else, it is likelier to be a format that is not known here.
"""

from dataclasses import dataclass, field
from typing import Any

from minitune.data.files.json_files import parse_if_text
from minitune.data.images.files import as_data_url, is_pillow
from minitune.data.messages import Message, as_text, image_mark
from minitune.data.rows import spellings
from minitune.data.rows.fields import Fields, Place, by_normalised_key, is_empty
from minitune.data.rows.spellings import PART_KINDS, PART_VALUE_KEYS, normalised
from minitune.data.rows.tools import Call, read_calls, take_call

ANSWER_AS_JSON = "an answer is a list or an object, and is learned as JSON."


@dataclass
class Content:
    """What a message holds, by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)


def is_parts(value: Any) -> bool:
    """Whether this can only be parts. `[{"text": "Oslo", "label": "city"}]` could as well be an answer."""
    if isinstance(value, list):
        return any(_is_part(item) for item in value)
    keys = by_normalised_key(value)
    return isinstance(keys.get("parts"), list) and (is_parts(keys["parts"]) or "content_type" in keys)


def _is_part(item: Any) -> bool:
    keys = by_normalised_key(item)
    if "type" in keys:
        name = normalised(str(keys["type"]))
        holders = {name, *PART_VALUE_KEYS, *spellings.CALL_ID_KEYS, "input", "arguments", "source"}
        return name in PART_KINDS and not holders.isdisjoint(keys)
    names = [key for key in keys if key not in spellings.PART_FLAGS]
    if len(names) != 1 or names[0] not in PART_KINDS:
        return False
    return isinstance(keys[names[0]], str if names[0] == "text" else dict)


def _could_be_parts(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return is_parts(value) or any(PART_KINDS.keys() & by_normalised_key(item) for item in value)


def take_content(fields: Fields, role: str, expects_parts: bool) -> Content:
    is_parts = "parts" in fields
    body = fields.take(spellings.CONTENT_KEYS)
    return read_parts(body, fields.place) if is_parts else read_content(body, role, fields.place, expects_parts)


def read_content(body: Any, role: str, place: Place, expects_parts: bool = False) -> Content:
    """`expects_parts` settles a doubt: the chat's other turns are written as parts."""
    if not isinstance(body, dict | list):
        return Content(as_text(body))
    all_typed = isinstance(body, list) and all(isinstance(part, dict) and "type" in part for part in body)
    is_one_part = _is_part(body) and (role != "assistant" or "text" in body)
    if all_typed or is_parts(body) or is_one_part:
        return read_parts(body, place)
    if _could_be_parts(body) and (expects_parts or role != "assistant"):
        return read_parts(body, place)
    if role != "assistant":
        raise place.error(f"is {as_text(body)[:40]}, which is neither text nor parts of text. Make it a string.")
    place.cells.note(ANSWER_AS_JSON)
    return Content(as_text(body))


def read_plain_text(body: Any, place: Place) -> str:
    """Content in which nothing but text has a place."""
    return only_text(read_content(body, "user", place), place)


def only_text(content: Content, place: Place) -> str:
    if content.reasoning or content.calls or content.replies:
        raise place.error("has reasoning, a tool call or a tool's reply, where only text can go. Remove it.")
    return content.text


def read_parts(parts: Any, place: Place) -> Content:
    if isinstance(parts, dict) and "parts" in by_normalised_key(parts):
        fields = Fields(parts, place)
        parts = fields.take(["parts"])
        fields.take_all(["role"])  # Gemini's system instruction has one, which means nothing
        fields.finish()

    content = Content()
    for number, part in enumerate(parts if isinstance(parts, list) else [parts], start=1):
        if isinstance(part, dict):
            fields = Fields(part, place.inside(f"part {number}"))
            _add_part(content, fields, place)
            fields.finish()
        else:
            content.text += _text_in(part, place)
    return content


def _add_part(content: Content, fields: Fields, place: Place) -> None:
    name = _take_part_name(fields)
    if name is None:
        return
    kind = PART_KINDS.get(name)
    holders = (*PART_VALUE_KEYS, name)
    if kind == "text":
        text = _text_in(_take_value(fields, holders), place)
        if "thought" in fields and isinstance(fields.values["thought"][0], bool) and fields.take(["thought"]):
            content.reasoning += text
        else:
            content.text += text
    elif kind == "reasoning":
        content.reasoning += read_reasoning(fields.take([*holders, "summary"]), place)
    elif kind == "call":
        content.calls += _take_calls(fields, holders, place)
    elif kind == "reply":
        fields.unwrap([name])
        content.replies.append(take_reply(fields, is_in_part=True))
    elif kind == "image":
        content.text += image_mark(_take_image_name(fields))
    elif kind == "json":
        place.cells.note("a part of type json is written as JSON.")
        content.text += as_text(_take_value(fields, holders))
    elif kind == "encrypted":
        place.cells.note("encrypted reasoning is left out.")
        fields.take_all([name, "data"])
    elif kind == "nothing":
        fields.take_all([name])
    else:
        raise place.error(f"has a part of type {name!r} that is not text, reasoning or a tool call. Remove it.")


def _take_image_name(fields: Fields) -> str:
    """A path or a data URL, or nothing if the image is in a column."""
    value = fields.take(spellings.IMAGE_KEYS)
    fields.take_all(["detail"])
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("url") or value.get("path")
    return as_data_url(value) if isinstance(value, bytes) or is_pillow(value) else str(value or "")


def _take_part_name(fields: Fields) -> str | None:
    """Its type, or else the key that holds it."""
    if "type" in fields:
        return normalised(str(fields.take(["type"])))
    names = [key for key in fields.values if key in PART_KINDS]
    filled = [name for name in names if not is_empty(fields.values[name])]
    return next(iter(filled + names), None)


def _take_value(fields: Fields, holders: tuple[str, ...]) -> Any:
    value = fields.take(holders)
    if value is None:
        fields.finish()  # a key that is not known says more
        raise fields.place.error("has no text. Add it, or remove the part.")
    return value


def _take_calls(fields: Fields, holders: tuple[str, ...], place: Place) -> list[Call]:
    """The part is the call, or holds it."""
    held = parse_if_text(fields.take(holders), str(place))
    if isinstance(held, dict):
        fields.add(held)
    elif held is not None:
        return read_calls(held, place)
    return [take_call(fields, place)]


def read_reasoning(value: Any, place: Place) -> str:
    """Text, or parts that hold it. Each of a list of parts is a paragraph."""
    if isinstance(value, list):
        paragraphs = [read_reasoning(item, place) for item in value]
        return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
    if not isinstance(value, dict):
        return _text_in(value, place)
    content = read_parts(value, place)
    return content.reasoning + only_text(Content(content.text, "", content.calls, content.replies), place)


def _text_in(value: Any, place: Place) -> str:
    """A part's text may be wrapped once more, as in {"value": "Hi", "annotations": []}."""
    if isinstance(value, dict):
        fields = Fields(value, place)
        value = fields.take(PART_VALUE_KEYS)
        fields.finish()
    if isinstance(value, dict | list | bool):
        raise place.error(f"has {as_text(value)[:40]} where text should be. Make it a string.")
    return as_text(value)


def take_reply(fields: Fields, is_in_part: bool) -> Message:
    """The tool's message that these fields spell out. What a tool returns is data, unless it is surely parts."""
    place = fields.place
    is_content = "content" in fields  # and not Gemini's `response` or the like, which is always data
    value = fields.take(spellings.REPLY_KEYS)
    is_all_parts = isinstance(value, list) and value and all(_is_part(item) for item in value)
    if is_all_parts or (is_in_part and is_content and _could_be_parts(value)):
        value = _value_of_parts(value, place)
    elif is_in_part and isinstance(value, dict) and value.keys() == {"type", "value"} and _is_part(value):
        value = value["value"]  # the AI SDK's {"type": "json", "value": ...}

    message: Message = {"role": "tool", "content": as_text(value)}
    if isinstance(value, dict | list):
        message["content_value"] = value
    name = fields.take(spellings.NAME_KEYS)
    if name is not None:
        message["name"] = name
    ids = fields.take_all([*spellings.CALL_ID_KEYS, "id"] if is_in_part else spellings.CALL_ID_KEYS)
    if ids:
        message["tool_call_id"] = ids[0]
    return message


def _value_of_parts(parts: list[Any], place: Place) -> Any:
    """Their text, or the object in Bedrock's `[{"json": {...}}]`."""
    keys = by_normalised_key(parts[0])
    if len(parts) == 1 and keys.keys() - {"type"} == {"json"}:
        return keys["json"]
    return only_text(read_parts(parts, place), place)
