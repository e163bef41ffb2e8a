"""What a user asks -> the tokens that the model saw before an answer in training: same wrapping, same system turn."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minitune.config import DataConfig, Source
from minitune.config.settings import SHAPE_KEYS
from minitune.data.encoder import Encoder
from minitune.data.files.readers import extension_of, read_records
from minitune.data.files.record import Record, column_spellings, folded, peek_records
from minitune.data.files.sources import DataFile, find_files
from minitune.data.messages import Chat, Row, Text
from minitune.data.notes import Notes
from minitune.data.questions import PromptFormat, Question, prompts_of
from minitune.data.rows.cells import Cells
from minitune.data.rows.fields import Place, is_empty
from minitune.data.rows.reader import RowReader
from minitune.data.rows.tools import read_tools
from minitune.data.typed_columns import TYPED, Columns, TypedColumns
from minitune.errors import UserError, logger

Prompt = str | list[dict[str, Any]] | Columns  # a text, a chat's messages, or a row
Tools = list[dict[str, Any]]
Images = Sequence[Any]  # each a path, a file's bytes, a data URL or a Pillow image
GIVEN_IMAGES = "given_images"  # the column that they are put in


class FileRow(NamedTuple):
    """One row of a file of prompts."""

    question: Question  # with no tokens, if its prompt is empty
    cells: dict[str, Any]  # all of them, as the file has them


class Prompts:
    """Turns a typed prompt, a list of messages or a file of prompts into tokens, in the form of a run's data."""

    def __init__(self, config: DataConfig, encoder: Encoder, prompt_format: PromptFormat | None) -> None:
        self.config = config
        self.encoder = encoder
        self.columns = prompt_format["columns"] if prompt_format else None
        self.keeps_space = prompt_format is not None and prompt_format["keeps_space"]
        self.switches = prompt_format.get("switches", {}) if prompt_format else {}
        self.has_template = encoder.template is not None
        self.is_plain = config.text is not None or self.columns == ["text"]
        self.is_chat = self.has_template and not self.is_plain
        self.typed = TypedColumns(config, self.columns)
        no_shape: dict[str, Any] = dict.fromkeys(SHAPE_KEYS)
        self.without_mapping = replace(config, **no_shape)
        self.other_mappings = [mapping for _, mapping in config.mappings_to_borrow()]
        self._must_say_unmapped = bool(self.other_mappings) and config.shared_mapping() is None

    @property
    def variables(self) -> dict[str, Any]:
        """What a server must give the template."""
        return {**self.config.template_vars, **self.switches}

    def encode(self, prompt: Prompt, columns: Columns | None = None, tools: Tools | None = None) -> list[int]:
        return self.question(prompt, columns, tools=tools).tokens

    def question(
        self,
        prompt: Prompt,
        columns: Columns | None = None,
        strict: bool = False,
        tools: Tools | None = None,
        images: Images = (),
    ) -> Question:
        """A text is wrapped, and a row is read as a file's is. Messages are taken as they are, but for the system turn.

        `columns` fill data.prompt and data.system. With `strict`, a text that leaves too many of them empty is refused.
        """
        columns = columns or {}
        self.typed.check(columns)
        if isinstance(prompt, Mapping):
            return self._of_row(prompt, columns, tools, images)
        if not isinstance(prompt, str):
            return self.of_messages(prompt, columns, tools, images)

        text, row = self.wrap(prompt, columns, strict)
        if self.is_chat:
            return self.of_messages([{"role": "user", "content": text}], row, tools, images)
        if images:
            raise UserError("an image needs a chat template, and this prompt goes through none. Leave it out.")
        return self._asked(Row([Text("", prompt) if self.is_plain else Text(text, "")]), TYPED, tools)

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

    def of_messages(
        self, messages: list[dict[str, Any]], row: Columns, tools: Tools | None = None, images: Images = ()
    ) -> Question:
        """`row` fills data.system."""
        record = Record(1, {"messages": messages, "system": self.typed.system(row)})
        reader = self._reader(replace(self.without_mapping, system=None))
        return self._typed_question(reader, record, tools, images)

    def _of_row(self, row: Columns, columns: Columns, tools: Tools | None, images: Images) -> Question:
        if not row or not all(isinstance(name, str) for name in row):
            raise UserError('a dict as the prompt gives columns by name, as in {"question": "Why?"}.')
        record = _with_columns(Record(1, dict(row)), columns)
        reader = self._reader_for([record])
        if "prompt" in reader.mapping:
            self.typed.require_all(record.columns)
        if "system" in reader.mapping:
            record = _with_columns(record, self.typed.empty_system_columns(record.columns))
        reader.begin_file(TYPED, [record])
        return self._typed_question(reader, record, tools, images)

    def _typed_question(self, reader: RowReader, record: Record, tools: Tools | None, images: Images) -> Question:
        if images:
            reader.image_column = GIVEN_IMAGES
            record = _with_columns(record, {GIVEN_IMAGES: images})
        return self._question(reader, Cells(record, TYPED, Notes()), tools)

    def of_file(self, path: str, columns: Columns | None = None, tools: Tools | None = None) -> Iterator[FileRow]:
        """A text file has a prompt on each line, and any other is read as data is.

        `columns` and `tools` are for the rows that lack them. A question keeps the columns that it is not made of.
        """
        columns = columns or {}
        self.typed.check(columns)
        notes = Notes()
        for file in find_files("--file", Source(path)):
            yield from self._read_file(file, columns, tools, notes)
        for line in notes.lines():
            logger.warning(line)

    def _read_file(self, file: DataFile, columns: Columns, tools: Tools | None, notes: Notes) -> Iterator[FileRow]:
        readers = [self._reader(config) for config in (self.config, self.without_mapping, *self.other_mappings)]
        usable = {column for reader in readers for column in reader.usable_columns}
        first, records = peek_records(read_records(file, usable, notes, self.config.encoding))
        if not first:
            return

        is_named_txt = extension_of(file.name) == "txt"
        if is_named_txt and list(first[0].columns) == ["text"] and first[0].line == 1:
            yield from self._read_lines(records, file.name, columns, tools)
            return

        first = [_with_columns(record, columns) for record in first]
        reader = self._reader_for(first)
        reader.begin_file(f"{file.name}:{first[0].line}", first)
        reader.folder = file.folder
        prompt_columns = reader.prompt_columns()
        for record in records:
            cells = Cells(_with_columns(record, columns), f"{file.name}:{record.line}", notes)
            if prompt_columns and not record.problem and all(is_empty(cells.peek(name)) for name in prompt_columns):
                cells.note("the prompt is empty, so it gets no answer.")
                question = Question(cells.source, [], "", None, {})
            else:
                question = self._question(reader, cells, tools)
            others = {name: cell for name, cell in record.columns.items() if name not in cells.taken}
            yield FileRow(replace(question, columns=others), record.columns)

    def _question(self, reader: RowReader, cells: Cells, tools: Tools | None) -> Question:
        """The prompt of the row's last answer, which is the expected one."""
        row = replace(reader.read(cells), expected=None)
        (prompt,) = prompts_of(row, self.encoder, cells.source, last_only=True)
        return self._asked(prompt, cells.source, tools)

    def _asked(self, row: Row, source: str, tools: Tools | None) -> Question:
        (prompt,) = row.conversations
        if isinstance(prompt, Chat):
            chat = Chat(prompt.messages, prompt.tools or self._read_tools(tools), self.switches | prompt.variables)
            return Question.of(replace(row, conversations=[chat]), source, self.encoder.prompt(chat, source))
        if tools:
            raise UserError("tools: this prompt goes through no chat template, which would list them. Leave them out.")
        text = prompt.prompt if self.keeps_space else prompt.prompt.removesuffix(" ")
        return Question.of(row, source, self.encoder.prompt(Text("", text or prompt.answer), source))

    def _reader(self, config: DataConfig) -> RowReader:
        return RowReader(replace(config, chosen=None, rejected=None), self.encoder.template, "prompts", self.columns)

    def _reader_for(self, records: list[Record]) -> RowReader:
        """Rows may have the training data's columns, or else a shape that needs no mapping. They need no answer."""
        reader = self._reader(self.config)
        unmapped = self._reader(self.without_mapping)
        columns = column_spellings(records).keys()
        mapped_columns = reader.mapping.placeholders - unmapped.mapping.placeholders
        mapped_columns |= reader.usable_columns - unmapped.usable_columns
        if columns & (unmapped.usable_columns - unmapped.mapping.placeholders) and not columns & mapped_columns:
            reader = unmapped
        others = [
            self._reader(config) for config in self.other_mappings if config.prompt or config.text or config.messages
        ]
        reader = next((other for other in others if other.fits(records, ("prompt", "text"))), reader)
        if reader.fits(records, ("response", "reasoning")):
            return reader
        return self._reader(replace(reader.config, response=None, reasoning=None))

    def _read_lines(
        self, parts: Iterable[Record], name: str, columns: Columns, tools: Tools | None
    ) -> Iterator[FileRow]:
        text = "".join(part.columns["text"] for part in parts)
        for number, line in enumerate(text.split("\n"), start=1):
            prompt = line.rstrip("\r")
            if prompt.strip():
                question = self.question(prompt, columns, strict=True, tools=tools)
                yield FileRow(
                    replace(question, source=f"{name}:{number}", prompt=prompt, columns={}), {"prompt": prompt}
                )

    def _read_tools(self, tools: Tools | None) -> Tools | None:
        return read_tools(tools, Place(Cells(Record(1, {}), "tools", Notes()), self.config))


def _with_columns(record: Record, columns: Columns) -> Record:
    """The record, with those of `columns` that it lacks."""
    own = {folded(name) for name in record.columns}
    added = {name: cell for name, cell in columns.items() if folded(name) not in own}
    return record._replace(columns=record.columns | added)
