"""A record's columns -> what it says: a chat, a prompt with its answer, or plain text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from minitune.config import DataConfig
from minitune.data.chats.messages import Chat, as_text, read_messages, read_tools, with_reasoning
from minitune.data.files.record import Record, folded
from minitune.data.notes import Notes
from minitune.errors import UserError, closest

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
SETTINGS = ("prompt", "response", "reasoning", "text", "system")
CHATS = ("messages", "conversations", "conversation")
# A prompt's column, its answer's, and the columns that may add to the prompt: Alpaca's input, Dolly's context.
PAIRS = [
    ("prompt", "completion", ()),
    ("prompt", "response", ()),
    ("instruction", "output", ("input", "context")),
    ("instruction", "response", ("input", "context")),
]
RECOGNISED = {*CHATS, "text", "system", "tools", *(name for a, b, more in PAIRS for name in (a, b, *more))}


@dataclass(frozen=True)
class Text:
    """Text that goes to the tokenizer as it is, with no chat template. With no prompt, it is plain text."""

    prompt: str
    answer: str
    starts: bool = True  # false for the later parts of a text file,
    ends: bool = True  # and for the earlier ones


class Columns:
    """A record's cells by their folded names. It remembers which were taken, so that the rest can be named."""

    def __init__(self, record: Record, source: str) -> None:
        self.cells, self.source, self.taken = record.columns, source, set[str]()
        self.names = {folded(name): name for name in self.cells}

    def __contains__(self, name: str) -> bool:
        return self.cells.get(self.names.get(name, name)) is not None

    def take(self, name: str) -> Any:
        if name not in self.cells and sum(folded(other) == folded(name) for other in self.cells) > 1:
            raise UserError(f"{self.source}: two columns could be {name}, in different spellings. Rename one.")
        self.taken.add(name := name if name in self.cells else self.names.get(folded(name), name))
        return self.cells.get(name)


