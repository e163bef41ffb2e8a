"""What a user asks -> the tokens that the model saw before an answer in training: same wrapping, same system turn."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TypedDict

from minitune.config import DataConfig, Source
from minitune.data.cache import Examples
from minitune.data.chats.cells import Cells
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.mapping import PLACEHOLDER
from minitune.data.chats.messages import Chat
from minitune.data.chats.prompt_rows import PromptReader
from minitune.data.chats.shapes import Text
from minitune.data.chats.tokenizer import Tokenizer
from minitune.data.files.readers import read_records
from minitune.data.files.record import FIRST_RECORDS, Record, column_spellings, folded
from minitune.data.files.sources import DataFile, find_files
from minitune.data.notes import Notes
from minitune.errors import UserError, notice

TYPED = "the prompt"  # what messages call a prompt that has no file:line


class PromptFormat(TypedDict):
    """What only the training data can tell about its prompts. A run keeps it, so that it needs no data later."""

    columns: list[str]  # they tell `{question}` from the braces in `\frac{a}{b}`
    keeps_space: bool  # `Answer: ` + `4` keeps its space as a token. In `Answer: ` + `Paris`, it joins the answer's.


def prompt_format_of(examples: Examples, tokenizer: Tokenizer) -> PromptFormat:
    sample = examples[:32]
    ending_in_space = 0
    for example in sample:
        answer_start = example.supervised.argmax()
        prompt = tokenizer.decode(example.tokens[:answer_start].tolist())
        if prompt.endswith(" "):
            ending_in_space += 1
    return {"columns": examples.about["columns"], "keeps_space": ending_in_space > len(sample) / 2}


class Prompts:
    """Turns a typed prompt, a list of messages or a file of prompts into tokens, in the form of a run's data."""

    def __init__(self, config: DataConfig, encoder: Encoder, prompt_format: PromptFormat | None) -> None:
        self.config = config
        self.encoder = encoder
        self.columns = prompt_format["columns"] if prompt_format else None
        self.keeps_space = prompt_format is not None and prompt_format["keeps_space"]
        self.has_template = encoder.template is not None
        self.is_plain = config.text is not None or self.columns == ["text"]
        self.is_chat = self.has_template and not self.is_plain
        self.system = None if config.system is None else self._fill(config.system, "")
        if self.system != config.system:
            notice("data.system has columns, which a typed prompt leaves empty. Add data.system=... to set it.")

    def wrapped(self, text: str) -> str:
        """`text` takes the place of the first column in data.prompt. Any others are left empty."""
        if self.config.prompt is not None:
            filled = self._fill(self.config.prompt, text)
            if filled != self.config.prompt:
                return filled
        if not self.is_chat and self.columns and "instruction" in self.columns:
            return text + "\n\n"  # as Alpaca's rows get
        return text

    def encode(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """A text is wrapped. A list of messages is taken as it is, but for the system turn."""
        if not isinstance(prompt, str):
            return self._encode_messages(prompt)
        if not prompt.strip():
            raise UserError("the prompt is empty. Type some text.")
        if self.is_chat:
            return self._encode_messages([{"role": "user", "content": self.wrapped(prompt)}])
        if self.is_plain:
            return self._tokens(Text("", prompt), TYPED)
        return self._tokens(Text(self.wrapped(prompt), ""), TYPED)

    def _encode_messages(self, messages: list[dict[str, Any]]) -> list[int]:
        record = Record(1, {"messages": messages, "system": self.system})
        reader = PromptReader(DataConfig(train=""), self.has_template)
        chat = reader.read(Cells(record, TYPED, Notes()))
        return self._tokens(chat, TYPED)

    def of_file(self, path: str) -> Iterator[tuple[str, str, list[int]]]:
        """Each prompt's file:line, text and tokens. A text file has one a line, and any other is read as data is."""
        notes = Notes()
        for file in find_files("--file", Source(path)):
            yield from self._read_file(file, notes)
        for line in notes.lines():
            notice(line)

    def _read_file(self, file: DataFile, notes: Notes) -> Iterator[tuple[str, str, list[int]]]:
        # The file may have the training data's columns, or else a shape that needs no mapping.
        without_mapping = replace(self.config, prompt=None, response=None, reasoning=None, text=None)
        mapped = PromptReader(self.config, self.has_template)
        unmapped = PromptReader(without_mapping, self.has_template)

        rest = read_records(file, mapped.usable_columns | unmapped.usable_columns, notes)
        first = list(islice(rest, FIRST_RECORDS))
        if not first:
            return
        records = chain(first, rest)
        is_named_txt = file.name.lower().endswith((".txt", ".txt.gz"))
        if is_named_txt and list(first[0].columns) == ["text"] and first[0].line == 1:
            yield from self._read_lines(records, file.name)
            return

        columns = column_spellings(first).keys()
        has_known_shape = bool(columns & unmapped.usable_columns)
        has_mapped_column = bool(columns & (mapped.mapping.placeholders - unmapped.mapping.placeholders))
        reader = unmapped if has_known_shape and not has_mapped_column else mapped
        reader.begin_file(f"{file.name}:{first[0].line}", first)
        for record in records:
            source = f"{file.name}:{record.line}"
            if record.problem:
                raise UserError(f"{source}: {record.problem}")
            row = reader.read(Cells(record, source, notes))
            yield source, _last_text(row), self._tokens(row, source)

    def _read_lines(self, parts: Iterable[Record], name: str) -> Iterator[tuple[str, str, list[int]]]:
        text = "".join(part.columns["text"] for part in parts)
        for number, line in enumerate(text.split("\n"), start=1):
            prompt = line.rstrip("\r")
            if prompt.strip():
                yield f"{name}:{number}", prompt, self.encode(prompt)

    def _tokens(self, row: Chat | Text, source: str) -> list[int]:
        if isinstance(row, Text) and not self.keeps_space:
            row = replace(row, prompt=row.prompt.removesuffix(" "))
        return self.encoder.prompt(row, source)

    def _fill(self, setting: str, text: str) -> str:
        """The setting, with `text` in place of its first column and nothing in place of the others."""
        columns = [name for name in PLACEHOLDER.findall(setting) if self._is_column(name)]
        values = dict.fromkeys(columns, "")
        if columns:
            values[columns[0]] = text
        return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), setting)

    def _is_column(self, name: str) -> bool:
        if self.columns is None:  # there is no run to ask
            return name.isidentifier()
        return folded(name) in self.columns


def _last_text(row: Chat | Text) -> str:
    """What is shown as the prompt."""
    if isinstance(row, Chat):
        return row.messages[-1]["content"]
    return row.prompt or row.answer
