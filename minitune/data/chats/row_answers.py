"""A row's own answer as text, to set beside the one that the model writes."""

from minitune.data.chats.encoder import Encoder
from minitune.data.chats.messages import Chat
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.prompt_rows import PromptReader
from minitune.data.chats.rows.reader import RowReader
from minitune.data.files.record import Record
from minitune.data.notes import Notes
from minitune.errors import UserError


class RowAnswers:
    """Reads a file of prompts as training data too. A row that would not do for training has no answer."""

    def __init__(self, prompts: PromptReader, encoder: Encoder, first_records: list[Record]) -> None:
        self.encoder = encoder
        reader = RowReader(prompts.config, encoder.template)
        reader.mapping.trained_columns = prompts.mapping.trained_columns
        self.reader: RowReader | None = reader
        try:
            reader.begin_file("", first_records)
            if "prompt" in reader.mapping and "response" not in reader.mapping:  # the run's rows had no one answer
                self.reader = None
        except UserError:
            self.reader = None

    def of(self, record: Record, source: str) -> tuple[str | None, set[str]]:
        """The answer, and the columns that it and its prompt are made from."""
        if self.reader is None:
            return None, set()
        cells = Cells(record, source, Notes())
        try:
            row = self.reader.read(cells)
            if not isinstance(row, Chat):
                return row.answer if row.prompt else None, cells.taken
            ends_in_one = row.answers[-1] == len(row.messages) - 1
            return written_answer(row, source, self.encoder) if ends_in_one else None, cells.taken
        except UserError:
            return None, set()


def written_answer(chat: Chat, source: str, encoder: Encoder) -> str:
    """The last turn's text, or if it calls tools, what the model must write for that."""
    if "tool_calls" not in chat.messages[-1]:
        return str(chat.messages[-1]["content"])
    assert encoder.template is not None
    rendered = encoder.render(chat, source, Notes())
    start, end = rendered.answers[-1]
    text = rendered.text[start:end].strip()
    for stop in encoder.template.for_tools.stop_tokens:
        text = text.removesuffix(stop)
    return text
