"""The shapes that a row comes in, and how each part is read from it: turns, a prompt, plain text, a system turn.

`rows.py` puts these parts together for training, and `prompt_rows.py` for generating.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from minitune.data.chats.cells import Cells
from minitune.data.chats.mapping import ColumnMapping
from minitune.data.chats.messages import Chat, Message, as_text, read_messages, read_tools
from minitune.data.files.record import folded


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


CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIRS = (
    PairColumns("prompt", "completion"),
    PairColumns("prompt", "response"),
    PairColumns("instruction", "output", ("input", "context")),
    PairColumns("instruction", "response", ("input", "context")),
)
TURNS_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:')


def usable_columns(mapping: ColumnMapping) -> set[str]:
    """The folded names of the columns that a row can be made from."""
    names = set(mapping.placeholders)
    if "prompt" in mapping or "text" in mapping:
        return names
    names.update(CHAT_COLUMNS, ["text", "system", "tools"])
    for pair in PAIRS:
        names.update([pair.prompt, pair.answer], pair.extras)
    return names


def read_chat(cells: Cells) -> Chat | None:
    """The row's list of turns, if it has one."""
    for column in CHAT_COLUMNS:
        if cells.has_value(column):
            return Chat(read_messages(cells.take(column), cells.source, column, cells.note))
    return None


def is_turns(cell: Any) -> bool:
    """Whether a prompt or an answer is a list of turns. In a CSV, that list is JSON in a cell."""
    if isinstance(cell, str):
        return TURNS_AS_JSON.match(cell) is not None
    if not isinstance(cell, list) or not cell:
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in cell)


def read_turns(cells: Cells, column: str, role: str) -> list[Message]:
    """A column's list of turns, or else its text as one turn of `role`."""
    cell = cells.take(column)
    if not is_turns(cell):
        cell = [{"role": role, "content": as_text(cell)}]
    return read_messages(cell, cells.source, column, cells.note)


def read_prompt_turns(cells: Cells, pair: PairColumns) -> list[Message]:
    """The assistant's turns in a prompt are context, and are not learned."""
    messages = read_turns(cells, pair.prompt, "user")
    for message in messages:
        if message["role"] == "assistant":
            message["weight"] = 0
    return messages


def read_prompt_text(cells: Cells, pair: PairColumns, has_template: bool) -> str:
    parts = [as_text(cells.take(column)) for column in (pair.prompt, *pair.extras)]
    prompt = "\n\n".join(part for part in parts if part.strip())
    if pair.extras and not has_template:  # nothing else would part an instruction from its answer
        prompt += "\n\n"
    return prompt


def read_mapped_text(cells: Cells, mapping: ColumnMapping) -> Text:
    """Plain text, as `data.text` writes it."""
    if not cells.record.is_whole and folded(mapping.settings["text"]) != "{text}":
        raise cells.error("data.text cannot be put around so long a text file. Remove data.text.")
    return _plain_text(mapping.fill("text", cells), cells)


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
    return _plain_text(text or "", cells)


def _plain_text(text: str, cells: Cells) -> Text:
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


def add_system_and_tools(row: Chat | Text, cells: Cells, mapping: ColumnMapping) -> None:
    """From `data.system`, or else from the row's own columns, unless `data.prompt` has said which of them count."""
    if isinstance(row, Text):
        if "system" in mapping:
            raise cells.error(
                "data.system is set, but this row goes through no chat template, so it has "
                "no system turn. Move that text into data.prompt or data.text."
            )
        return

    uses_own_columns = "prompt" not in mapping
    system = ""
    if "system" in mapping:
        system = mapping.fill("system", cells)
        other_turns = [message for message in row.messages if message["role"] != "system"]
        if len(other_turns) < len(row.messages):
            cells.note("data.system replaces the row's own system turn.")
        row.messages = other_turns
    elif uses_own_columns and cells.has_value("system") and row.messages[0]["role"] != "system":
        system = as_text(cells.take("system"))
    if system.strip():
        row.messages.insert(0, {"role": "system", "content": system})

    for column in ("tools", "functions"):
        if uses_own_columns and cells.has_value(column) and row.tools is None:
            row.tools = read_tools(cells.take(column), f"{cells.source}: `{column}`")
