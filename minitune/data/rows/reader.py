"""A record -> a conversation. `RowReader.read` does this for every objective and command.

shapes.py finds the prompt and the answers. Here they get their system turn, tools and images.
All of the row that bears on the answer is used, or the row is refused.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from minitune.config import DataConfig
from minitune.data.files.json_files import parse_if_text
from minitune.data.files.record import Record, column_spellings, folded
from minitune.data.images.rows import is_inline, take_images, with_images
from minitune.data.messages import IMAGE_MARK, THINK, Chat, Message, Row, Text, as_text
from minitune.data.rows import spellings
from minitune.data.rows.cell_values import TextCells, decoded, is_turns, read_text
from minitune.data.rows.cells import Cells
from minitune.data.rows.fields import Place, is_empty
from minitune.data.rows.joining import with_context
from minitune.data.rows.mapping import KEYS, ColumnMapping, column_named
from minitune.data.rows.numbers import SPREADSHEET_ERROR
from minitune.data.rows.shapes import Shapes, take_cell
from minitune.data.rows.spellings import ANSWER_COLUMNS, CHAT_COLUMNS, PAIR_COLUMNS, PAIR_PROMPT_COLUMNS
from minitune.data.rows.tools import read_tools
from minitune.data.templates.template import ChatTemplate
from minitune.errors import UserError

MEDIA_MARKER = re.compile("<(image|video|audio)>")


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
        self.shapes = Shapes(self.mapping, template, form, self.chat_column)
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
        self.shapes.file_columns = columns.keys()
        if self.chat_column and columns and folded(self.chat_column.partition(".")[0]) not in columns:
            choices = ", ".join(columns.values())
            raise UserError(f"{source}: data.messages names no column of this file. Use one of: {choices}.")

    def prompt_columns(self) -> list[str]:
        """Those of this file that a row's prompt can be made from."""
        for key in ("prompt", "text"):
            if key in self.mapping:
                return [braces.column for braces in self.mapping.form(key).columns]
        usual = [*CHAT_COLUMNS, spellings.GEMINI_CHAT_COLUMN, *ANSWER_COLUMNS, *spellings.INPUT_COLUMNS, "text"]
        return [self.chat_column] if self.chat_column else [name for name in usual if name in self.shapes.file_columns]

    def read(self, cells: Cells) -> Row:
        if cells.record.problem:
            raise cells.error(cells.record.problem)
        row = Place(cells, self.config)
        conversations = [self._completed(one, row) for one in self.shapes.read(row)]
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
        context = self.mapping.fill("context", TextCells(row))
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
                self.shapes.refuse_if_templated(turn["content"], "", cells, is_turn=True)

        # A data.prompt that is made of text has said which columns count.
        column = self.mapping.sole_column("prompt")
        has_own = "prompt" not in self.mapping or (column is not None and is_turns(take_cell(row, column)[0]))
        tools = conversation.tools
        for column in cells.among(spellings.TOOLS_COLUMNS if has_own else ()):
            tools = tools or read_tools(*take_cell(row, column))
        return Chat(self._with_system(conversation.messages, row, has_own), tools, _read_variables(row))

    def _with_system(self, turns: list[Message], row: Place, has_own: bool) -> list[Message]:
        """From `data.system`, or else from the row's own column."""
        system = ""
        column = next(iter(row.cells.among(spellings.SYSTEM_COLUMNS)), None)
        if "system" in self.mapping:
            system = self.mapping.fill("system", TextCells(row))
            if any(turn["role"] == "system" for turn in turns):
                row.cells.note("data.system replaces the row's own system turn.")
            turns = [turn for turn in turns if turn["role"] != "system"]
        elif has_own and column and turns[0]["role"] != "system":
            place = row.at(f"`{column}`")
            system = read_text(decoded(row.cells.take(column), place, parts_too=True), place)
        return [{"role": "system", "content": system}, *turns] if system.strip() else turns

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


def _kept_columns(cells: Cells) -> dict[str, Any]:
    return {name: cell for name, cell in cells.record.columns.items() if not is_inline(cell)}


def _has_media(row: Place, column: str) -> bool:
    cell = row.cells.peek(column)
    return not (is_empty(cell) or isinstance(cell, int | float) or row.ignores(column))


def _is_plain(conversation: Chat | Text) -> bool:
    return isinstance(conversation, Text) and not conversation.prompt


def _read_variables(row: Place) -> dict[str, Any]:
    """What the row itself sets for the template, such as `enable_thinking`."""
    place = row.at("`chat_template_kwargs`")
    variables = parse_if_text(row.cells.take("chat_template_kwargs"), str(place))
    if not isinstance(variables, dict | None):
        raise place.error('is not an object. Write it as {"enable_thinking": false}.')
    return variables or {}
