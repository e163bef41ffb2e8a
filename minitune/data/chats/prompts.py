"""What a user asks -> the tokens that the model saw before an answer in training: same wrapping, same system turn."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, TypedDict

from minitune.batch import Example
from minitune.config import DataConfig, Source, as_sources
from minitune.config.settings import SHAPE_KEYS
from minitune.data.chats.encoder import Encoder
from minitune.data.chats.messages import Chat
from minitune.data.chats.row_answers import RowAnswers
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.fields import Place
from minitune.data.chats.rows.prompt_rows import PromptReader
from minitune.data.chats.rows.shapes import Text
from minitune.data.chats.rows.tools import read_tools
from minitune.data.chats.tokens.tokenizer import Tokenizer
from minitune.data.chats.typed_columns import TYPED, Columns, TypedColumns
from minitune.data.files.readers import extension_of, read_records
from minitune.data.files.record import FIRST_RECORDS, Record, column_spellings, folded
from minitune.data.files.sources import DataFile, find_files
from minitune.data.notes import Notes
from minitune.errors import UserError, logger

Prompt = str | list[dict[str, Any]] | Columns  # a text, a chat's messages, or a row
Tools = list[dict[str, Any]]


class FilePrompt(NamedTuple):
    """One row of a file of prompts."""

    source: str  # file:line
    text: str  # what is shown as the prompt
    tokens: list[int]
    expected: str | None = None  # its own answer, if it has one
    other_columns: Mapping[str, Any] = {}


class PromptFormat(TypedDict):
    """What only the training data can tell about its prompts. A run keeps it, so that it needs no data later."""

    columns: list[str]  # they tell `{question}` from the braces in `\frac{a}{b}`
    keeps_space: bool  # `Answer: ` + `4` keeps its space as a token. In `Answer: ` + `Paris`, it joins the answer's.


def prompt_format_of(examples: Sequence[Example], columns: list[str], tokenizer: Tokenizer) -> PromptFormat:
    """`columns` are those of the data that the examples were made from."""
    sample = examples[:32]
    ending_in_space = 0
    for example in sample:
        answer_start = example.supervised.argmax()
        prompt = tokenizer.decode(example.tokens[:answer_start].tolist())
        if prompt.endswith(" "):
            ending_in_space += 1
    return {"columns": columns, "keeps_space": ending_in_space > len(sample) / 2}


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
        self.typed = TypedColumns(config, self.columns)
        no_shape: dict[str, Any] = dict.fromkeys(SHAPE_KEYS)
        self.without_mapping = replace(config, **no_shape)
        # Where a run's sources had different mappings, a row gets the one whose columns it has.
        has_own = self.without_mapping != config
        self.other_mappings = [config.of_source(one) for one in as_sources(config.train) if one.mapping and not has_own]
        self._must_say_unmapped = bool(self.other_mappings) and config.shared_mapping() is None

    def encode(
        self, prompt: Prompt, columns: Columns | None = None, strict: bool = False, tools: Tools | None = None
    ) -> list[int]:
        """A text is wrapped, and a row is read as a file's is. Messages are taken as they are, but for the system turn.

        `columns` fill data.prompt and data.system. With `strict`, a text that leaves too many of them empty is refused.
        """
        columns = columns or {}
        self.typed.check(columns)
        if isinstance(prompt, Mapping):
            return self._encode_row(prompt, columns, tools)
        if not isinstance(prompt, str):
            return self.encode_messages(prompt, columns, tools)

        text, row = self.wrap(prompt, columns, strict)
        if self.is_chat:
            return self.encode_messages([{"role": "user", "content": text}], row, tools)
        if self.is_plain:
            return self._tokens(Text("", prompt), TYPED, tools)
        return self._tokens(Text(text, ""), TYPED, tools)

    def wrap(self, text: str, columns: Columns, strict: bool = False) -> tuple[str, Columns]:
        """The text inside data.prompt, and the row that was made to fill it."""
        if not text.strip():
            raise UserError("the prompt is empty. Type some text.")
        if self._must_say_unmapped:
            logger.warning(
                "This run's sources had different mappings, so a typed prompt is sent as it is. "
                "To wrap it as one of them did, add its data.prompt, data.response and data.system."
            )
            self._must_say_unmapped = False
        row = self.typed.row(text, columns, strict)
        filled = self.typed.prompt(row)
        if filled is not None:
            return filled, row
        if not self.is_chat and self.columns and "instruction" in self.columns:
            return text + "\n\n", row  # as Alpaca's rows get
        return text, row

    def encode_messages(self, messages: list[dict[str, Any]], row: Columns, tools: Tools | None = None) -> list[int]:
        """`row` fills data.system."""
        record = Record(1, {"messages": messages, "system": self.typed.system(row)})
        reader = PromptReader(replace(self.without_mapping, system=None), self.encoder.template)
        chat = reader.read(Cells(record, TYPED, Notes()))
        return self._tokens(chat, TYPED, tools)

    def _encode_row(self, row: Columns, columns: Columns, tools: Tools | None) -> list[int]:
        if not row or not all(isinstance(name, str) for name in row):
            raise UserError('a dict as the prompt gives columns by name, as in {"question": "Why?"}.')
        record = _with_columns(Record(1, dict(row)), columns)
        reader = self._reader_for([record])
        if "prompt" in reader.mapping:
            self.typed.require_all(record.columns)
        if "system" in reader.mapping:
            record = _with_columns(record, self.typed.empty_system_columns(record.columns))
        reader.begin_file(TYPED, [record])
        return self._tokens(reader.read(Cells(record, TYPED, Notes())), TYPED, tools)

    def of_file(self, path: str, columns: Columns | None = None, tools: Tools | None = None) -> Iterator[FilePrompt]:
        """A text file has a prompt on each line, and any other is read as data is.

        `columns` and `tools` are for the rows that lack them.
        """
        columns = columns or {}
        self.typed.check(columns)
        notes = Notes()
        for file in find_files("--file", Source(path)):
            yield from self._read_file(file, columns, tools, notes)
        for line in notes.lines():
            logger.warning(line)

    def _read_file(self, file: DataFile, columns: Columns, tools: Tools | None, notes: Notes) -> Iterator[FilePrompt]:
        readers = [self._reader(config) for config in (self.config, self.without_mapping, *self.other_mappings)]
        rest = read_records(file, {column for reader in readers for column in reader.usable_columns}, notes)
        first = list(islice(rest, FIRST_RECORDS))
        if not first:
            return
        records = chain(first, rest)
        is_named_txt = extension_of(file.name) == "txt"
        if is_named_txt and list(first[0].columns) == ["text"] and first[0].line == 1:
            yield from self._read_lines(records, file.name, columns, tools)
            return

        first = [_with_columns(record, columns) for record in first]
        reader = self._reader_for(first)
        reader.begin_file(f"{file.name}:{first[0].line}", first)
        answers = RowAnswers(reader, self.encoder, first)
        for record in records:
            source = f"{file.name}:{record.line}"
            if record.problem:
                raise UserError(f"{source}: {record.problem}")
            cells = Cells(_with_columns(record, columns), source, notes)
            row = reader.read(cells)
            expected, answer_columns = answers.of(cells.record, source)
            others = {name: cell for name, cell in record.columns.items() if name not in cells.taken | answer_columns}
            yield FilePrompt(source, _last_text(row), self._tokens(row, source, tools), expected, others)

    def _reader(self, config: DataConfig) -> PromptReader:
        reader = PromptReader(config, self.encoder.template)
        reader.mapping.trained_columns = self.columns
        return reader

    def _reader_for(self, records: list[Record]) -> PromptReader:
        """Rows may have the training data's columns, or else a shape that needs no mapping."""
        columns = column_spellings(records).keys()
        for reader in map(self._reader, self.other_mappings):
            needed = {braces.column for key in ("prompt", "text") for braces in reader.mapping.needed(key)}
            if needed and needed <= columns:
                return reader

        mapped = self._reader(self.config)
        unmapped = self._reader(self.without_mapping)
        mapped_columns = mapped.mapping.placeholders - unmapped.mapping.placeholders
        mapped_columns |= mapped.usable_columns - unmapped.usable_columns
        has_known_shape = bool(columns & (unmapped.usable_columns - unmapped.mapping.placeholders))
        return unmapped if has_known_shape and not columns & mapped_columns else mapped

    def _read_lines(
        self, parts: Iterable[Record], name: str, columns: Columns, tools: Tools | None
    ) -> Iterator[FilePrompt]:
        text = "".join(part.columns["text"] for part in parts)
        for number, line in enumerate(text.split("\n"), start=1):
            prompt = line.rstrip("\r")
            if prompt.strip():
                yield FilePrompt(f"{name}:{number}", prompt, self.encode(prompt, columns, strict=True, tools=tools))

    def _tokens(self, row: Chat | Text, source: str, tools: Tools | None) -> list[int]:
        if tools and not (isinstance(row, Chat) and row.tools):
            return self._tokens_with_tools(row, source, tools)
        if isinstance(row, Text) and not self.keeps_space:
            row = replace(row, prompt=row.prompt.removesuffix(" "))
        return self.encoder.prompt(row, source)

    def _tokens_with_tools(self, row: Chat | Text, source: str, tools: Tools) -> list[int]:
        if isinstance(row, Text) or self.encoder.template is None:
            raise UserError("tools: this prompt goes through no chat template, which would list them. Leave them out.")
        place = Place(Cells(Record(1, {}), "tools", Notes()), self.config)
        tokens = self.encoder.prompt(replace(row, tools=read_tools(tools, place)), source)
        if tokens == self.encoder.prompt(row, source):
            raise self.encoder.template.error(
                source, "drops the list of tools. Choose a model whose template has tools"
            )
        return tokens


def _with_columns(record: Record, columns: Columns) -> Record:
    """The record, with those of `columns` that it lacks."""
    own = {folded(name) for name in record.columns}
    added = {name: cell for name, cell in columns.items() if folded(name) not in own}
    return record._replace(columns=record.columns | added)


def _last_text(row: Chat | Text) -> str:
    """What is shown as the prompt."""
    if isinstance(row, Chat):
        return row.messages[-1]["content"]
    return row.prompt or row.answer
