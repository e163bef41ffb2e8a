"""The shapes that a row comes in, and how each part is read from it: turns, a prompt, plain text, a system turn.

`reader.py` puts these parts together for training, and `prompt_rows.py` for generating.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from minitune.config import DataConfig
from minitune.data.chats.messages import Chat, Message, as_text, parse_if_text
from minitune.data.chats.rows.cell_values import TextCells, decoded, is_turns, read_text, read_turns
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.fields import Place
from minitune.data.chats.rows.mapping import ColumnMapping
from minitune.data.chats.rows.spellings import CHAT_COLUMNS, GEMINI_CHAT_COLUMN, SYSTEM_COLUMNS, TOOLS_COLUMNS
from minitune.data.chats.rows.tools import read_tools
from minitune.data.files.record import folded

Side = str | list[Message]  # a prompt or an answer, as text or as turns


@dataclass(frozen=True)
class Text:
    """Text that goes to the tokenizer as it is, with no chat template. With no prompt, it is plain text."""

    prompt: str
    answer: str
    starts: bool = True  # false for the later parts of a text file,
    ends: bool = True  # and for the earlier ones


class PairColumns(NamedTuple):
    """The names under which a well-known format keeps a prompt and its answer."""

    prompt: str
    answer: str
    extras: tuple[str, ...] = ()  # they add to the prompt: Alpaca's input, Dolly's context


PAIRS = (
    PairColumns("prompt", "completion"),
    PairColumns("prompt", "response"),
    PairColumns("instruction", "output", ("input", "context")),
    PairColumns("instruction", "response", ("input", "context")),
)
HISTORY_AS_TEXT = re.compile(r"\s*\[\s*[][{(]")


def usable_columns(config: DataConfig, mapping: ColumnMapping) -> set[str]:
    """The folded names of the columns that a row can be made from."""
    names = set(mapping.placeholders)
    if "prompt" in mapping or "text" in mapping:
        return names
    if config.messages is not None:
        names.add(folded(messages_column(config.messages)))
    names.update(CHAT_COLUMNS, ["text", "system", "tools"])
    for pair in PAIRS:
        names.update([pair.prompt, pair.answer], pair.extras)
    return names


def messages_column(setting: str) -> str:
    """`data.messages` may be `chosen` or `{chosen}`."""
    return setting.strip().removeprefix("{").removesuffix("}")


def read_chat(row: Place, columns: tuple[str, ...] = CHAT_COLUMNS) -> Chat | None:
    """The turns in the first of these columns that the row has."""
    for column in columns:
        if row.cells.has_value(folded(column)):
            return Chat(read_turns(row.cells.take(column), row.at(f"`{column}`")))
    return None


def read_gemini_chat(row: Place) -> Chat | None:
    if not row.cells.has_value(GEMINI_CHAT_COLUMN):
        return None
    if not is_turns(decoded(row.cells.peek(GEMINI_CHAT_COLUMN), row.at(f"`{GEMINI_CHAT_COLUMN}`"))):
        return None
    return read_chat(row, (GEMINI_CHAT_COLUMN,))


def take_side(row: Place, column: str) -> tuple[Any, Place]:
    """The cell of a prompt or an answer, decoded, and its place."""
    place = row.at(f"`{column}`")
    return decoded(row.cells.take(column), place), place


def read_prompt(row: Place, pair: PairColumns, has_template: bool) -> Side:
    value, place = take_side(row, pair.prompt)
    if is_turns(value):
        return as_context(read_turns(value, place))
    parts = [read_text(value, place)]
    parts += [read_text(row.cells.take(column), row.at(f"`{column}`")) for column in pair.extras]
    prompt = "\n\n".join(part for part in parts if part.strip())
    if pair.extras and not has_template:  # nothing else would part an instruction from its answer
        prompt += "\n\n"
    return prompt


def read_mapped_prompt(row: Place, mapping: ColumnMapping) -> Side:
    column = mapping.sole_column("prompt")
    if column is not None:
        value, place = take_side(row, column)
        if is_turns(value):
            return as_context(read_turns(value, place))
    return fill("prompt", row, mapping)


def fill(key: str, row: Place, mapping: ColumnMapping) -> str:
    return mapping.fill(key, TextCells(row))


def as_context(messages: list[Message]) -> list[Message]:
    """The assistant's turns in a prompt are not learned."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def as_turns(side: Side, role: str) -> list[Message]:
    return [{"role": role, "content": side}] if isinstance(side, str) else side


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


