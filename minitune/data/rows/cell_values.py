"""What a cell holds when it is not simply text: turns, parts of text, or data.

`{"role": "assistant", "content": "Tin."}` is a turn, and `{"role": "smith", "metal": "tin"}` is an answer to be
learned as JSON. So a cell counts as turns only if it has a known speaker, and something that the speaker says.
"""

import re
from typing import Any

from minitune.data.files.json_files import parse_if_text
from minitune.data.messages import Message, as_text
from minitune.data.rows import spellings
from minitune.data.rows.assistant_turns import with_reasoning_once
from minitune.data.rows.cells import Cells
from minitune.data.rows.fields import Fields, Place, by_normalised_key, unwrapped
from minitune.data.rows.parts import ANSWER_AS_JSON, is_parts, read_parts, read_plain_text
from minitune.data.rows.spellings import ROLES, normalised
from minitune.data.rows.turns import read_messages
from minitune.errors import UserError

SAYING_KEYS = {*spellings.CONTENT_KEYS, *spellings.CALLS_KEYS, *spellings.REASONING_KEYS}
STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
HISTORY_AS_TEXT = re.compile(r"\s*\[\s*[][{(]")
STARTS_AS_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:')

# pandas and `datasets` write a list into a CSV as Python prints it.
STARTS_AS_PYTHON = re.compile(rf"\s*(\[\s*)?\{{'({'|'.join([*spellings.ROLE_KEYS, *SAYING_KEYS])})': ")
ROLE_IN_PYTHON = re.compile(rf"'(role|from)': '({'|'.join(ROLES)})'")
PYTHON_STRING = r"""('[^'\\]*(\\.[^'\\]*)*'|"[^"\\]*(\\.[^"\\]*)*")"""
PARTS_IN_PYTHON = re.compile(rf"\s*\[\{{('type': 'text', )?'text': {PYTHON_STRING}(, 'type': 'text')?\}}")


def decoded(cell: Any, place: Place, parts_too: bool = False) -> Any:
    """The turns that a cell holds as JSON text, or else the cell. In a CSV, parts can be written in no other way."""
    if not isinstance(cell, str):
        return cell
    if STARTS_AS_PYTHON.match(cell) and cell.rstrip().endswith(("]", "}")) and ROLE_IN_PYTHON.search(cell):
        raise place.error("holds turns as Python prints them, not as JSON. Write the column with json.dumps.")
    if PARTS_IN_PYTHON.match(cell) and cell.rstrip().endswith("]") and place.cells.record.is_all_text:
        raise place.error("holds parts as Python prints them, not as JSON. Write the column with json.dumps.")
    if not STARTS_AS_JSON.match(cell):
        return cell
    try:
        value = parse_if_text(cell, str(place))
    except UserError:
        if STARTS_AS_TURNS.match(cell):
            raise
        return cell
    if is_turns(value) or ((parts_too or place.cells.record.is_all_text) and is_parts(value)):
        return value
    return cell


def is_turns(value: Any) -> bool:
    """Whether this is a turn, or a list of them."""
    if isinstance(value, list):
        return any(_is_turn(item) or _is_faulty_turn(item) for item in value)
    if not isinstance(value, dict):
        return False
    keys = by_normalised_key(value)
    if any(isinstance(keys.get(column), list) and is_turns(keys[column]) for column in spellings.CHAT_COLUMNS):
        return True
    return _is_turn(value) or is_turns(_turns_by_columns(value))


def _is_turn(item: Any) -> bool:
    keys = by_normalised_key(item)
    if not keys:
        return False
    if any(normalised(str(keys.get(key))) in ROLES for key in (*spellings.ROLE_KEYS, *spellings.OTHER_ROLE_KEYS)):
        return not SAYING_KEYS.isdisjoint(keys)
    kind = normalised(str(keys.get("type")))
    if kind in ROLES:  # `tool_use` and `reasoning` name parts too, and those have neither key
        telling = {"call_id", "summary"} if kind in spellings.PART_KINDS else {"call_id", "content", "data"}
        return not telling.isdisjoint(keys)
    if kind == "constructor" and "lc" in keys:  # LangChain's
        return "content" in by_normalised_key(keys.get("kwargs"))
    if not keys.keys().isdisjoint(["human", "user"]) and not keys.keys().isdisjoint(["assistant", "gpt"]):
        return True
    return any(_is_turn(unwrapped(keys.get(key))) for key in ("choices", "message"))


