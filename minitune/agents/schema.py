"""A typed, documented function -> the JSON schema that a chat template shows the model.

It is the schema that transformers' `get_json_schema` gives, key for key, so the prompt is the one that is served.
"""

import inspect
import json
import re
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from minitune.errors import UserError, first_line
from minitune.scorers.user_code import Function, name_of

Schema = dict[str, Any]
SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "null"}
CONTAINERS = {list: "array", tuple: "array", dict: "object"}
ARGUMENT = re.compile(r"(?P<indent>\s*)(?P<name>\w+)\s*(\([^()]*\))?:(?P<text>.*)")  # as in `city (str): Where.`
CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def tool_schema(function: Function) -> Schema:
    try:
        return {"type": "function", "function": _function_schema(function)}
    except (ValueError, TypeError, NameError) as error:
        raise UserError(
            f"the tool {name_of(function)} cannot be described to the model: {first_line(error)}."
        ) from None


def _function_schema(function: Function) -> Schema:
    docstring = inspect.getdoc(function)
    if not docstring:
        raise ValueError("it has no docstring. Say what it does, and describe each argument under `Args:`")
    summary, *rest = re.split(r"(Args|Returns|Raises):", docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    descriptions = _descriptions(sections.get("Args", ""))
    hints = get_type_hints(function)

    parameters: Schema = {"type": "object", "properties": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints:
            raise ValueError(f"`{name}` has no type. Give it one, as in `{name}: str`")
        if name not in descriptions:
            raise ValueError(f"its docstring does not describe `{name}`. Add a line `{name}: ...` under `Args:`")
        parameters["properties"][name] = _of_type(hints[name]) | _of_description(descriptions[name])
        if parameter.default is parameter.empty:
            parameters.setdefault("required", []).append(name)

    schema: Schema = {"name": function.__name__, "description": summary.strip(), "parameters": parameters}
    try:
        schema["return"] = _of_type(hints["return"])
    except (KeyError, ValueError):  # any result will do, since the model gets it as text
        return schema
    if "Returns" in sections:
        schema["return"]["description"] = sections["Returns"].strip()
    return schema


def _descriptions(section: str) -> dict[str, str]:
    """By argument. One goes on over the lines that are indented further, or that name no argument."""
    lines: dict[str, list[str]] = {}
    latest: list[str] = []
    indent = len(section)
    for line in filter(str.strip, section.splitlines()):
        argument = ARGUMENT.fullmatch(line)
        if argument and len(argument["indent"]) <= indent:
            indent = len(argument["indent"])
            latest = lines[argument["name"]] = [argument["text"]]
        else:
            latest.append(line)
    return {name: " ".join(line.strip() for line in own).strip() for name, own in lines.items()}


def _of_description(text: str) -> Schema:
    choices = CHOICES.search(text)
    if choices is None:
        return {"description": text}
    values = [value.strip() if isinstance(value, str) else value for value in json.loads(choices[1])]
    return {"enum": values, "description": text[: choices.start()].strip()}


def _of_type(hint: Any) -> Schema:
    kind = get_origin(hint) or hint
    inner = get_args(hint)
    if hint is Any:
        return {}
    if kind in (Union, UnionType):
        schema = _any_of([_of_type(one) for one in inner if one is not NoneType])
        return schema | {"nullable": True} if NoneType in inner else schema
    if kind is Literal or (isinstance(kind, type) and issubclass(kind, Enum)):
        values = list(inner) or [member.value for member in hint]
        names = list(dict.fromkeys(_of_type(type(value))["type"] for value in values))
        return {"type": _one_or_all(names), "enum": values}
    if kind is list and inner:
        return {"type": "array", "items": _of_type(inner[0])}
    if kind is tuple and inner:
        return {"type": "array", "prefixItems": list(map(_of_type, inner))}
    if kind is dict and inner:
        return {"type": "object", "additionalProperties": _of_type(inner[1])}
    if kind in SCALARS | CONTAINERS:
        return {"type": (SCALARS | CONTAINERS)[kind]}
    raise ValueError(f"JSON has no type {hint!r}. Use str, int, float, bool or Literal, or a list or dict of those")


def _any_of(options: list[Schema]) -> Schema:
    if len(options) == 1:
        return options[0]
    if all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        return {"type": _one_or_all(sorted({option["type"] for option in options}))}
    return {"anyOf": options}


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names
