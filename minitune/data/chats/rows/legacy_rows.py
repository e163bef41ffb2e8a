"""Rows for a run that was stored before format 3, which must go on as it began. Nothing else needs this file.

Such a row is read twice: as it is for any run, and by the rules below, which are the first release's and must never
change. If both find the same turns, and the same ones to learn, the release's reading stands, with its list of tools.
If they do not, the release misread the row: it gets the right reading, and is listed.

A row that a new run refuses has only the release's reading. That was fair if the fault is in a column or a key that
the release passed over, or if it gave the model an object to read as JSON. Otherwise the row is listed too, and gets
the note `REFUSED_TODAY`.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from minitune.data.chats.messages import Chat, Message, as_text, parse_if_text, with_reasoning
from minitune.data.chats.rows import shapes, spellings
from minitune.data.chats.rows.assistant_turns import WEIGHTS
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.fields import Place
from minitune.data.chats.rows.mapping import ColumnMapping
from minitune.data.chats.rows.parts import is_parts
from minitune.data.chats.rows.shapes import Text
from minitune.data.files.record import folded
from minitune.data.notes import Notes
from minitune.errors import UserError

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TURNS_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:')
# The release passed these over, and said so. That was a fair reading, so they are no ground for a difference.
PASSED_OVER = ("reasoning_details", "thinking_blocks", "additional_kwargs", "function_calls", "refusal")
# The run's tokens are still the same, so this note is what keeps it from being resumed.
REFUSED_TODAY = "misread when the run began, and a new run would refuse it:"


def read_legacy_row(
    row: Place, read: Callable[[Place], Chat | Text], mapping: ColumnMapping, has_template: bool, needs_answer: bool
) -> Chat | Text:
    cells = row.cells
    trial = Cells(cells.record, cells.source, Notes())  # only the reading that stands may leave notes
    release = FirstRelease(trial, mapping, has_template, needs_answer)
    try:
        old = release.read()
    except UserError:
        if needs_answer and row.config.bad_rows == "skip":
            read(row)  # its error says more, if it has one
            raise cells.error("this row could not be read when the run began. Start a new run to use it.") from None
        return read(row)

    columns_used = {column: cells.record.columns[column] for column in trial.taken}

    def differs(seen: Cells, ignored: Iterable[str] = ()) -> bool:
        config = replace(row.config, ignore_keys=(*row.config.ignore_keys, *PASSED_OVER, *ignored))
        return _turns_of(read(Place(seen, config))) != _turns_of(old)

    try:
        was_misread = differs(trial)
    except UserError as error:
        was_misread = False  # there is no other reading
        reason = str(error).removeprefix(f"{cells.source}: ")
        was_fair = release.gave_json
        with suppress(UserError):
            part_used = Cells(cells.record._replace(columns=columns_used), cells.source, Notes())
            was_fair = was_fair or not differs(part_used, release.passed_over)
        if was_fair:
            cells.note(f"read as when the run began, though a new run would refuse it: {reason}")
        else:
            cells.notes.misread(cells.source)
            cells.note(f"{REFUSED_TODAY} {reason}")
    if was_misread:
        cells.notes.misread(cells.source)
        return read(row)
    return FirstRelease(cells, mapping, has_template, needs_answer).read()


def _turns_of(example: Chat | Text) -> Any:
    if isinstance(example, Text):
        return example
    turns = [
        (message["role"], message["content"], [call["function"] for call in message.get("tool_calls", [])])
        for message in example.messages
    ]
    return turns, example.answers


def _is_switch(key: str, value: Any) -> bool:
    """Whether it says if a turn is to be learned, as `"loss": false` does."""
    is_known = spellings.normalised(key) in (*spellings.WEIGHT_KEYS, *spellings.INVERSE_WEIGHT_KEYS)
    return is_known and str(value).strip().lower() in WEIGHTS


class FirstRelease:
    """One row, as the first release read it. Its refusals are never shown, so they say nothing."""

    def __init__(self, cells: Cells, mapping: ColumnMapping, has_template: bool, needs_answer: bool) -> None:
        self.cells = cells
        self.mapping = mapping
        self.has_template = has_template
        self.needs_answer = needs_answer
        self.passed_over: set[str] = set()  # the keys of messages that it did not use, but for switches
        self.gave_json = False  # whether a prompt had a list or an object that is plain data

    def read(self) -> Chat | Text:
        example = self._shape()
        if isinstance(example, Text):
            _require("system" not in self.mapping)
            return example
        while not self.needs_answer and example.messages and example.messages[-1]["role"] == "assistant":
            example.messages.pop()
        _require(self.has_template and (example.answers if self.needs_answer else example.messages))
        self._add_system_and_tools(example)
        return example

    def _shape(self) -> Chat | Text:
        cells = self.cells
        if "text" in self.mapping:
            _require(cells.record.is_whole or folded(self.mapping.settings["text"]) == "{text}")
            return shapes.plain_text(self.mapping.fill("text", cells), cells)
        if "prompt" in self.mapping:
            answer = self.mapping.fill("response", cells) if self.needs_answer else ""
            return self._join(self.mapping.fill("prompt", cells), answer)
        for column in ("messages", "conversations", "conversation"):
            if cells.has_value(column):
                return Chat(self._messages(cells.take(column)))
        for pair in shapes.PAIRS[:4]:
            if cells.has_value(pair.prompt) and (cells.has_column(pair.answer) or not self.needs_answer):
                return self._pair(pair)
        return shapes.read_text_column(cells)

    def _pair(self, pair: shapes.PairColumns) -> Chat | Text:
        prompt = self.cells.take(pair.prompt)
        answer = self.cells.take(pair.answer) if self.needs_answer else None
        if _is_turns(prompt) or _is_turns(answer):
            messages = shapes.as_context(self._turns(prompt, "user"))
            return Chat(messages + self._turns(answer, "assistant") if self.needs_answer else messages)
        parts = [as_text(self._given(self.cells.take(column))) for column in (pair.prompt, *pair.extras)]
        text = "\n\n".join(part for part in parts if part.strip())
        return self._join(text + "\n\n" if pair.extras and not self.has_template else text, as_text(answer))

    def _join(self, prompt: str, answer: str) -> Chat | Text:
        _require(prompt.strip() and (answer.strip() or not self.needs_answer))
        if "reasoning" in self.mapping and self.needs_answer:
            answer = with_reasoning(self.mapping.fill("reasoning", self.cells), answer)
        if not self.has_template:
            return Text(prompt, answer)
        return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])

    def _add_system_and_tools(self, chat: Chat) -> None:
        cells = self.cells
        uses_own_columns = "prompt" not in self.mapping
        system = ""
        if "system" in self.mapping:
            system = self.mapping.fill("system", cells)
            if any(message["role"] == "system" for message in chat.messages):
                cells.note("data.system replaces the row's own system turn.")
            chat.messages = [message for message in chat.messages if message["role"] != "system"]
        elif uses_own_columns and cells.has_value("system") and chat.messages[0]["role"] != "system":
            system = as_text(self._given(cells.take("system")))
        if system.strip():
            chat.messages.insert(0, {"role": "system", "content": system})

        for column in ("tools", "functions"):
            if uses_own_columns and cells.has_value(column) and chat.tools is None:
                tools = parse_if_text(cells.take(column), "") or []
                _require(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools))
                chat.tools = [t if "function" in t else {"type": "function", "function": t} for t in tools] or None

    def _given(self, value: Any) -> Any:
        """A value that goes into the prompt, as it is."""
        if isinstance(value, dict | list) and not is_parts(value):
            self.gave_json = True
        return value

    def _turns(self, cell: Any, role: str) -> list[Message]:
        return self._messages(cell if _is_turns(cell) else [{"role": role, "content": as_text(cell)}])

    def _messages(self, cell: Any) -> list[Message]:
        turns = parse_if_text(cell, "")
        _require(isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns))
        return [self._message(turn) for turn in turns]

    def _message(self, turn: dict[str, Any]) -> Message:
        fields = {folded(key): value for key, value in turn.items() if value is not None}
        speaker = folded(str(fields.pop("role", None) or fields.pop("from", None)))
        _require(speaker in ROLES)
        body = fields.pop("content") if "content" in fields else fields.pop("value", None)
        text, reasoning, calls = ("", "", parse_if_text(body, "")) if speaker == "function_call" else _content(body)

        message: Message = {"role": ROLES[speaker], "content": text}
        weight = fields.pop("weight", 1)
        if message["role"] == "assistant":
            reasoning += "".join(as_text(fields.pop(key, None)) for key in REASONING_KEYS)
            calls = calls or parse_if_text(fields.pop("tool_calls", None) or fields.pop("function_call", None), "")
            _require(weight in (0, 1) and (calls or weight == 0 or text.strip()))
            message["content"] = with_reasoning(reasoning, text)
            if calls:
                message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
            if weight == 0:
                message["weight"] = 0
        else:
            if message["role"] != "tool":  # its reply is JSON today too
                self._given(body)
            _require(body is not None and not (reasoning or calls or fields.get("tool_calls")))
        message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if key in fields}

        unused = [key for key, value in fields.items() if value not in ("", [])]
        self.passed_over.update(key for key in turn if folded(key) in unused and not _is_switch(key, turn[key]))
        if unused:
            self.cells.note(f"keys of messages not used: {', '.join(unused)}.")
        return message


def _require(condition: Any) -> None:
    if not condition:
        raise UserError("refused")


def _is_turns(cell: Any) -> bool:
    if isinstance(cell, str):
        return TURNS_AS_JSON.match(cell) is not None
    if not isinstance(cell, list) or not cell:
        return False
    return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in cell)


def _content(body: Any) -> tuple[str, str, Any]:
    """Text, reasoning and calls."""
    if not isinstance(body, list) or not all(isinstance(part, dict) and "type" in part for part in body):
        return as_text(body), "", None
    text = ""
    reasoning = ""
    calls = []
    for part in body:
        kind = str(part["type"])
        value = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
        _require(value is not None and kind in ("text", "input_text", "output_text", "tool_call", *REASONING_KEYS))
        if kind == "tool_call":
            calls.append(parse_if_text(value, ""))
        elif kind in REASONING_KEYS:
            reasoning += as_text(value)
        else:
            text += as_text(value)
    return text, reasoning, calls


def _call(call: Any) -> dict[str, Any]:
    function: Any = call.get("function", call) if isinstance(call, dict) else None
    _require(isinstance(function, dict) and isinstance(function.get("name"), str))
    arguments = parse_if_text(function.get("arguments", function.get("parameters")), "")
    standard = {"id": call["id"]} if "id" in call else {}
    return standard | {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
