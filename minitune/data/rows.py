"""A record's columns -> what it says: a chat, a prompt with its answer, or plain text."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from minitune.config import DataConfig
from minitune.data.jsonl import Record
from minitune.data.notes import Notes
from minitune.errors import UserError, closest

Message = dict[str, str]  # role and content, as chat templates take them
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]


@dataclass(frozen=True)
class Text:
    """Text that goes to the tokenizer as it is, with no chat template."""

    prompt: str
    answer: str


class RowReader:
    def __init__(self, config: DataConfig, columns: Iterable[str], has_template: bool, notes: Notes) -> None:
        """`columns` are those of the whole file, so that a row that lacks one can be told from `\\frac{a}{b}`."""
        self.config, self.columns, self.has_template, self.notes = config, set(columns), has_template, notes
        settings = {key: getattr(config, key) for key in ("prompt", "response", "text", "system")}
        self.settings = {key: template for key, template in settings.items() if template is not None}
        self.named = {name for text in self.settings.values() for name in PLACEHOLDER.findall(text)}

    def check_settings(self, path: str) -> None:
        """Other braces are left as they are, so a misspelt column would otherwise be trained on as text."""
        for key, template in self.settings.items():
            names = PLACEHOLDER.findall(template)
            for name in names:
                if name not in self.columns and (match := closest(name.strip(), self.columns - self.named)):
                    raise UserError(f"data.{key}: {path} has no column {name}. Did you mean {{{match}}}?")
            constant = key == "system" or (key == "prompt" and not any(name.isidentifier() for name in names))
            if not constant and not self.columns.intersection(names):
                choices = ", ".join(f"{{{column}}}" for column in sorted(self.columns))
                raise UserError(f"data.{key} names no column of {path}. Use one or more of: {choices}.")

    def read(self, record: Record) -> Chat | Text:
        row, used = self._shape(record)
        if unused := [column for column in record.columns if column not in used and column not in self.named]:
            self.notes.add(record.source, f"columns not used: {', '.join(unused)}.")
        if "system" not in self.settings:
            return row
        if isinstance(row, Text):
            raise UserError(
                f"{record.source}: data.system is set, but this row goes through no chat template, so it has "
                "no system turn. Move that text into data.prompt or data.text."
            )
        turns = [message for message in row.messages if message["role"] != "system"]
        if len(turns) < len(row.messages):
            self.notes.add(record.source, "data.system replaces the row's own system turn.")
        system = self._fill("system", record)
        return Chat([{"role": "system", "content": system}, *turns] if system.strip() else turns)

    def _shape(self, record: Record) -> tuple[Chat | Text, tuple[str, ...]]:
        """The row, and the columns that were taken by their names."""
        columns = record.columns
        if "text" in self.settings:
            return _text(record.source, "", self._fill("text", record)), ()
        if "prompt" in self.settings:
            return self._pair(record.source, self._fill("prompt", record), self._fill("response", record)), ()
        if columns.get("messages") is not None:
            return self._chat(record), ("messages",)
        for answer in ("response", "completion"):
            if "prompt" in columns and answer in columns:
                pair = self._pair(record.source, _string(record, "prompt"), _string(record, answer))
                return pair, ("prompt", answer)
        if "text" in columns:
            return _text(record.source, "", _string(record, "text")), ("text",)
        raise UserError(
            f"{record.source}: cannot tell what to train on from the columns {', '.join(columns) or '(none)'}. "
            "Give each row `messages`, `text`, or `prompt` and `response`; or map yours, as in "
            'data.prompt="{question}" data.response="{answer}".'
        )

    def _fill(self, key: str, record: Record) -> str:
        def value(match: re.Match[str]) -> str:
            name = match[1]
            if name not in self.columns:
                if name.isidentifier():
                    self.notes.add(record.source, f"{match[0]} in data.{key} is no column, so it stays as text.")
                return match[0]
            if name not in record.columns:
                raise UserError(f"{record.source}: this row lacks {name}, which data.{key} uses. Add the column.")
            if (cell := record.columns[name]) is None:
                self.notes.add(record.source, f"{name} is null, and is read as empty.")
                return ""
            return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

        return PLACEHOLDER.sub(value, self.settings[key])

    def _pair(self, source: str, prompt: str, answer: str) -> Chat | Text:
        text = _text(source, prompt, answer)
        if not self.has_template:
            return text
        return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])

    def _chat(self, record: Record) -> Chat:
        source, turns = record.source, record.columns["messages"]
        if not self.has_template:
            raise UserError(
                f"{source}: `messages` need a chat template, and there is none. "
                "Set data.chat_template to a .jinja file, or use a chat model with data.chat_template=auto."
            )
        if not isinstance(turns, list):
            raise UserError(f"{source}: `messages` is not a list. Make it a list of {{role, content}} objects.")
        if record.columns.get("tools"):
            raise UserError(f"{source}: `tools` are not supported yet. Write them into the system turn as text.")
        messages = [_message(f"{source}: message {i}", turn) for i, turn in enumerate(turns, start=1)]
        if not any(message["role"] == "assistant" for message in messages):
            raise UserError(f"{source}: this chat has no assistant turn to learn from. Add one, or remove the row.")
        return Chat(messages)


def _text(source: str, prompt: str, answer: str) -> Text:
    if not answer.strip():
        raise UserError(f"{source}: the text to learn is empty. Fill it in, or remove the row.")
    return Text(prompt, answer)


def _string(record: Record, column: str) -> str:
    if not isinstance(value := record.columns[column], str):
        raise UserError(f"{record.source}: `{column}` is {json.dumps(value)[:40]}, not text. Make it a string.")
    return value


def _message(where: str, turn: Any) -> Message:
    if not isinstance(turn, dict) or "role" not in turn:
        raise UserError(f'{where} has no role. Write it as {{"role": "user", "content": "..."}}.')
    if extra := [key for key, value in turn.items() if key not in ("role", "content") and value is not None]:
        raise UserError(f"{where} has `{extra[0]}`, which is not supported yet. Keep only role and content.")
    if (role := ROLES.get(str(turn["role"]).strip().lower())) is None:
        raise UserError(f"{where} has the role {turn['role']!r}. Use system, user or assistant.")
    if not isinstance(content := turn.get("content"), str):
        raise UserError(f"{where} has content that is not text. Make it a string.")
    if role == "assistant" and not content.strip():
        raise UserError(f"{where} is an empty answer. Fill it in, or remove it.")
    return {"role": role, "content": content}
