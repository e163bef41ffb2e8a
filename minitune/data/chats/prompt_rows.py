"""A row -> its prompt alone, for the model to answer. The row needs no answer, and one that it has is left out."""

from collections.abc import Iterable

from minitune.config import DataConfig
from minitune.data.chats import shapes
from minitune.data.chats.cells import Cells
from minitune.data.chats.mapping import ColumnMapping
from minitune.data.chats.messages import Chat
from minitune.data.chats.shapes import Text
from minitune.data.files.record import Record


class PromptReader:
    """Reads the same shapes as `RowReader`, as far as the answer."""

    def __init__(self, config: DataConfig, has_template: bool) -> None:
        self.mapping = ColumnMapping(config)
        self.has_template = has_template
        self.usable_columns = shapes.usable_columns(self.mapping)

    def begin_file(self, source: str, first_records: Iterable[Record]) -> None:
        self.mapping.begin_file(source, first_records, ("prompt", "text", "system"))

    def read(self, cells: Cells) -> Chat | Text:
        row = self._read_shape(cells)
        if isinstance(row, Chat):
            shapes.require_template(self.has_template, cells)
            while row.messages and row.messages[-1]["role"] == "assistant":
                row.messages.pop()
            if not row.messages:
                raise cells.error("this chat has no turn to answer. Add one, or remove the row.")
        shapes.add_system_and_tools(row, cells, self.mapping)
        return row

    def _read_shape(self, cells: Cells) -> Chat | Text:
        if "text" in self.mapping:
            return shapes.read_mapped_text(cells, self.mapping)
        if "prompt" in self.mapping:
            return self._ask(self.mapping.fill("prompt", cells), cells)

        chat = shapes.read_chat(cells)
        if chat is not None:
            return chat
        for pair in shapes.PAIRS:
            if not cells.has_value(pair.prompt):
                continue
            if shapes.is_turns(cells.take(pair.prompt)):
                return Chat(shapes.read_prompt_turns(cells, pair))
            return self._ask(shapes.read_prompt_text(cells, pair, self.has_template), cells)
        return shapes.read_text_column(cells)

    def _ask(self, prompt: str, cells: Cells) -> Chat | Text:
        shapes.require_text(prompt, "prompt", cells)
        if not self.has_template:
            return Text(prompt, "")
        return Chat([{"role": "user", "content": prompt}])
