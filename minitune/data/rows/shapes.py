"""The shapes of a row: where its prompt and its answers are.

A row has a prompt, and none, one or two answers. A mapping in the config says where each is, or else its columns do:

    {messages}                          a whole chat
    {prompt, completion}                or an instruction and its output. Each is a text, or turns.
    {prompt, chosen, rejected}          a pair
    {chosen, rejected}                  two whole chats or texts. The prompt is what they have in common.
    {text}                              plain text
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from minitune.data.files.record import folded
from minitune.data.messages import Chat, Message, Text, as_context, as_text
from minitune.data.rows import spellings
from minitune.data.rows.assistant_turns import with_reasoning_once
from minitune.data.rows.cell_values import (
    TextCells,
    decoded,
    is_turns,
    read_answer,
    read_history,
    read_text,
    read_turns,
)
from minitune.data.rows.cells import Cells
from minitune.data.rows.fields import Fields, Place, is_empty
from minitune.data.rows.joining import Side, as_turns, joined, with_shared_prompt
from minitune.data.rows.mapping import ColumnMapping
from minitune.data.rows.parts import is_parts
from minitune.data.rows.spellings import ANSWER_COLUMNS, CHAT_COLUMNS, PAIR_COLUMNS, PAIR_PROMPT_COLUMNS
from minitune.data.rows.tools import read_tools
from minitune.data.templates.template import ChatTemplate


@dataclass
class Prompt:
    """What a row's answers follow."""

    side: Side
    history: list[Message] = field(default_factory=list)  # Alpaca's earlier turns
    tools: list[dict[str, Any]] | None = None


