"""One source's files -> its rows, each read by the mapping that applies to it, and rendered as text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from minitune.batch import Example
from minitune.config import DataConfig
from minitune.config.settings import SHAPE_KEYS
from minitune.data.chats.encoder import Branched, Encoder, Rendered
from minitune.data.chats.messages import Chat
from minitune.data.chats.prompt_reader import ROW_HASH, PromptRowReader
from minitune.data.chats.rows import token_rows
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.labels import LABEL
from minitune.data.chats.rows.preferences import PreferenceReader, objective_hint
from minitune.data.chats.rows.reader import RowReader
from minitune.data.chats.rows.shapes import Text
from minitune.data.chats.rows.spellings import PAIR_COLUMNS
from minitune.data.chats.templates.template import TemplateLimitError
from minitune.data.files.readers import read_records
from minitune.data.files.record import FIRST_RECORDS, Record
from minitune.data.files.sources import DataFile
from minitune.data.notes import Notes
from minitune.data.numeric_columns import NumberReader, NumericColumns
from minitune.errors import UserError

FIRST_CHARACTERS = 2**22  # the most that is looked at to learn a file's columns
OWN_MAPPINGS = (
    "A mapping under `data` applies to every source. If it is meant for some only, move it into those: "
    '{path: a.csv, prompt: "{question}", response: "{answer}"}.'
)

Row = Rendered | Branched | Example  # an example, if the file has its tokens


class SourceFiles(NamedTuple):
    """The files of one source, the most rows to take from them, and how to read those."""

    files: list[DataFile]
    limit: int | None
    config: DataConfig  # with the source's own mapping
    borrowed: Sequence[tuple[str, DataConfig]] = ()  # other sources' paths and mappings, for a file that one fits
    shares_mapping: bool = False  # whether its mapping is the section's, in a run that has other sources
    form: str = "answers"  # one of `ROW_FORMS`


class SourceRows:
    """Reads sources, and counts the rows that it has read and left out."""

    def __init__(self, encoder: Encoder, numeric_columns: NumericColumns, notes: Notes) -> None:
        self.encoder = encoder
        self.notes = notes
        self.numbers = NumberReader(numeric_columns, notes)
        self.readers: list[RowReader] = []
        self.rows_read = 0
        self.rows_skipped = 0
        self.first_reason: str | None = None  # why the first row or example that was left out was

    def read(self, source: SourceFiles) -> Iterator[Row]:
        rows_left = source.limit
        for file in source.files:
            reader, records = self._open(file, source, rows_left)
            for record in records:
                place = f"{file.name}:{record.line}"
                try:
                    yield from self.render(reader, record, place)
                except TemplateLimitError:
                    raise
                except UserError as error:
                    self._skip_or_stop(error, place, source.config)
                if not record.ends:  # the parts of a text file count as one row
                    continue
                self.rows_read += 1
                if rows_left is not None:
                    rows_left -= 1
                if rows_left == 0:
                    return

    @property
    def used_columns(self) -> set[str]:
        return {column for reader in self.readers for column in reader.used_columns}

    def left_out(self, reason: str) -> None:
        if self.first_reason is None:
            self.first_reason = reason

    def _reader(self, config: DataConfig, form: str) -> RowReader:
        """Sources that have one mapping share a reader, which checks that it means the same in all their files."""
        for reader in self.readers:
            if reader.config == config:
                return reader
        self.readers.append(self._new_reader(config, form))
        return self.readers[-1]

    def _new_reader(self, config: DataConfig, form: str) -> RowReader:
        if form == "answers":
            return RowReader(config, self.encoder.template)
        if form == "prompts":
            return PromptRowReader(config, self.encoder)
        return PreferenceReader(config, self.encoder.template, takes_labels=form == "labels")

    def _open(self, file: DataFile, source: SourceFiles, limit: int | None) -> tuple[RowReader, Iterator[Record]]:
        """A file's records, once the first of them have shown which columns it has, and so which reader suits it."""
        reader = self._reader(source.config, source.form)
        others = {path: self._reader(config, source.form) for path, config in source.borrowed}
        usable = reader.usable_columns.union(*(other.usable_columns for other in others.values()))
        if not reader.mapping.settings and not source.config.legacy:  # so that a pair is known for one, under SFT too
            usable.update(*PAIR_COLUMNS)
        records = read_records(file, usable | token_rows.COLUMNS, self.notes)
        first_records = _first_records(records, limit)
        if not first_records:
            self.left_out(f"{file.name}:1: the file is empty, or has only a header. Add rows.")
            self.notes.add(file.name, "the file has no rows.")
            return reader, records

        place = f"{file.name}:{first_records[0].line}"
        fitting = [path for path, other in others.items() if self._fits(other, source.form, place, first_records)]
        if fitting:
            self.notes.add(file.name, f"it has no mapping of its own, and is read with that of {fitting[0]}.")
            reader = others[fitting[0]]
        try:
            reader.begin_file(place, first_records)
        except UserError as error:
            if not source.shares_mapping:
                raise
            raise UserError(f"{error} {OWN_MAPPINGS}") from None
        self.numbers.begin_file(file.name, first_records)
        return reader, chain(first_records, records)

    def _fits(self, reader: RowReader, form: str, place: str, first_records: list[Record]) -> bool:
        """Whether a file has all the columns that a mapping names."""
        try:
            self._new_reader(reader.config, form).begin_file(place, first_records)
        except UserError:
            return False
        return True

    def render(self, reader: RowReader, record: Record, place: str) -> list[Row]:
        """There is one, except that KTO takes a pair as two, and that a pair of equal answers is left out."""
        if record.problem:
            raise UserError(f"{place}: {record.problem}")
        cells = Cells(record, place, self.notes)
        if isinstance(reader, PreferenceReader):
            return self._render_preference(reader, cells)
        if isinstance(reader, PromptRowReader):
            shape, prompt_row = reader.read_prompt(cells)
            tokens = np.array(self.encoder.prompt(shape, place), dtype=np.int32)
            columns = self.numbers.read(cells) | {ROW_HASH: prompt_row.hash}
            return [Example(tokens, np.zeros(len(tokens), dtype=np.bool_), place, columns)]
        if _has_only_tokens(cells, reader):
            example = token_rows.read_tokens(cells, len(self.encoder.tokenizer.vocabulary), reader.config.supervise)
            return [replace(example, columns=self._read_rest(cells))]

        row = _read_answers(reader, cells)
        numbers = self._read_rest(cells)
        branches = self.encoder.render_branches(row, place, self.notes)
        if len(branches) > 1:
            return [Branched(branches, numbers)]
        branches[0].columns = numbers
        return [branches[0]]

    def _render_preference(self, reader: PreferenceReader, cells: Cells) -> list[Row]:
        judged = reader.read_judged(cells)
        numbers = self._read_rest(cells)
        texts = [self.encoder.render(one.row, cells.source, self.notes) for one in judged]
        if len(texts) == 2 and texts[0].text == texts[1].text:
            self.left_out(f"{cells.source}: the chosen and the rejected answer are the same. Make them differ.")
            cells.note("dropped, because the chosen and the rejected answer are the same.")
            return []
        if reader.labels is None:
            return [Branched(texts, numbers, is_pair=True)]
        labels = [{LABEL: float(one.is_good)} for one in judged]
        return [Branched([text], numbers | label) for text, label in zip(texts, labels, strict=True)]

    def _read_rest(self, cells: Cells) -> dict[str, float]:
        """The row's numbers. Any other columns are named."""
        numbers = self.numbers.read(cells)
        unused = cells.unused()
        if unused:
            cells.note(f"columns not used: {', '.join(unused)}.")
        return numbers

    def _skip_or_stop(self, error: UserError, place: str, config: DataConfig) -> None:
        if config.bad_rows == "error":
            raise UserError(f"{error} (data.bad_rows=skip leaves such rows out, and counts them.)") from None
        self.left_out(str(error))
        reason = str(error).removeprefix(f"{place}: ")
        self.notes.add(place, f"skipped: {reason}")
        self.rows_skipped += 1


def _read_answers(reader: RowReader, cells: Cells) -> Chat | Text:
    """For SFT, which names the objective that a row of preference data is meant for."""
    is_mapped = any(getattr(reader.config, key) is not None for key in SHAPE_KEYS)
    hint = None if is_mapped else objective_hint(cells)
    try:
        row = reader.read(cells)
    except UserError as error:
        if hint is None:
            raise
        raise UserError(f"{error} {hint}") from None
    if hint is not None:
        cells.note(hint)
    return row


def _first_records(records: Iterator[Record], limit: int | None) -> list[Record]:
    first_records = []
    characters = 0
    for record in islice(records, min(FIRST_RECORDS, limit or FIRST_RECORDS)):
        first_records.append(record)
        characters += len(str(record.columns))
        if characters > FIRST_CHARACTERS:
            break
    return first_records


def _has_only_tokens(cells: Cells, reader: RowReader) -> bool:
    """A row that has its text too is made from that, with the model's own tokenizer and template."""
    if not cells.has_value("input_ids") or reader.mapping.settings:
        return False
    if reader.config.legacy and reader.config.bad_rows == "skip":  # the run began by skipping such rows
        return False
    return not any(cells.has_value(column) for column in reader.usable_columns - {"system", "tools"})
