"""A row of training data -> what it says: a chat, a prompt with its answer, or plain text."""

from collections.abc import Iterable

from minitune.config import DataConfig
from minitune.data.chats import shapes
from minitune.data.chats.cells import Cells
from minitune.data.chats.mapping import KEYS, ColumnMapping
from minitune.data.chats.messages import Chat, as_text, with_reasoning
from minitune.data.chats.shapes import PairColumns, Text
from minitune.data.files.record import Record, folded


class RowReader:
    """Reads rows that have something to learn in them, by the config's mapping or else by their own shape."""

    def __init__(self, config: DataConfig, has_template: bool) -> None:
        self.mapping = ColumnMapping(config)
        self.has_template = has_template
        self.usable_columns = shapes.usable_columns(self.mapping)
        self.used_columns: set[str] = set()  # the folded names of those that any row's text was made from

    def begin_file(self, source: str, first_records: Iterable[Record]) -> None:
        self.mapping.begin_file(source, first_records, KEYS)

    def read(self, cells: Cells) -> Chat | Text:
        row = self._read_shape(cells)
        if isinstance(row, Chat):
            shapes.require_template(self.has_template, cells)
            if not row.answers:
                raise cells.error("this chat has no assistant turn to learn from. Add one, or remove the row.")
        shapes.add_system_and_tools(row, cells, self.mapping)
        self.used_columns.update(folded(column) for column in cells.taken)
        return row

    def _read_shape(self, cells: Cells) -> Chat | Text:
        # A mapping in the config applies to every row.
        if "text" in self.mapping:
            return shapes.read_mapped_text(cells, self.mapping)
        if "prompt" in self.mapping:
            answer = self.mapping.fill("response", cells)
            prompt = self.mapping.fill("prompt", cells)
            return self._join(prompt, answer, cells)

        # Without one, the row's columns say which shape it has.
        chat = shapes.read_chat(cells)
        if chat is not None:
            return chat
        for pair in shapes.PAIRS:
            if cells.has_value(pair.prompt) and cells.has_column(pair.answer):
                return self._read_pair(pair, cells)
        return shapes.read_text_column(cells)

    def _read_pair(self, pair: PairColumns, cells: Cells) -> Chat | Text:
        prompt = cells.take(pair.prompt)
        answer = cells.take(pair.answer)
        if shapes.is_turns(prompt) or shapes.is_turns(answer):
            prompt_turns = shapes.read_prompt_turns(cells, pair)
            answer_turns = shapes.read_turns(cells, pair.answer, "assistant")
            return Chat(prompt_turns + answer_turns)
        prompt_text = shapes.read_prompt_text(cells, pair, self.has_template)
        return self._join(prompt_text, as_text(answer), cells)

    def _join(self, prompt: str, answer: str, cells: Cells) -> Chat | Text:
        """A user's turn and the assistant's, or with no template, the two texts as they are."""
        shapes.require_text(prompt, "prompt", cells)
        shapes.require_text(answer, "answer", cells)
        if "reasoning" in self.mapping:
            answer = with_reasoning(self.mapping.fill("reasoning", cells), answer)
        if not self.has_template:
            return Text(prompt, answer)
        return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])
