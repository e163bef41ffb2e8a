"""A value as it was written -> the type that its key's annotation in `settings.py` asks for.

An annotation is a union of options, such as `Auto | Positive`, and the first option that fits the value wins.
If none does, the same options are put into words for the message, so the two cannot drift apart.
"""

import dataclasses
import math
import types
import typing
from typing import Annotated, Any, Literal

from minitune.config.kinds import Number, Size, Time
from minitune.config.other_trainers import our_key, our_value
from minitune.config.settings import Config, Source, seconds, size_in_bytes
from minitune.errors import UserError, closest, suggest

# A value before it has a type: null, text, or a list or mapping of those.
Raw = None | str | list[Any] | dict[Any, Any]

SOURCE_KEYS = ("data.train", "data.eval")
VARIABLES_KEY = "data.template_vars"
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _section_classes() -> dict[str, Any]:
    annotations = typing.get_type_hints(Config)
    return {name: annotation for name, annotation in annotations.items() if dataclasses.is_dataclass(annotation)}


def _key_annotations() -> dict[str, Any]:
    keys: dict[str, Any] = {"output": str}
    for section, section_class in SECTIONS.items():
        annotations = typing.get_type_hints(section_class, include_extras=True)
        for field in dataclasses.fields(section_class):
            keys[f"{section}.{field.name}"] = annotations[field.name]
    return keys


SECTIONS = _section_classes()  # "train" -> TrainConfig
KEYS = _key_annotations()  # "train.lr" -> Auto | Positive


def typed_value(key: str, raw: Raw) -> Any:
    """`raw` as the type of `key`, or a UserError that says what would do."""
    if key in SECTIONS:
        example = dataclasses.fields(SECTIONS[key])[0].name
        raise UserError(f"{key} is a section, not a value. Set the keys under it, such as {key}.{example}.")
    if key not in KEYS:
        raise UserError(f"unknown key {key}. {_suggest_key(key)}")
    if key == VARIABLES_KEY:
        return _as_variables(raw)
    if key in SOURCE_KEYS and raw and isinstance(raw, list | dict):
        items = raw if isinstance(raw, list) else [raw]
        return tuple(_as_source(key, item) for item in items)
    return _as_annotated(key, KEYS[key], raw)


def takes_list(key: str) -> bool:
    return any(_is_list(option) for option in _options(KEYS.get(key)))


def _as_variables(raw: Raw) -> dict[str, Any]:
    if raw is not None and not isinstance(raw, dict):
        raise UserError(
            f"{VARIABLES_KEY} cannot be {_describe_value(raw)}. Give a mapping, such as {{enable_thinking: false}}."
        )
    return raw or {}


def _as_source(key: str, raw: Raw) -> Source:
    given = {"path": raw} if isinstance(raw, str) else raw
    if not isinstance(given, dict):
        raise UserError(f"{key}: each source is a path, or {{path: ..., subset: ..., split: ..., limit: ...}}.")
    annotations = typing.get_type_hints(Source, include_extras=True)
    for name in given:
        if name not in annotations:
            raise UserError(f"unknown key {name} in {key}. {suggest(name, annotations)}")
    given = {"path": None} | given  # a missing path is refused as a null one
    fields = {name: _as_annotated(f"{key}.{name}", annotations[name], value) for name, value in given.items()}
    if key == "data.eval" and fields.get("repeat", 1) != 1:
        raise UserError("data.eval.repeat is set, and held-out examples are each scored once. Remove it.")
    return Source(**fields)


def _as_annotated(key: str, annotation: Any, raw: Raw) -> Any:
    options = [option for option in _options(annotation) if option != tuple[Source, ...]]  # `_as_source` reads those
    for option in options:
        try:
            return _as_option(option, raw)
        except ValueError:
            if _is_numeric(option) and _is_number(raw):
                break  # a number out of range is not a file's name
    expected = " or ".join(_describe_option(option) for option in options)
    raise UserError(f"{key} cannot be {_describe_value(raw)}. Set it to {expected}.{_suggest_fix(key, options, raw)}")