@dataclass
class Shapes:
    """Finds a row's conversations. `form` says how many answers it must have."""

    mapping: ColumnMapping
    template: ChatTemplate | None
    form: str
    chat_column: str | None  # the one that data.messages names
    file_columns: Collection[str] = ()  # the folded names of those that this file has

    def read(self, row: Place) -> list[Chat | Text]:
        is_single = "response" in self.mapping or row.config.label is not None
        is_pair = "chosen" in self.mapping or (pair_columns(row.cells) is not None and not is_single)
        if self.form == "pairs" or (self.form == "labels" and is_pair):
            return self._read_pair(row)
        return [self._read_single(row)]

    # A row with one answer, or none.

    def _read_single(self, row: Place) -> Chat | Text:
        cells = row.cells
        if "text" in self.mapping:
            if not cells.record.is_whole and folded(self.mapping.settings["text"]) != "{text}":
                raise cells.error("data.text cannot be put around so long a text file. Remove data.text.")
            return _plain_text(self._fill("text", row), cells)
        if "prompt" in self.mapping:
            return self._join(self._read_mapped_prompt(row), self._read_answer(row, ()), row)

        turns = self._read_chat(row)
        if turns is not None:
            return self._with_answer(turns, row)
        for column, answer_columns in ANSWER_COLUMNS.items():
            has_answer = "response" in self.mapping or any(map(cells.has_column, answer_columns))
            if cells.has_value(column) and (has_answer or self.form == "prompts"):
                return self._join(self._read_prompt(row, column), self._read_answer(row, answer_columns), row)
        contents = decoded(cells.peek(spellings.GEMINI_CHAT_COLUMN), row.at(f"`{spellings.GEMINI_CHAT_COLUMN}`"))
        if is_turns(contents):
            return self._with_answer(_take_turns(row, spellings.GEMINI_CHAT_COLUMN), row)
        return self._read_text_column(cells)

    def _with_answer(self, turns: list[Message], row: Place) -> Chat | Text:
        """A chat's last answer may be in a column of its own."""
        while "response" in self.mapping and turns and turns[-1]["role"] == "assistant":
            if self.form != "prompts":
                raise row.cells.error("this chat ends with an answer, and data.response is another. Remove one.")
            turns = turns[:-1]  # some model's try, where data.response is the right answer
        is_open = turns and turns[-1]["role"] != "assistant"
        answer = self._read_answer(row, ANSWER_COLUMNS["prompt"]) if is_open else None
        if answer:
            return self._join(Prompt(as_context(turns)), answer, row)
        return Chat(self._with_reasoning(turns, row))

    def _read_answer(self, row: Place, columns: Sequence[str]) -> Side | None:
        if "response" in self.mapping:
            return self._read_mapped_answer("response", row)
        column = next(filter(row.cells.has_column, columns), None)
        return None if column is None else read_answer(*take_cell(row, column))

    def _read_text_column(self, cells: Cells) -> Text:
        """Plain text is the last shape to be tried, so a row that has none is of no known shape."""
        if not cells.has_value("text"):
            for column in (*CHAT_COLUMNS, *ANSWER_COLUMNS):
                if cells.has_column(column) and not cells.has_value(column):
                    raise cells.error(f"`{column}` is null. Fill it in, or remove the row.")
        columns = ", ".join(cells.record.columns) or "(none)"
        if "response" in self.mapping or (self.form == "prompts" and not cells.has_column("text")):
            raise cells.error(
                f"cannot find a prompt among the columns {columns}. "
                'Give each row `prompt` or `messages`, or map yours, as in data.prompt="{question}".'
            )
        if not cells.has_column("text"):
            raise cells.error(
                f"cannot tell what to train on from the columns {columns}. "
                "Give each row `messages`, `text`, `prompt` and `completion`, or `instruction` and `output`; or map "
                'yours, as in data.prompt="{question}" data.response="{answer}".'
            )
        text = cells.take("text")
        if not isinstance(text, str | None):
            raise cells.error(f"`text` is {as_text(text)[:40]}, not text. Make it a string.")
        return _plain_text(text or "", cells)

    # A pair.

    def _read_pair(self, row: Place) -> list[Chat | Text]:
        cells = row.cells
        if "chosen" in self.mapping:
            chosen, rejected = (self._read_mapped_answer(key, row) for key in ("chosen", "rejected"))
        else:
            chosen, rejected = (read_answer(*take_cell(row, column)) for column in _require_pair_columns(cells))
        for name, answer in (("chosen", chosen), ("rejected", rejected)):
            _require_text("" if answer == "[]" else answer, f"{name} answer", cells)

        are_whole_chats = _is_whole_chat(chosen) and _is_whole_chat(rejected)
        prompt = self._find_prompt_of_pair(row, are_whole_chats)
        if prompt is None and isinstance(chosen, list) and _is_whole_chat(chosen) and not are_whole_chats:
            # ms-swift's pairs are a chat, and another reply to its last question.
            start = max(i + 1 for i, turn in enumerate(chosen) if turn["role"] in ("system", "user"))
            prompt = Prompt(as_context(chosen[:start]))
            chosen = chosen[start:]

        if prompt is not None:
            prompt.history = as_context(prompt.history)
            pair = [self._join(prompt, answer, row) for answer in (chosen, rejected)]
        elif are_whole_chats:
            pair = [Chat(as_turns(answer, "assistant")) for answer in (chosen, rejected)]
        elif isinstance(chosen, str) and isinstance(rejected, str):
            pair = self._whole_texts(chosen, rejected, cells)
        else:
            raise cells.error("this pair has no prompt. Add `prompt`, or name its column in data.prompt.")
        return with_shared_prompt(pair, cells) if are_whole_chats else pair

    def _find_prompt_of_pair(self, row: Place, are_whole_chats: bool) -> Prompt | None:
        """Beside whole chats, a column of text is only a copy of their question."""
        cells = row.cells
        if "prompt" in self.mapping:
            return self._read_mapped_prompt(row)
        columns = cells.among(PAIR_PROMPT_COLUMNS)
        turns = None if are_whole_chats and not self.chat_column else self._read_chat(row)
        if turns and turns[-1]["role"] != "assistant":
            return Prompt(as_context(turns))
        if turns is not None and (self.chat_column or not columns):
            raise cells.error("the chat that is this pair's prompt is empty, or ends with an answer. Remove that turn.")
        for column in columns:
            if not are_whole_chats or is_turns(decoded(cells.peek(column), row.at(f"`{column}`"))):
                return self._read_prompt(row, column)
        return None

    def _whole_texts(self, chosen: str, rejected: str, cells: Cells) -> list[Chat | Text]:
        """Only a file with no prompts has them."""
        for column in (*PAIR_PROMPT_COLUMNS, *CHAT_COLUMNS):
            if column in self.file_columns or cells.has_column(column):
                raise cells.error(f"`{column}` is null or missing. Fill it in, or remove the row.")
        others = [column for column in cells.unused() if isinstance(cells.peek(column), str)]
        if others and not commonprefix([chosen, rejected]).strip():
            raise cells.error(
                "this pair has no prompt, and its two texts begin differently. "
                f'Name its column, as in data.prompt="{{{others[0]}}}".'
            )
        cells.note("with no prompt column, the two texts are taken as plain text, and split where they first differ.")
        return [Text("", chosen), Text("", rejected)]

    # The parts of either.

    def _read_chat(self, row: Place) -> list[Message] | None:
        if self.chat_column and not row.cells.has_value(self.chat_column):
            raise row.cells.error(f"`{self.chat_column}` is null or missing. Fill it in, or remove the row.")
        for column in [self.chat_column] if self.chat_column else CHAT_COLUMNS:
            if row.cells.has_value(column) and column not in map(folded, row.cells.taken):
                return _take_turns(row, column)
        return None

    def _read_prompt(self, row: Place, column: str) -> Prompt:
        value, place = take_cell(row, column)
        if isinstance(value, dict) and "messages" in value:  # a request, as OpenAI's pairs have it
            fields = Fields(value, place)
            turns = read_turns(fields.take(["messages"]), place)
            tools = read_tools(fields.take(spellings.TOOLS_COLUMNS), place.inside("`tools`"))
            fields.take_all(["parallel_tool_calls", "tool_choice"])  # they steer a server, and are in no prompt
            fields.finish()
            return Prompt(as_context(turns), tools=tools)
        if is_turns(value):
            return Prompt(as_context(read_turns(value, place)), read_history(row))
        if column != "instruction":
            return Prompt(read_text(value, place), read_history(row))

        parts = [read_text(*take_cell(row, own)) for own in (column, *spellings.INPUT_COLUMNS)]
        ending = "" if self.template else "\n\n"  # nothing else would part an instruction from its answer
        return Prompt("\n\n".join(part for part in parts if part.strip()) + ending, read_history(row))

    def _read_mapped_prompt(self, row: Place) -> Prompt:
        column = self.mapping.sole_column("prompt")
        if column is not None:
            value, place = take_cell(row, column)
            if is_turns(value):
                return Prompt(as_context(read_turns(value, place)))
        return Prompt(self._fill("prompt", row))

    def _read_mapped_answer(self, key: str, row: Place) -> Side:
        column = self.mapping.sole_column(key)
        if column is not None:
            value, place = take_cell(row, column)
            if is_turns(value) or is_parts(value):
                return read_answer(value, place)
        return self._fill(key, row)

    def _fill(self, key: str, row: Place) -> str:
        return self.mapping.fill(key, TextCells(row))

    def _join(self, prompt: Prompt, answer: Side | None, row: Place) -> Chat | Text:
        """The prompt's turns and the answer's, or with no template, the two texts as they are."""
        cells = row.cells
        _require_text(prompt.side, "prompt", cells)
        if self.form != "prompts":
            _require_text(answer or "", "answer", cells)
        elif isinstance(prompt.side, list) and prompt.side and prompt.side[-1]["role"] == "assistant":
            raise cells.error(
                "this prompt ends in an assistant's turn, which minitune cannot continue. "
                "Remove that turn, or if it is the row's answer, name the column in data.messages."
            )
        if isinstance(prompt.side, str):
            self.refuse_if_templated(prompt.side, answer if isinstance(answer, str) else "", cells, is_turn=False)

        answer_turns = [] if is_empty(answer) else as_turns(answer or "", "assistant")
        turns = joined(as_turns(prompt.side, "user"), answer_turns, self.mapping, cells)
        turns = self._with_reasoning([*prompt.history, *turns], row) if answer_turns else [*prompt.history, *turns]
        is_two_texts = [turn["role"] for turn in turns] in (["user"], ["user", "assistant"])
        if self.template is None and is_two_texts and turns[-1].keys().isdisjoint(["tool_calls", "weight"]):
            return Text(turns[0]["content"], turns[1]["content"] if answer_turns else "")
        return Chat(turns, prompt.tools)

    def _with_reasoning(self, turns: list[Message], row: Place) -> list[Message]:
        """A column of it goes before the last answer. Beside a pair, it is a judge's, and is left out."""
        reasonings = []
        if "reasoning" in self.mapping:
            reasonings.append(self._fill("reasoning", row))
        elif "response" not in self.mapping and "chosen" not in self.mapping and pair_columns(row.cells) is None:
            for column in row.cells.among(spellings.REASONING_COLUMNS):
                cell = row.cells.peek(column)
                is_reasoning = isinstance(cell, str) and folded(cell[:10]) not in spellings.SWITCH_WORDS
                if is_reasoning and not row.ignores(column):
                    reasonings.append(row.cells.take(column))
        last = max((i for i, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
        if not reasonings or last is None:
            return turns
        content = with_reasoning_once(reasonings, turns[last]["content"], row.at("the answer"))
        return [*turns[:last], turns[last] | {"content": content}, *turns[last + 1 :]]

    def refuse_if_templated(self, prompt: str, answer: str, cells: Cells, is_turn: bool) -> None:
        if self.template and self.template.has_written(prompt, answer, is_turn):
            raise cells.error(
                "this prompt already has the chat template's turn markers, and would get them a second time. "
                "Set data.chat_template=none to take the text as it is, or remove the markers."
            )


def pair_columns(cells: Cells) -> tuple[str, str] | None:
    for columns in PAIR_COLUMNS:
        if columns[1] in cells.spellings and columns[0] in cells.spellings and any(map(cells.has_value, columns)):
            return columns
    return None


def _require_pair_columns(cells: Cells) -> tuple[str, str]:
    columns = pair_columns(cells)
    if columns is not None:
        return columns
    if any(map(cells.has_column, spellings.LABEL_COLUMNS)):
        raise cells.error(
            "this row has a label, and no second answer to compare with. For such rows, set train.objective=kto."
        )
    raise cells.error(
        f"cannot find a pair of answers among the columns {', '.join(cells.record.columns) or '(none)'}. Give each row "
        '`chosen` and `rejected`, or map yours, as in data.prompt="{question}" data.chosen="{good}" '
        'data.rejected="{bad}". For rows with one answer, set train.objective=sft.'
    )


def take_cell(row: Place, column: str) -> tuple[Any, Place]:
    """A cell, with any turns in it decoded, and its place."""
    place = row.at(f"`{column}`")
    return decoded(row.cells.take(column), place), place


def _take_turns(row: Place, column: str) -> list[Message]:
    return read_turns(row.cells.take(column), row.at(f"`{column}`"))


def _is_whole_chat(side: Side) -> bool:
    return isinstance(side, list) and side[0]["role"] in ("system", "user")


def _plain_text(text: str, cells: Cells) -> Text:
    if cells.record.is_whole:
        _require_text(text, "text to learn", cells)
    return Text("", text, cells.record.starts, cells.record.ends)


def _require_text(side: Side, part: str, cells: Cells) -> None:
    if isinstance(side, str) and not side.strip():
        raise cells.error(f"the {part} is empty. Fill it in, or remove the row.")
