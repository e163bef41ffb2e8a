"""YAML and `key=value` overrides -> a checked `Config`.

YAML's own guesses at types are never used: to YAML 1.1, `2e-4` is text and the commit `0123456` is an
octal number. Values stay text until the key's annotation says what they must be.
"""

import dataclasses
import json
import math
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml

from minitune.config.settings import Config, Size, Source, Time, seconds, size_in_bytes
from minitune.errors import UserError, closest, first_line, suggest
from minitune.io.files import read_text

SECTIONS: dict[str, Any] = {
    name: cls for name, cls in typing.get_type_hints(Config).items() if dataclasses.is_dataclass(cls)
}
KEYS: dict[str, Any] = {"output": str} | {
    f"{section}.{name}": hint
    for section, cls in SECTIONS.items()
    for name, hint in typing.get_type_hints(cls, include_extras=True).items()
}
SOURCE_KEYS = ("data.train", "data.eval")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = ("", "~", "null", "Null", "NULL")

# A value before it has a type: null, text, or a list or mapping of those.
Raw = None | str | list[Any] | dict[Any, Any]


def read_config(
    origin: Path | Mapping[str, Any] | None, overrides: Sequence[str] = (), needs_data: bool = True
) -> Config:
    """`origin` is a YAML file, a recipe's name, or what such a file would hold."""
    values: dict[str, Any] = {
        "output": f"runs/{re.sub(r'[.](ya?ml|json)$', '', origin.name) if isinstance(origin, Path) else 'run'}"
    }
    values |= {} if needs_data else {"data.train": ()}
    given = {key: (where, raw) for where, key, raw in _from_yaml(*_text_of(origin))} if origin else {}
    given |= {key: ("", raw) for key, raw in map(_from_override, overrides)}
    for key, (where, raw) in given.items():
        try:
            values[key] = _typed(key, raw)
        except UserError as error:
            raise UserError(f"{where}{error}") from None

    for key, example in (("model.name", "a hub id or a folder"), ("data.train", "a file, a folder or a hub data set")):
        if key not in values:
            raise UserError(f"{key} is not set. Set it to {example}, in the config or as {key}=...")
    sections: dict[str, Any] = {
        name: cls(**{key.split(".")[1]: value for key, value in values.items() if key.startswith(f"{name}.")})
        for name, cls in SECTIONS.items()
    }
    return Config(output=values["output"], **sections)


def _text_of(origin: Path | Mapping[str, Any]) -> tuple[str, str]:
    """YAML, and what to call it in messages."""
    if not isinstance(origin, Path):
        return yaml.safe_dump(json.loads(json.dumps(origin, default=str)), sort_keys=False), "the config"
    here = Path(__file__).parents[1]  # the wheel has the recipes inside the package, and a checkout beside it
    folder = here / "configs" if (here / "configs").is_dir() else here.parent / "configs"
    recipe = folder / f"{origin.name.removesuffix('.yaml')}.yaml"
    if origin.is_file() or origin.as_posix() not in (recipe.stem, f"configs/{recipe.name}") or not recipe.is_file():
        return read_text(origin), str(origin)
    moved = re.sub(r"(?m)^(  \w+: )configs/(\S+)$", lambda m: m[1] + json.dumps(str(folder / m[2])), read_text(recipe))
    return moved, str(recipe)


def _from_yaml(text: str, path: str) -> Iterator[tuple[str, str, Raw]]:
    """Each setting as ("file:line: ", dotted key, value)."""
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{path}:{mark.line + 1 if mark else 1}: not valid YAML "
            f"({getattr(error, 'problem', None) or first_line(error)}). "
            "Indent with spaces, and put quotes around text that has braces or a colon."
        ) from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}: expected sections such as `model:` and `data:`. See configs/ for examples.")

    seen: dict[str, int] = {}

    def walk(node: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, str, Raw]]:
        for name, value in node.value:
            key, line = f"{prefix}{name.value}", name.start_mark.line + 1
            if key in seen:
                raise UserError(f"{path}:{line}: {key} is already set on line {seen[key]}. Keep one of them.")
            seen[key] = line
            if key in SECTIONS and isinstance(value, yaml.MappingNode):
                yield from walk(value, f"{key}.")
            elif key not in SECTIONS or _raw(value) is not None:
                yield f"{path}:{line}: ", key, _raw(value)

    yield from walk(root, "")


def _raw(node: yaml.Node | None, depth: int = 0) -> Raw:
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in NULLS else str(node.value)
    if isinstance(node, yaml.SequenceNode) and depth == 0:
        return [_raw(item, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode) and depth <= 1:
        return {str(key.value): _raw(value, 2) for key, value in node.value}
    return {}  # nothing deeper than a list of mappings is valid, so its contents do not matter


def _from_override(text: str) -> tuple[str, Raw]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"{text}: expected key=value, as in train.lr=1e-4. A config file follows --config.")
    takes_list = any(typing.get_origin(option) is tuple for option in _options(KEYS.get(key)))
    enclosed = value[:1] + value[1:][-1:]
    if enclosed in ("''", '""') or (
        takes_list and (enclosed in ("[]", "{}") or (enclosed[:1] == "[" and key not in SOURCE_KEYS))
    ):
        try:
            return key, _raw(yaml.compose(value, Loader=yaml.SafeLoader))
        except yaml.YAMLError:
            raise UserError(f"{key}: cannot read {value}. Close every quote and bracket.") from None
    return key, None if value in NULLS else value  # as typed, so that `{question}` needs no quotes