def _as_option(option: Any, raw: Raw) -> Any:
    """`raw` as the type `option`, or a ValueError."""
    if option is types.NoneType and raw is None:
        return None
    if option == tuple[Number, ...]:
        return tuple(_as_option(Number, text) for text in _as_names(raw))
    if _is_list(option):
        return _as_names(raw)
    if not isinstance(raw, str):
        raise ValueError
    if option is str or raw in _choices(option):
        return raw
    if option == Time and seconds(raw) > 0:
        return raw
    if option == Size and size_in_bytes(raw) > 0:
        return raw
    if option is bool and raw.lower() in BOOLEANS:
        return BOOLEANS[raw.lower()]
    if _is_numeric(option) and _is_number(raw):
        return _as_number(option, float(raw))
    raise ValueError


def _as_names(raw: Raw) -> tuple[str, ...]:
    """From `[a, b]`, or from the text `a, b`."""
    if isinstance(raw, str):
        raw = [name.strip() for name in raw.split(",")]
    if not isinstance(raw, list) or not all(name and isinstance(name, str) for name in raw):
        raise ValueError
    return tuple(raw)


def _as_number(option: Any, number: float) -> int | float:
    kind, allowed = typing.get_args(option)
    if not allowed.holds(number):
        raise ValueError
    if number.is_integer():
        return int(number)
    if kind is not float:
        raise ValueError
    return number


def _is_number(raw: Raw) -> bool:
    try:
        return isinstance(raw, str) and math.isfinite(float(raw))
    except ValueError:
        return False


# Looking into annotations.


def _options(annotation: Any) -> tuple[Any, ...]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)
    return (annotation,)


def _choices(option: Any) -> tuple[str, ...]:
    """The words that a `Literal` allows. Any other option has none."""
    return typing.get_args(option) if typing.get_origin(option) is Literal else ()


def _is_list(option: Any) -> bool:
    return typing.get_origin(option) is tuple


def _is_numeric(option: Any) -> bool:
    return typing.get_origin(option) is Annotated and option not in (Time, Size)


# The parts of a message.


def _describe_option(option: Any) -> str:
    if _choices(option):
        return " or ".join(_choices(option))
    if _is_numeric(option):
        kind, allowed = typing.get_args(option)
        noun = "a whole number" if kind is int else "a number"
        return f"{noun} {allowed.words}"
    if option == Time:
        return "a time, such as 30min or 2h"
    if option == Size:
        return "a size, such as 22GiB"
    if option is str:
        return "text"
    if option is bool:
        return "true or false"
    if option is types.NoneType:
        return "null"
    return "a list of numbers" if option == tuple[Number, ...] else "a list of names"


def _describe_value(raw: Raw) -> str:
    if raw is None:
        return "null"
    if isinstance(raw, list):
        return "a list"
    if isinstance(raw, dict):
        return "a mapping"
    return repr(raw)


def _suggest_fix(key: str, options: list[Any], raw: Raw) -> str:
    """A further sentence, with its leading space, if the mistake is a usual one."""
    if isinstance(raw, str):
        advice = our_value(key, raw)
        if advice:
            return f" {advice}"
        choices = [choice for option in options for choice in _choices(option)]
        match = closest(raw, choices)
        if match:
            return f" Did you mean {match}?"
    if isinstance(raw, list | dict) and str in options:
        return ' Put quotes around text that starts with a brace or a bracket, as in "{question}".'
    return ""


def known_as(key: str) -> str | None:
    """A sentence that names our key, if this one is ours or has the name of one of ours or of another trainer's."""
    name = key.rpartition(".")[2]
    advice = our_key(name)
    if advice and key not in KEYS:
        return advice
    same_name = [known for known in KEYS if known.rpartition(".")[2] == name]
    return f"Did you mean {' or '.join(same_name)}?" if same_name else None


def _suggest_key(key: str) -> str:
    advice = known_as(key)
    if advice:
        return advice
    section, _, name = key.rpartition(".")
    if not section:
        return suggest(key, [*SECTIONS, "output"])
    if section not in SECTIONS:
        return suggest(key, KEYS)
    names = [field.name for field in dataclasses.fields(SECTIONS[section])]
    match = closest(name, names)
    if match:
        return f"Did you mean {section}.{match}?"
    return f"The keys of {section} are: {', '.join(names)}."
