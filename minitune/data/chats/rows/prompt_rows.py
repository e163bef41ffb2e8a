"""A row -> its prompt alone, for the model to answer. The row needs no answer, and one that it has is left out."""

from collections.abc import Iterable

from minitune.config import DataConfig
from minitune.data.chats.messages import Chat, Message
from minitune.data.chats.rows import shapes
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.fields import Place
from minitune.data.chats.rows.legacy_rows import read_legacy_row
from minitune.data.chats.rows.mapping import ColumnMapping
from minitune.data.chats.rows.shapes import Side, Text
from minitune.data.chats.rows.spellings import CHAT_COLUMNS
from minitune.data.chats.rows.turn_markers import TurnMarkers
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.files.record import Record


class PromptReader:
    """Reads the same shapes as `RowReader`, as far as the answer."""

    def __init__(self, config: DataConfig, template: ChatTemplate | None) -> None:
        self.config = config
        self.mapping = ColumnMapping(config)
        self.has_template = template is not None
        self.turn_markers = TurnMarkers(template) if template else None
        self.usable_columns = shapes.usable_columns(config, self.mapping)
        self.chat_columns: tuple[str, ...] = CHAT_COLUMNS
        if config.messages is not None:  # a file of prompts need not have the training data's column
            self.chat_columns = (shapes.messages_column(config.messages), *CHAT_COLUMNS)

    def begin_file(self, source: str, first_records: Iterable[Record]) -> None:
        self.mapping.begin_file(source, first_records, ("prompt", "text", "system"))

    def read(self, cells: Cells) -> Chat | Text:
        row = Place(cells, self.config)
        if self.config.legacy:
            return read_legacy_row(row, self._read, self.mapping, self.has_template, needs_answer=False)
        return self._read(row)

    def _read(self, row: Place) -> Chat | Text:
        prompt = self._read_shape(row)
        if isinstance(prompt, Chat):
            shapes.require_template(self.has_template, row.cells)
            while prompt.messages and prompt.messages[-1]["role"] == "assistant":
                prompt.messages.pop()
            if not prompt.messages:
                raise row.cells.error("this chat has no turn to answer. Add one, or remove the row.")
        shapes.add_system_and_tools(prompt, row, self.mapping)
        return prompt

    def _read_shape(self, row: Place) -> Chat | Text:
        if "text" in self.mapping:
            return shapes.read_mapped_text(row, self.mapping)
        if "prompt" in self.mapping:
            return self._ask(shapes.read_mapped_prompt(row, self.mapping), [], row.cells)

        chat = shapes.read_chat(row, self.chat_columns)
        if chat is not None:
            return chat
        for pair in shapes.PAIRS:
            if row.cells.has_value(pair.prompt):
                return self._ask(shapes.read_prompt(row, pair, self.has_template), shapes.read_history(row), row.cells)
        return shapes.read_gemini_chat(row) or shapes.read_text_column(row.cells)

    def _ask(self, prompt: Side, history: list[Message], cells: Cells) -> Chat | Text:
        if isinstance(prompt, str):
            shapes.require_text(prompt, "prompt", cells)
            if self.turn_markers:
                self.turn_markers.refuse_if_written(prompt, "", cells)
        messages = history + shapes.as_turns(prompt, "user")
        if not self.has_template and [message["role"] for message in messages] == ["user"]:
            return Text(messages[0]["content"], "")
        return Chat(messages)
