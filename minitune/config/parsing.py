"""YAML and `key=value` overrides -> dotted keys, whose values are still text.

PyYAML is asked only for its tree of nodes. A node keeps the text as it was typed, and the line that it is on.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from minitune.config.schema import SECTIONS, SOURCE_KEYS, VARIABLES_KEY, Raw, takes_list
from minitune.errors import UserError, first_line
from minitune.io.bounded_yaml import LimitError, check_limits

NULLS = ("", "~", "null", "Null", "NULL")
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class Setting:
    """A key and its value, as the user wrote them."""

    key: str  # such as train.lr
    raw: Raw
    where: str = ""  # "file:line: ", to put before a message. An override has no such place.


def parse_yaml(text: str, path: str) -> dict[str, Setting]:
    """A file's settings, by key. `path` is what to call the file in messages."""
    settings: dict[str, Setting] = {}
    line_of: dict[str, int] = {}

    def walk(mapping: yaml.MappingNode, prefix: str) -> None:
        for name, value in mapping.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"{path}:{line}: this key is a list or a mapping. Write a name, such as `model:`.")
            key = f"{prefix}{name.value}"
            if key in line_of:
                raise UserError(f"{path}:{line}: {key} is already set on line {line_of[key]}. Keep one of them.")
            line_of[key] = line
            if key in SECTIONS and isinstance(value, yaml.MappingNode):
                walk(value, f"{key}.")
                continue
            raw = _value_of(key, value)
            is_empty_section = key in SECTIONS and raw is None
            if not is_empty_section:
                settings[key] = Setting(key, raw, f"{path}:{line}: ")

    walk(_root_node(text, path), "")
    return settings


def parse_override(text: str) -> Setting:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"{text}: expected key=value, as in train.lr=1e-4. A config file follows --config.")
    if _is_yaml(key, value):
        try:
            node = _compose(value)
        except LimitError as error:
            raise UserError(f"{key}: {error.problem}. No setting needs that.") from None
        except yaml.YAMLError:
            raise UserError(f"{key}: cannot read {value}. Close every quote and bracket.") from None
        return Setting(key, _value_of(key, node))
    if value in NULLS:
        return Setting(key, None)
    return Setting(key, value)


def _is_yaml(key: str, value: str) -> bool:
    """Whether an override is quoted text, or a list. Any other is taken as typed, so `{question}` needs no quotes."""
    if _is_enclosed(value, "'", "'") or _is_enclosed(value, '"', '"'):
        return True
    if key.startswith(VARIABLES_KEY):
        return True
    if not takes_list(key):
        return False
    if _is_enclosed(value, "[", "]") or _is_enclosed(value, "{", "}"):
        return True
    # A list that is never closed is a mistake, but a source may be a glob such as [ab]*.csv.
    return value.startswith("[") and key not in SOURCE_KEYS


def _is_enclosed(text: str, opening: str, closing: str) -> bool:
    return len(text) >= 2 and text.startswith(opening) and text.endswith(closing)


def _compose(text: str) -> yaml.Node | None:
    check_limits(text, yaml.SafeLoader)
    return yaml.compose(text, Loader=yaml.SafeLoader)


def _root_node(text: str, path: str) -> yaml.MappingNode:
    try:
        root = _compose(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        problem = getattr(error, "problem", None) or first_line(error)
        if isinstance(error, LimitError):
            raise UserError(f"{path}:{line}: {problem}. No config needs that: check that this is the file.") from None
        raise UserError(
            f"{path}:{line}: not valid YAML ({problem}). "
            "Indent with spaces, and put quotes around text that has braces or a colon."
        ) from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}: expected sections such as `model:` and `data:`. See configs/ for examples.")
    return root


def _value_of(key: str, node: yaml.Node | None) -> Raw:
    return _json_value(node) if key.startswith(VARIABLES_KEY) else _raw_value(node)


def _json_value(node: yaml.Node | None) -> Any:
    """No annotation says what a template's variable is. Unless it is quoted, it is what JSON would take it for."""
    if isinstance(node, yaml.SequenceNode):
        return [_json_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {_name_of(key): _json_value(value) for key, value in node.value}
    text = _raw_value(node)
    if not isinstance(node, yaml.ScalarNode) or not isinstance(text, str) or node.style is not None:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return json.loads(text) if JSON_NUMBER.fullmatch(text) else text


def _name_of(key: yaml.Node) -> str:
    return key.value if isinstance(key, yaml.ScalarNode) else "(a list or a mapping)"


def _raw_value(node: yaml.Node | None, depth: int = 0) -> Raw:
    """`depth` is 0 for a key's whole value, 1 for an item of a list, and 2 for a value in a mapping."""
    if isinstance(node, yaml.ScalarNode):
        is_quoted = node.style is not None
        if node.value in NULLS and not is_quoted:
            return None
        return str(node.value)
    if isinstance(node, yaml.SequenceNode) and depth == 0:
        return [_raw_value(item, depth=1) for item in node.value]
    if isinstance(node, yaml.MappingNode) and depth <= 1:
        return {_name_of(key): _raw_value(value, depth=2) for key, value in node.value}
    return {}  # nothing deeper than a list of mappings is valid, so its contents do not matter