class RowReader:
    def __init__(self, config: DataConfig, has_template: bool, notes: Notes, prompts_only: bool = False) -> None:
        """With `prompts_only`, a row needs no answer, and one that it has is left out."""
        self.has_template, self.notes, self.prompts_only = has_template, notes, prompts_only
        self.settings = {key: getattr(config, key) for key in SETTINGS if getattr(config, key) is not None}
        self.taken: set[str] = set()  # the columns that any row was made from
        self.named = {folded(name) for text in self.settings.values() for name in PLACEHOLDER.findall(text)}
        self.known = self.named | (set() if {"prompt", "text"} & set(self.settings) else RECOGNISED)
        self.columns: set[str] = set()

    def begin(self, source: str, first_records: Iterable[Record]) -> None:
        """Learns a file's columns, so that a row that lacks one can be told from `\\frac{a}{b}`.

        Other braces are left as they are, so a misspelt column would otherwise be trained on as text.
        """
        spellings = {folded(column): column for record in first_records for column in record.columns}
        self.columns = set(spellings)
        for key, template in self.settings.items() if spellings else ():
            if self.prompts_only and key in ("response", "reasoning"):
                continue
            names = [folded(name) for name in PLACEHOLDER.findall(template)]
            for name in names:
                if name not in self.columns and (match := closest(name, self.columns - self.named)):
                    raise UserError(
                        f"{source}: data.{key} has {{{name}}}, which is no column. Did you mean {{{spellings[match]}}}?"
                    )
            constant = key in ("system", "prompt") and (key == "system" or not any(map(str.isidentifier, names)))
            if not constant and not self.columns.intersection(names):
                choices = ", ".join(f"{{{column}}}" for column in spellings.values())
                raise UserError(f"{source}: data.{key} names no column of this file. Use one or more of: {choices}.")

    def read(self, record: Record, source: str) -> Chat | Text:
        columns = Columns(record, source)
        row = self._shape(columns, record)
        if isinstance(row, Chat):
            self._complete(row, columns)
        elif "system" in self.settings:
            raise UserError(
                f"{source}: data.system is set, but this row goes through no chat template, so it has "
                "no system turn. Move that text into data.prompt or data.text."
            )
        self.taken.update(folded(name) for name in columns.taken if name in record.columns)
        if self.prompts_only:
            return row
        if unused := [name for name, cell in record.columns.items() if name not in columns.taken and cell is not None]:
            self.notes.add(source, f"columns not used: {', '.join(unused)}.")
        return row

    def _shape(self, columns: Columns, record: Record) -> Chat | Text:
        source, note = columns.source, partial(self.notes.add, columns.source)
        if "text" in self.settings:
            if not (record.starts and record.ends) and folded(self.settings["text"]) != "{text}":
                raise UserError(f"{source}: data.text cannot be put around so long a text file. Remove data.text.")
            return self._text(self._fill("text", columns), record, source)
        if "prompt" in self.settings:
            answer = "" if self.prompts_only else self._fill("response", columns)
            return self._pair(self._fill("prompt", columns), answer, columns)
        for name in CHATS:
            if name in columns:
                return Chat(read_messages(columns.take(name), source, name, note))
        for first, second, more in PAIRS:
            if first in columns and (second in columns.names or self.prompts_only):
                prompt, answer = columns.take(first), "" if self.prompts_only else columns.take(second)
                if _is_turns(prompt) or _is_turns(answer):
                    asked = read_messages(_turns(prompt, "user"), source, first, note)
                    context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in asked]
                    answers = [] if self.prompts_only else _turns(answer, "assistant")
                    return Chat(context + read_messages(answers, source, second, note))
                parts = [as_text(prompt), *(as_text(columns.take(name)) for name in more)]
                gap = "\n\n" if more and not self.has_template else ""
                return self._pair("\n\n".join(part for part in parts if part.strip()) + gap, as_text(answer), columns)
        nulls = [name for name in (*CHATS, "prompt", "instruction") if name in columns.names and name not in columns]
        if nulls and "text" not in columns:
            raise UserError(f"{source}: `{nulls[0]}` is null. Fill it in, or remove the row.")
        if "text" in columns.names:
            if not isinstance(text := columns.take("text"), str | None):
                raise UserError(f"{source}: `text` is {as_text(text)[:40]}, not text. Make it a string.")
            return self._text(text or "", record, source)
        raise UserError(
            f"{source}: cannot tell what to train on from the columns {', '.join(record.columns) or '(none)'}. "
            "Give each row `messages`, `text`, `prompt` and `completion`, or `instruction` and `output`; or map "
            'yours, as in data.prompt="{question}" data.response="{answer}".'
        )

    def _text(self, text: str, record: Record, source: str) -> Text:
        if record.starts and record.ends and not text.strip():
            raise UserError(f"{source}: the text to learn is empty. Fill it in, or remove the row.")
        return Text("", text, record.starts, record.ends)

    def _pair(self, prompt: str, answer: str, columns: Columns) -> Chat | Text:
        for part, text in (("prompt", prompt), ("answer", answer)):
            if not text.strip():
                raise UserError(f"{columns.source}: the {part} is empty. Fill it in, or remove the row.")
            if self.prompts_only:
                return Chat([{"role": "user", "content": prompt}]) if self.has_template else Text(prompt, "")
        if "reasoning" in self.settings:
            answer = with_reasoning(self._fill("reasoning", columns), answer)
        if not self.has_template:
            return Text(prompt, answer)
        return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])

    def _complete(self, chat: Chat, columns: Columns) -> None:
        """Checks a chat, and gives it its system turn and its tools."""
        source = columns.source
        if not self.has_template:
            raise UserError(
                f"{source}: a list of turns needs a chat template, and there is none. "
                "Set data.chat_template to a .jinja file, or use a chat model with data.chat_template=auto."
            )
        if self.prompts_only:
            while chat.messages and chat.messages[-1]["role"] == "assistant":
                chat.messages.pop()
            if not chat.messages:
                raise UserError(f"{source}: this chat has no turn to answer. Add one, or remove the row.")
        elif not chat.answers:
            raise UserError(f"{source}: this chat has no assistant turn to learn from. Add one, or remove the row.")
        mapped, system = "prompt" in self.settings, ""
        if "system" in self.settings:
            system, turns = self._fill("system", columns), [m for m in chat.messages if m["role"] != "system"]
            if len(turns) < len(chat.messages):
                self.notes.add(source, "data.system replaces the row's own system turn.")
            chat.messages = turns
        elif not mapped and "system" in columns and chat.messages[0]["role"] != "system":
            system = as_text(columns.take("system"))
        if system.strip():
            chat.messages.insert(0, {"role": "system", "content": system})
        for name in ("tools", "functions"):
            if not mapped and name in columns and chat.tools is None:
                chat.tools = read_tools(columns.take(name), f"{source}: `{name}`")

    def _fill(self, key: str, columns: Columns) -> str:
        def value(match: re.Match[str]) -> str:
            name = folded(match[1])
            if name not in self.columns and name in columns.names:
                raise UserError(
                    f"{columns.source}: {match[0]} in data.{key} is a column only from here on. "
                    "Give it to the first row too."
                )
            if name not in self.columns:
                if name.isidentifier():
                    self.notes.add(columns.source, f"{match[0]} in data.{key} is no column, so it stays as text.")
                return match[0]
            if (cell := columns.take(match[1])) is None:
                self.notes.add(columns.source, f"{match[1]} is null or missing, and is read as empty.")
            return as_text(cell)

        return PLACEHOLDER.sub(value, self.settings[key])


def _is_turns(value: Any) -> bool:
    if isinstance(value, str):  # a CSV's cell
        return re.match(r'\s*\[\s*\{\s*"(role|from|content)"\s*:', value) is not None
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(v, dict) and ("role" in v or "from" in v) for v in value)
    )


def _turns(value: Any, role: str) -> Any:
    return value if _is_turns(value) else [{"role": role, "content": as_text(value)}]