def read_mapped_text(row: Place, mapping: ColumnMapping) -> Text:
    """Plain text, as `data.text` writes it."""
    cells = row.cells
    if not cells.record.is_whole and folded(mapping.settings["text"]) != "{text}":
        raise cells.error("data.text cannot be put around so long a text file. Remove data.text.")
    return plain_text(fill("text", row, mapping), cells)


def read_text_column(cells: Cells) -> Text:
    """Plain text is the last shape to be tried, so a row that has none is of no known shape."""
    if not cells.has_value("text"):
        for column in (*CHAT_COLUMNS, "prompt", "instruction"):
            if cells.has_column(column) and not cells.has_value(column):
                raise cells.error(f"`{column}` is null. Fill it in, or remove the row.")
    if not cells.has_column("text"):
        raise cells.error(
            f"cannot tell what to train on from the columns {', '.join(cells.record.columns) or '(none)'}. "
            "Give each row `messages`, `text`, `prompt` and `completion`, or `instruction` and `output`; or map "
            'yours, as in data.prompt="{question}" data.response="{answer}".'
        )
    text = cells.take("text")
    if not isinstance(text, str | None):
        raise cells.error(f"`text` is {as_text(text)[:40]}, not text. Make it a string.")
    return plain_text(text or "", cells)


def plain_text(text: str, cells: Cells) -> Text:
    record = cells.record
    if record.is_whole:
        require_text(text, "text to learn", cells)
    return Text("", text, record.starts, record.ends)


def require_text(text: str, part: str, cells: Cells) -> None:
    if not text.strip():
        raise cells.error(f"the {part} is empty. Fill it in, or remove the row.")


def require_template(has_template: bool, cells: Cells) -> None:
    if not has_template:
        raise cells.error(
            "a list of turns needs a chat template, and there is none. "
            "Set data.chat_template to a .jinja file, or use a chat model with data.chat_template=auto."
        )


def add_system_and_tools(example: Chat | Text, row: Place, mapping: ColumnMapping) -> None:
    """From `data.system`, or else from the row's own columns, unless `data.prompt` has said which of them count."""
    cells = row.cells
    if isinstance(example, Text):
        if "system" in mapping:
            raise cells.error(
                "data.system is set, but this row goes through no chat template, so it has no system turn. "
                "Move that text into data.prompt or data.text, or set `system` only in the other sources."
            )
        return

    uses_own_columns = "prompt" not in mapping
    system = ""
    if "system" in mapping:
        system = fill("system", row, mapping)
        other_turns = [message for message in example.messages if message["role"] != "system"]
        if len(other_turns) < len(example.messages):
            cells.note("data.system replaces the row's own system turn.")
        example.messages = other_turns
    elif uses_own_columns and example.messages[0]["role"] != "system":
        system = _read_system(row)
    if system.strip():
        example.messages.insert(0, {"role": "system", "content": system})

    for column in TOOLS_COLUMNS:
        if uses_own_columns and cells.has_value(column) and example.tools is None:
            example.tools = read_tools(cells.take(column), row.at(f"`{column}`"))
    example.variables = _read_variables(row)


def _read_system(row: Place) -> str:
    for column in SYSTEM_COLUMNS:
        if row.cells.has_value(column):
            place = row.at(f"`{column}`")
            return read_text(decoded(row.cells.take(column), place, parts_too=True), place)
    return ""


def _read_variables(row: Place) -> dict[str, Any]:
    """What the row itself sets for the template, such as `enable_thinking`."""
    if row.config.legacy or not row.cells.has_value("chat_template_kwargs"):
        return {}
    place = row.at("`chat_template_kwargs`")
    variables = parse_if_text(row.cells.take("chat_template_kwargs"), str(place))
    if not isinstance(variables, dict | None):
        raise place.error('is not an object. Write it as {"enable_thinking": false}.')
    return variables or {}
