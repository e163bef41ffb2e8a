"""A record -> a conversation. `RowReader.read` does this for every objective and command.

A row has a prompt, and none, one or two answers. A mapping in the config says where each is, or else its columns do:

    {messages}                          a whole chat
    {prompt, completion}                or an instruction and its output. Each is a text, or turns.
    {prompt, chosen, rejected}          a pair
    {chosen, rejected}                  two whole chats or texts. The prompt is what they have in common.
    {text}                              plain text

All of the row that bears on the answer is used, or the row is refused.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from minitune.config import DataConfig
from minitune.data.files.json_files import parse_if_text
from minitune.data.files.record import Record, column_spellings, folded
from minitune.data.images.rows import is_inline, take_images, with_images
from minitune.data.messages import IMAGE_MARK, THINK, Chat, Message, Row, Text, as_context, as_text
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
from minitune.data.rows.joining import Side, as_turns, joined, with_context, with_shared_prompt
from minitune.data.rows.mapping import KEYS, ColumnMapping, column_named
from minitune.data.rows.numbers import SPREADSHEET_ERROR
from minitune.data.rows.parts import is_parts
from minitune.data.rows.spellings import ANSWER_COLUMNS, CHAT_COLUMNS, PAIR_COLUMNS, PAIR_PROMPT_COLUMNS
from minitune.data.rows.tools import read_tools
from minitune.data.templates.template import ChatTemplate
from minitune.errors import UserError

MEDIA_MARKER = re.compile("<(image|video|audio)>")


@dataclass
class Prompt:
    """What a row's answers follow."""

    side: Side
    history: list[Message] = field(default_factory=list)  # Alpaca's earlier turns
    tools: list[dict[str, Any]] | None = None