def _is_faulty_turn(item: Any) -> bool:
    """In a list, half of a turn is enough. Reading it then gives the error."""
    keys = by_normalised_key(item)
    if keys.get("role") == "assistant" or {"role", "content"} <= keys.keys():
        return True
    return "from" in keys and isinstance(keys.get("value"), str)


def _turns_by_columns(value: Any) -> list[dict[str, Any]] | None:
    """`datasets` can store a list of turns as {"role": [...], "content": [...]}."""
    if not isinstance(value, dict) or not all(isinstance(column, list) for column in value.values()):
        return None
    if len({len(column) for column in value.values()}) != 1:
        return None
    return [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=True)]


def read_turns(value: Any, place: Place) -> list[Message]:
    """A list of turns, or anything else that `is_turns`."""
    value = parse_if_text(value, str(place))
    if isinstance(value, dict) and is_turns(value):
        if by_normalised_key(value).keys().isdisjoint(spellings.CHAT_COLUMNS):
            by_columns = _turns_by_columns(value)
            value = by_columns if is_turns(by_columns) else [value]
        else:
            fields = Fields(value, place)
            value = fields.take(spellings.CHAT_COLUMNS)
            fields.finish()
    if not isinstance(value, list):
        raise place.error("is not a list. Make it a list of {role, content} objects.")
    return read_messages(value, place)


def read_answer(value: Any, place: Place) -> str | list[Message]:
    """An answer's text, or its turns if it has more than text."""
    if is_turns(value):
        return read_turns(value, place)
    if is_parts(value):
        content = read_parts(value, place)
        if content.calls or content.replies:
            return read_messages([{"role": "assistant", "content": value}], place)
        return with_reasoning_once([content.reasoning], content.text, place) if content.text.strip() else ""
    if isinstance(value, dict | list):
        place.cells.note(ANSWER_AS_JSON)
    return as_text(value)


def read_text(cell: Any, place: Place) -> str:
    """A cell that has a place only as text: a string, a number, parts of text, or one turn."""
    value = decoded(cell, place)
    if not is_turns(value):
        return read_plain_text(value, place)
    messages = read_turns(value, place)
    if len(messages) != 1 or "tool_calls" in messages[0] or "weight" in messages[0]:
        raise place.error(
            "holds turns, where only text can go. Make the column the whole of data.prompt or data.response, "
            "or name it in data.messages."
        )
    return messages[0]["content"]


def read_history(row: Place) -> list[Message]:
    """Alpaca's earlier turns, as [question, answer] pairs. A column of prose by this name is left unused."""
    if not row.cells.has_value("history") or row.ignores("history"):
        return []
    history = row.cells.peek("history")
    if isinstance(history, str) and history.strip() and not HISTORY_AS_TEXT.match(history):
        return []
    place = row.at("`history`")
    history = parse_if_text(row.cells.take("history"), str(place)) or []
    if not isinstance(history, list) or not all(isinstance(entry, dict) or _is_pair(entry) for entry in history):
        raise place.error("is not a list of [question, answer] pairs. Make it one, or set data.ignore_keys=[history].")
    turns = [
        {"user": entry[0], "assistant": "" if entry[1] is None else entry[1]} if _is_pair(entry) else entry
        for entry in history
    ]
    return read_turns(turns, place)


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2


class TextCells(Cells):
    """A row as a setting's placeholders see it. Turns and parts are their text, so they never become JSON."""

    def __init__(self, place: Place) -> None:
        super().__init__(place.cells.record, place.cells.source, place.cells.notes)
        self.taken = place.cells.taken
        self.place = place

    def take(self, name: str) -> Any:
        place = self.place.at(f"`{name}`")
        value = decoded(super().take(name), place)
        if is_turns(value) or is_parts(value):
            return read_text(value, place)
        if isinstance(value, dict | list):
            self.note(f"`{name}` is a list or an object, and is written as JSON.")
        return value