def _source(key: str, raw: Raw) -> Source:
    given = {"path": raw} if isinstance(raw, str) else raw
    if not isinstance(given, dict):
        raise UserError(f"{key}: each source is a path, or {{path: ..., subset: ..., split: ..., limit: ...}}.")
    hints = typing.get_type_hints(Source, include_extras=True)
    for name in given.keys() - hints:
        raise UserError(f"unknown key {name} in {key}. {suggest(name, hints)}")
    return Source(
        **{name: _as_type(f"{key}.{name}", hints[name], value) for name, value in ({"path": None} | given).items()}
    )


def _typed(key: str, raw: Raw) -> Any:
    if key in SECTIONS:
        example = dataclasses.fields(SECTIONS[key])[0].name
        raise UserError(f"{key} is a section, not a value. Set the keys under it, such as {key}.{example}.")
    if key not in KEYS:
        raise UserError(f"unknown key {key}. {_suggest_key(key)}")
    if key in SOURCE_KEYS and raw and isinstance(raw, list | dict):
        return tuple(_source(key, item) for item in (raw if isinstance(raw, list) else [raw]))
    return _as_type(key, KEYS[key], raw)


def _as_type(key: str, hint: Any, raw: Raw) -> Any:
    options = [option for option in _options(hint) if option != tuple[Source, ...]]
    for option in options:
        try:
            return _convert(option, raw)
        except ValueError:
            if _is_numeric(option) and _is_number(raw):
                break  # a number out of range is not a file's name

    expected = " or ".join(map(_describe, options))
    words = [word for option in options if typing.get_origin(option) is Literal for word in option.__args__]
    if isinstance(raw, str) and (match := closest(raw, words)):
        fix = f" Did you mean {match}?"
    elif isinstance(raw, list | dict) and str in options:
        fix = ' Put quotes around text that starts with a brace or a bracket, as in "{question}".'
    else:
        fix = ""
    found = {type(None): "null", list: "a list", dict: "a mapping"}.get(type(raw), repr(raw))
    raise UserError(f"{key} cannot be {found}. Set it to {expected}.{fix}")


def _suggest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    known = list(KEYS)
    name = {"learning_rate": "lr", "r": "rank", "target_modules": "targets", "max_steps": "steps"}.get(name, name)
    if same_name := [other for other in known if other.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(same_name)}?"
    if section not in SECTIONS:
        return suggest(key, known if section else [*SECTIONS, "output"])
    names = [other.rpartition(".")[2] for other in known if other.startswith(f"{section}.")]
    match = closest(name, names)
    return f"Did you mean {section}.{match}?" if match else f"The keys of {section} are: {', '.join(names)}."


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _is_numeric(option: Any) -> bool:
    return typing.get_origin(option) is Annotated and option not in (Time, Size)


def _is_number(raw: Raw) -> bool:
    try:
        return isinstance(raw, str) and math.isfinite(float(raw))
    except ValueError:
        return False


def _convert(option: Any, raw: Raw) -> Any:
    """`raw` as the type `option`, or a ValueError."""
    if option is type(None) and raw is None:
        return None
    if typing.get_origin(option) is tuple:
        items = [item.strip() for item in raw.split(",")] if isinstance(raw, str) else raw
        if isinstance(items, list) and all(item and isinstance(item, str) for item in items):
            return tuple(items)
    elif isinstance(raw, str):
        if option is str or (typing.get_origin(option) is Literal and raw in option.__args__):
            return raw
        if (option == Time and seconds(raw) > 0) or (option == Size and size_in_bytes(raw) > 0):
            return raw
        if option is bool and raw.lower() in BOOLEANS:
            return BOOLEANS[raw.lower()]
        if _is_numeric(option) and _is_number(raw):
            (kind, limits), number = typing.get_args(option), float(raw)
            if limits.holds(number) and (kind is float or number.is_integer()):
                return int(number) if number.is_integer() else number
    raise ValueError


def _describe(option: Any) -> str:
    if typing.get_origin(option) is Literal:
        return " or ".join(option.__args__)
    if _is_numeric(option):
        kind, limits = typing.get_args(option)
        return f"a {'whole ' if kind is int else ''}number {limits.words}"
    words = {str: "text", Time: "a time, such as 30min or 2h", Size: "a size, such as 22GiB", bool: "true or false"}
    return (words | {type(None): "null"}).get(option, "a list of names")