class RowReader:
    """Reads the rows of one mapping. `form` is one of `ROW_FORMS`: it says how many answers a row must have."""

    def __init__(
        self, config: DataConfig, template: ChatTemplate | None, form: str, trained: Collection[str] | None = None
    ) -> None:
        """`trained` are the columns that a run was trained on, for generating with it."""
        self.config = config
        self.template = template
        self.form = form
        self.mapping = ColumnMapping(config, trained)
        self.chat_column = config.messages and column_named(config.messages)
        self.file_columns: Collection[str] = ()
        self.image_column = config.images and column_named(config.images)
        self.folder = Path()  # where an image's path starts
        self.used_columns: set[str] = set()  # the folded names of those that any row's text was made from

        # The folded names of the columns that a row can be made from, by which a file's header is found.
        self.usable_columns = {name for own in self.mapping.placeholders for name in (own, own.partition(".")[0])}
        if "prompt" not in self.mapping and "text" not in self.mapping:
            self.usable_columns.update(CHAT_COLUMNS, ["text", "system", "tools"], spellings.INPUT_COLUMNS)
            self.usable_columns.update(ANSWER_COLUMNS, *ANSWER_COLUMNS.values(), *PAIR_COLUMNS)
        if self.chat_column:
            self.usable_columns.add(folded(self.chat_column))
        if form in ("pairs", "labels"):
            self.usable_columns.update(*PAIR_COLUMNS, () if "prompt" in self.mapping else PAIR_PROMPT_COLUMNS)
        if form == "labels":
            self.usable_columns.update(
                [folded(column_named(config.label))] if config.label else spellings.LABEL_COLUMNS
            )
        if form == "prompts":
            self.usable_columns.update(spellings.EXPECTED_COLUMNS)

    def fits(self, records: Sequence[Record], keys: Sequence[str] = KEYS) -> bool:
        """Whether these rows have all the columns that those settings name."""
        needed = {braces.column for key in keys for braces in self.mapping.needed(key)}
        if self.chat_column:
            needed.add(folded(self.chat_column))
        return needed <= self.mapping.columns_of(records).keys()

    def begin_file(self, source: str, first_records: Sequence[Record]) -> None:
        self.mapping.begin_file(source, first_records, KEYS)
        columns = column_spellings(first_records)
        self.file_columns = columns.keys()
        if self.chat_column and columns and folded(self.chat_column.partition(".")[0]) not in columns:
            choices = ", ".join(columns.values())
            raise UserError(f"{source}: data.messages names no column of this file. Use one of: {choices}.")

    def prompt_columns(self) -> list[str]:
        """Those of this file that a row's prompt can be made from."""
        for key in ("prompt", "text"):
            if key in self.mapping:
                return [braces.column for braces in self.mapping.form(key).columns]
        usual = [*CHAT_COLUMNS, spellings.GEMINI_CHAT_COLUMN, *ANSWER_COLUMNS, *spellings.INPUT_COLUMNS, "text"]
        return [self.chat_column] if self.chat_column else [name for name in usual if name in self.file_columns]

    def read(self, cells: Cells) -> Row:
        if cells.record.problem:
            raise cells.error(cells.record.problem)
        row = Place(cells, self.config)
        is_single = "response" in self.mapping or self.config.label is not None
        is_pair = "chosen" in self.mapping or (pair_columns(cells) is not None and not is_single)
        if self.form == "pairs" or (self.form == "labels" and is_pair):
            conversations = self._read_pair(row)
        else:
            conversations = [self._read_single(row)]
        conversations = [self._completed(one, row) for one in conversations]
        conversations = [self._with_images(one, row) for one in conversations]
        context = self._read_context(conversations[0], row)
        self._refuse_media(conversations[0], row)
        self._refuse_left_out(conversations[0], row)
        self.used_columns.update(map(folded, cells.taken))

        if self.form == "prompts":
            return replace(self._as_prompts(conversations[0], cells), context=context)
        return Row(conversations, _kept_columns(cells), context=context)

    def _read_context(self, conversation: Chat | Text, row: Place) -> str | None:
        """It may be a whole manual, so it is not kept with each row unless the row changes it."""
        if "context" not in self.mapping:
            return None
        if isinstance(conversation, Text):
            raise row.cells.error(
                "distill.context is a system turn, and this row goes through no chat template. "
                "Give it a prompt, and the model a template in data.chat_template."
            )
        context = self._fill("context", row)
        return None if context == self.mapping.settings["context"] else context

    def _as_prompts(self, conversation: Chat | Text, cells: Cells) -> Row:
        """Each of a chat's answers is asked for, unless it ends in a question or a column has the right answer."""
        given = [] if "response" in self.mapping else map(cells.peek, spellings.EXPECTED_COLUMNS)
        expected = next((as_text(cell).strip() for cell in given if not is_empty(cell)), None)
        own = conversation.answer if isinstance(conversation, Text) else conversation.messages[-1]["content"]
        error = SPREADSHEET_ERROR.fullmatch(expected or own.strip())
        if error:
            raise cells.error(f"the answer is {error[0]}, a spreadsheet's error. Mend its formula, or remove the row.")
        if isinstance(conversation, Text):
            return Row([conversation], _kept_columns(cells), expected)
        turns = conversation.messages
        if turns[-1]["role"] == "assistant" and own.rstrip().endswith(THINK):
            raise cells.error("this chat ends in a begun answer, which minitune cannot continue. Remove that turn.")
        if expected is not None or turns[-1]["role"] != "assistant":
            conversation = with_context(conversation, len(turns) - 1)
        texts = [IMAGE_MARK.sub("", turn["content"]) for turn in turns]
        is_text = "prompt" not in self.mapping and cells.peek("prompt") in texts
        return Row([conversation], _kept_columns(cells), expected, prompt_is_text=is_text)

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
        return None if column is None else read_answer(*_take(row, column))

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
            chosen, rejected = (read_answer(*_take(row, column)) for column in _require_pair_columns(cells))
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
        value, place = _take(row, column)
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

        parts = [read_text(*_take(row, own)) for own in (column, *spellings.INPUT_COLUMNS)]
        ending = "" if self.template else "\n\n"  # nothing else would part an instruction from its answer
        return Prompt("\n\n".join(part for part in parts if part.strip()) + ending, read_history(row))

    def _read_mapped_prompt(self, row: Place) -> Prompt:
        column = self.mapping.sole_column("prompt")
        if column is not None:
            value, place = _take(row, column)
            if is_turns(value):
                return Prompt(as_context(read_turns(value, place)))
        return Prompt(self._fill("prompt", row))

    def _read_mapped_answer(self, key: str, row: Place) -> Side:
        column = self.mapping.sole_column(key)
        if column is not None:
            value, place = _take(row, column)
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
            self._refuse_if_templated(prompt.side, answer if isinstance(answer, str) else "", cells, is_turn=False)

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

    # What every conversation gets, and what none may have.

    def _completed(self, conversation: Chat | Text, row: Place) -> Chat | Text:
        cells = row.cells
        if isinstance(conversation, Text):
            if "system" in self.mapping:
                raise cells.error(
                    "data.system is set, but this row goes through no chat template, so it has no system turn. "
                    "Move that text into data.prompt or data.text, or set `system` only in the other sources."
                )
            return conversation

        if self.template is None:
            raise cells.error(
                "a list of turns needs a chat template, and there is none. "
                "Set data.chat_template to a .jinja file, or use a chat model with data.chat_template=auto."
            )
        if self.form != "prompts" and not conversation.answers:
            raise cells.error("this chat has no assistant turn to learn from. Add one, or remove the row.")
        if all(turn["role"] == "assistant" for turn in conversation.messages) and self.form == "prompts":
            raise cells.error("this chat has no turn to answer. Add one, or remove the row.")
        for turn in conversation.messages:
            if turn["role"] == "user":
                self._refuse_if_templated(turn["content"], "", cells, is_turn=True)

        # A data.prompt that is made of text has said which columns count.
        column = self.mapping.sole_column("prompt")
        has_own = "prompt" not in self.mapping or (column is not None and is_turns(_take(row, column)[0]))
        tools = conversation.tools
        for column in cells.among(spellings.TOOLS_COLUMNS if has_own else ()):
            tools = tools or read_tools(*_take(row, column))
        return Chat(self._with_system(conversation.messages, row, has_own), tools, _read_variables(row))

    def _with_system(self, turns: list[Message], row: Place, has_own: bool) -> list[Message]:
        """From `data.system`, or else from the row's own column."""
        system = ""
        column = next(iter(row.cells.among(spellings.SYSTEM_COLUMNS)), None)
        if "system" in self.mapping:
            system = self._fill("system", row)
            if any(turn["role"] == "system" for turn in turns):
                row.cells.note("data.system replaces the row's own system turn.")
            turns = [turn for turn in turns if turn["role"] != "system"]
        elif has_own and column and turns[0]["role"] != "system":
            place = row.at(f"`{column}`")
            system = read_text(decoded(row.cells.take(column), place, parts_too=True), place)
        return [{"role": "system", "content": system}, *turns] if system.strip() else turns

    def _refuse_if_templated(self, prompt: str, answer: str, cells: Cells, is_turn: bool) -> None:
        if self.template and self.template.has_written(prompt, answer, is_turn):
            raise cells.error(
                "this prompt already has the chat template's turn markers, and would get them a second time. "
                "Set data.chat_template=none to take the text as it is, or remove the markers."
            )

    def _with_images(self, conversation: Chat | Text, row: Place) -> Chat | Text:
        """A mapping, or plain text, leaves other columns out on purpose. So there, data.images must name theirs."""
        cells = row.cells
        columns = [self.image_column] if self.image_column else []
        if not columns and "prompt" not in self.mapping and not _is_plain(conversation):
            columns = [column for column in cells.among(spellings.IMAGE_COLUMNS) if _has_media(row, column)]
        given = [image for column in columns for image in take_images(cells, column)]
        return with_images(conversation, given, self.template.images if self.template else None, self.folder, cells)

    def _refuse_media(self, conversation: Chat | Text, row: Place) -> None:
        """Any other that the text has a place for, or that no mapping leaves out."""
        for column in row.cells.among(spellings.MEDIA_COLUMNS):
            if not _has_media(row, column) or column in map(folded, row.cells.taken):
                continue
            if MEDIA_MARKER.search(repr(conversation)) or not (_is_plain(conversation) or "prompt" in self.mapping):
                row.cells.take(column)  # it decides the row's fate
                why = (
                    f"data.images={column} is not set"
                    if column in spellings.IMAGE_COLUMNS
                    else "minitune cannot read it"
                )
                raise row.cells.error(
                    f"`{column}` goes with this row, and {why}. "
                    f"To train on the text alone, set data.ignore_keys=[{column}]."
                )

    def _refuse_left_out(self, conversation: Chat | Text, row: Place) -> None:
        """A part of the prompt that this shape of row has no place for. Under GRPO, it may be for a reward."""
        if "prompt" in self.mapping or "text" in self.mapping or self.form == "prompts":
            return
        cells = row.cells
        taken = set(map(folded, cells.taken))
        columns = cells.among(spellings.INPUT_COLUMNS) if "prompt" in taken else []
        if isinstance(conversation, Chat) and isinstance(cells.peek("history"), list):
            columns.append("history")
        for column in columns:
            cell = cells.peek(column)
            texts = [conversation.prompt] if isinstance(conversation, Text) else conversation.contents
            is_in_prompt = any(as_text(cell).strip() in text for text in texts)
            if cell and not (column in taken or is_in_prompt or row.ignores(column)):
                cells.take(column)  # it decides the row's fate
                raise cells.error(
                    f"`{column}` is no part of this row's prompt. Map it in data.prompt, "
                    f"or to leave it out, set data.ignore_keys=[{column}]."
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


def _take(row: Place, column: str) -> tuple[Any, Place]:
    """A cell, with any turns in it decoded, and its place."""
    place = row.at(f"`{column}`")
    return decoded(row.cells.take(column), place), place


def _take_turns(row: Place, column: str) -> list[Message]:
    return read_turns(row.cells.take(column), row.at(f"`{column}`"))


def _kept_columns(cells: Cells) -> dict[str, Any]:
    return {name: cell for name, cell in cells.record.columns.items() if not is_inline(cell)}


def _has_media(row: Place, column: str) -> bool:
    cell = row.cells.peek(column)
    return not (is_empty(cell) or isinstance(cell, int | float) or row.ignores(column))


def _is_plain(conversation: Chat | Text) -> bool:
    return isinstance(conversation, Text) and not conversation.prompt


def _is_whole_chat(side: Side) -> bool:
    return isinstance(side, list) and side[0]["role"] in ("system", "user")


def _plain_text(text: str, cells: Cells) -> Text:
    if cells.record.is_whole:
        _require_text(text, "text to learn", cells)
    return Text("", text, cells.record.starts, cells.record.ends)


def _require_text(side: Side, part: str, cells: Cells) -> None:
    if isinstance(side, str) and not side.strip():
        raise cells.error(f"the {part} is empty. Fill it in, or remove the row.")


def _read_variables(row: Place) -> dict[str, Any]:
    """What the row itself sets for the template, such as `enable_thinking`."""
    place = row.at("`chat_template_kwargs`")
    variables = parse_if_text(row.cells.take("chat_template_kwargs"), str(place))
    if not isinstance(variables, dict | None):
        raise place.error('is not an object. Write it as {"enable_thinking": false}.')
    return variables or {}
