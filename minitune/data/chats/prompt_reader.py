"""A row for GRPO -> its prompt, and the answer that it expects if it has one. All its columns go to the rewards."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from minitune.config import DataConfig
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.messages import Chat, Message, as_text
from minitune.data.chats.row_answers import RowAnswers
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.prompt_rows import PromptReader
from minitune.data.chats.rows.reader import RowReader
from minitune.data.chats.rows.shapes import Text
from minitune.data.files.record import Record, folded

ROW_HASH = "row_hash"  # its name in `Example.columns`. It finds the row again, and shows that a cell was edited.
EXPECTED_COLUMNS = ("expected", "answer", "solution")


class PromptRow(NamedTuple):
    """What scorers are told of a row."""

    prompt: str | list[Message]
    expected: str | None
    columns: dict[str, Any]

    @property
    def hash(self) -> float:
        """48 bits, which a float holds exactly."""
        digest = hashlib.blake2b(json.dumps(self, default=str).encode(), digest_size=6).digest()
        return float(int.from_bytes(digest))


class PromptRowReader(RowReader):
    """Reads any row that `generate --file` reads."""

    def __init__(self, config: DataConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder.template)
        self.encoder = encoder
        self.prompts = PromptReader(config, encoder.template)
        self.usable_columns.update(EXPECTED_COLUMNS)

    def begin_file(self, source: str, first_records: Iterable[Record]) -> None:
        first_records = list(first_records)
        super().begin_file(source, first_records)
        self.prompts.begin_file(source, first_records)
        self.answers = RowAnswers(self.prompts, self.encoder, first_records)

    def read_prompt(self, cells: Cells) -> tuple[Chat | Text, PromptRow]:
        if "prompt" not in self.mapping and not any(map(cells.has_column, self._prompt_columns)):
            raise cells.error(
                f"cannot find a prompt among the columns {', '.join(cells.record.columns) or '(none)'}. "
                'Give each row `prompt` or `messages`, or map yours, as in data.prompt="{question}".'
            )
        shape = self.prompts.read(cells)
        self.used_columns.update(folded(column) for column in cells.taken)
        prompt: str | list[Message]
        if isinstance(shape, Text):
            prompt = shape.prompt or shape.answer
            shape = replace(shape, prompt=prompt.removesuffix(" "))  # that space is a part of the answer's first token
        elif self._is_text_to_trl(shape, cells):
            prompt = shape.messages[-1]["content"]
        else:
            prompt = [{key: value for key, value in turn.items() if key != "weight"} for turn in shape.messages]
        return shape, PromptRow(prompt, self._expected(cells), cells.record.columns)

    @property
    def _prompt_columns(self) -> list[str]:
        return [*map(folded, self.prompts.chat_columns), "prompt", "instruction", "contents", "text"]

    def _is_text_to_trl(self, chat: Chat, cells: Cells) -> bool:
        """For a `prompt` column of text, TRL's rewards expect texts, even though here it goes through the template."""
        return "prompt" not in self.mapping and cells.peek("prompt") == chat.messages[-1]["content"]

    def _expected(self, cells: Cells) -> str | None:
        expected, _ = self.answers.of(cells.record, cells.source)
        if expected is not None or "response" in self.mapping:
            return expected
        for column in EXPECTED_COLUMNS:
            if cells.has_value(column):
                return as_text(cells.peek(column)).strip() or None
        return None
