"""Files -> examples, as a stream: memory does not grow with the data.

Each record is read as a row and rendered as text. The texts are tokenised in batches, and then fitted to the limit.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minitune.batch import Example
from minitune.config import DataConfig
from minitune.config.settings import SHAPE_KEYS
from minitune.data.chat import Branch
from minitune.data.encoder import Encoder, Rendered
from minitune.data.files.readers import read_records
from minitune.data.files.record import Record, folded, peek_records
from minitune.data.files.sources import DataFile
from minitune.data.held_out import prompt_hashes, token_prompt_hashes
from minitune.data.lengths import Lengths
from minitune.data.messages import Row, Text
from minitune.data.notes import Notes
from minitune.data.preferences import as_labelled, objective_hint, with_one_start
from minitune.data.questions import ROW_HASH, PromptFormat, Question, prompts_of
from minitune.data.rows import token_rows
from minitune.data.rows.cells import Cells
from minitune.data.rows.column_types import ColumnTypes, column_types, with_types
from minitune.data.rows.numbers import LABEL, LabelReader, NumberReader, NumericColumns
from minitune.data.rows.reader import RowReader
from minitune.data.templates.reasoning import SWITCHES
from minitune.data.templates.template import TemplateLimitError
from minitune.errors import UserError

BATCH_CHARACTERS = 2**18  # tokenised at once
ROW_OVERHEAD = 100  # in characters: a row costs more than its text
OWN_MAPPINGS = (
    "A mapping under `data` applies to every source. If it is meant for some only, move it into those: "
    '{path: a.csv, prompt: "{question}", response: "{answer}"}.'
)


class SourceFiles(NamedTuple):
    """The files of one source, the most rows to take from them, and how to read those."""

    files: list[DataFile]
    limit: int | None
    config: DataConfig  # with the source's own mapping
    borrowed: Sequence[tuple[str, DataConfig]] = ()  # other sources' paths and mappings, for a file that one fits
    shares_mapping: bool = False  # whether its mapping is the section's, in a run that has other sources


@dataclass
class Draft:
    """An example before it is tokenised."""

    row: Row
    texts: list[Rendered]  # one, or a pair's two
    numbers: dict[str, float]
    tokens: Example | None = None  # in place of any text, if the file has them


class Preparer:
    """Makes the examples of `data.train` or of `data.eval`. `form` is one of `ROW_FORMS`."""

    def __init__(self, encoder: Encoder, form: str, numbers: NumericColumns, notes: Notes) -> None:
        self.encoder = encoder
        self.form = form
        self.notes = notes
        self.numbers = NumberReader(numbers, notes)
        self.labels = LabelReader(None)
        self.lengths = Lengths(encoder, notes)
        self.readers: list[RowReader] = []
        self.n_rows = 0
        self.n_skipped = 0
        self.n_more_with_space = 0  # of the prompts with no template: those that end in a space, less the others
        self.switches = Counter[tuple[tuple[str, bool], ...]]()  # how many examples set the template's each way
        self.taken_columns: set[str] = set()  # the folded names of all that were read, for a number or a label too
        self.types: ColumnTypes = {}  # of the file that is being read

    @property
    def prompt_format(self) -> PromptFormat:
        columns = sorted({column for reader in self.readers for column in reader.used_columns})
        found: PromptFormat = {"columns": columns, "keeps_space": self.n_more_with_space > 0}
        switches = dict(max(self.switches, key=self.switches.__getitem__, default=()))
        return found | {"switches": switches} if switches else found

    def of_source(self, source: SourceFiles) -> Iterator[tuple[Example, list[int]]]:
        """Each example, and its `prompt_hashes`."""
        end = self.n_rows + (source.limit or np.inf)
        for file in source.files:
            if self.n_rows < end:  # or else it is not even downloaded
                configs = [source.config, *(config for _, config in source.borrowed)]
                usable = set(token_rows.COLUMNS).union(*(self._reader(config).usable_columns for config in configs))
                records = read_records(file, usable, self.notes, source.config.encoding)
                yield from self.of_records(file.name, _at_most(records, end - self.n_rows), source, file.folder)

    def of_records(
        self, name: str, records: Iterator[Record], source: SourceFiles, folder: Path = Path()
    ) -> Iterator[tuple[Example, list[int]]]:
        """`folder` is where an image's path starts."""
        first, records = peek_records(records)
        if not first:
            as_error = f"{name}:1: the file is empty, or has only a header. Add rows."
            self.notes.left_out(name, "the file has no rows.", as_error)
            return
        reader = self._begin_file(name, first, source)
        reader.folder = folder
        drafts = (draft for record in records for draft in self._read_or_skip(reader, record, name))
        for draft in self._tokenised_ahead(_batches(drafts)):
            hashes = token_prompt_hashes(draft.tokens) if draft.tokens else prompt_hashes(draft.row, self.form)
            for example in self._examples(draft):
                yield example, hashes

    def _tokenised_ahead(self, batches: Iterator[list[Draft]]) -> Iterator[Draft]:
        """The tokenizer lets go of Python's lock, so it works on one batch while the next is read and rendered."""
        with ThreadPoolExecutor(max_workers=1) as worker:
            started = (
                (batch, self.encoder.pieces.encode_ahead(_first_branches(batch), worker))
                for batch in chain(batches, [[]])
            )
            for (batch, wait), _ in pairwise(started):
                wait()
                yield from batch

    # A file.

    def _reader(self, config: DataConfig) -> RowReader:
        """Sources that have one mapping share a reader, which checks that it means the same in all their files."""
        for reader in self.readers:
            if reader.config == config:
                return reader
        self.readers.append(RowReader(config, self.encoder.template, self.form))
        return self.readers[-1]

    def _begin_file(self, name: str, first: list[Record], source: SourceFiles) -> RowReader:
        """Its first records show which columns it has, and so which reader suits it."""
        reader = self._reader(source.config)
        for path, config in source.borrowed:
            if self._reader(config).fits(first):
                self.notes.add(name, f"it has no mapping of its own, and is read with that of {path}.")
                reader = self._reader(config)
                break
        place = f"{name}:{first[0].line}"
        try:
            reader.begin_file(place, first)
        except UserError as error:
            raise UserError(f"{error} {OWN_MAPPINGS}" if source.shares_mapping else str(error)) from None
        self.types = column_types([record for record in first if record.is_all_text])
        self.numbers.begin_file(name, first)
        self.labels = LabelReader(reader.config.label, place, first)
        if self.labels.constant is not None:  # one label for a whole source is never borrowed
            self.labels = LabelReader(source.config.label, place, first)
        return reader

    # A row.

    def _read_or_skip(self, reader: RowReader, record: Record, name: str) -> list[Draft]:
        source = f"{name}:{record.line}"
        self.n_rows += record.ends  # the parts of a text file count as one row
        cells = Cells(record, source, self.notes)
        try:
            return self._drafts(reader, cells)
        except TemplateLimitError:
            raise
        except UserError as error:
            if reader.config.bad_rows == "error":
                raise UserError(f"{error} (data.bad_rows=skip leaves such rows out, and counts them.)") from None
            self.notes.left_out(source, f"skipped: {str(error).removeprefix(f'{source}: ')}", str(error))
            self.n_skipped += 1
            return []
        finally:
            self.taken_columns.update(map(folded, cells.taken))

    def _drafts(self, reader: RowReader, cells: Cells) -> list[Draft]:
        """There is one, except that KTO takes a pair as two, and GRPO each answer of a chat as a prompt."""
        source = cells.source
        if self.form == "answers" and token_rows.has_only_tokens(cells, reader):
            tokens = token_rows.read_tokens(cells, len(self.encoder.tokenizer.vocabulary), reader.config.supervise)
            return [Draft(Row([], cells.record.columns), [], self._read_numbers(cells), tokens)]
        if self.form == "answers":
            row = self._read_for_sft(reader, cells)
            numbers = self._read_numbers(cells)
            return [Draft(row, [self.encoder.render(row.conversations[0], source, self.notes)], numbers)]

        row = reader.read(cells)
        if self.form == "prompts":
            numbers = self.numbers.read(cells)  # the rewards may use any other column
            drafts = []
            for prompt in prompts_of(row, self.encoder, source):
                text = self.encoder.render_prompt(prompt.conversations[0], source, self.notes)
                drafts.append(Draft(prompt, [text], numbers | {ROW_HASH: Question.of(prompt, source, []).hash}))
                if self.encoder.is_too_long(text.branches[0].text):  # and so are those after it
                    break
            return drafts

        labels = [1.0, 0.0]
        if len(row.conversations) == 1:
            labels = [float(self.labels.read(cells))]
            row.conversations = [as_labelled(row.conversations[0], cells)]
        numbers = self._read_numbers(cells)
        texts = self.encoder.render_judged(row.conversations, source, self.notes)
        if len(texts) == 2 and texts[0].branches[0].text == texts[1].branches[0].text:
            why = "the chosen and the rejected answer are the same"
            self.notes.left_out(source, f"dropped, because {why}.", f"{source}: {why}. Make them differ.")
            return []
        if self.form == "pairs":
            return [Draft(row, texts, numbers)]
        return [
            Draft(replace(row, conversations=[conversation]), [text], numbers | {LABEL: label})
            for conversation, text, label in zip(row.conversations, texts, labels, strict=True)
        ]

    def _read_for_sft(self, reader: RowReader, cells: Cells) -> Row:
        """It names the objective that a row of preference data is meant for."""
        is_mapped = any(getattr(reader.config, key) is not None for key in SHAPE_KEYS)
        hint = None if is_mapped else objective_hint(cells)
        if hint is None:
            return reader.read(cells)
        cells.note(hint)
        try:
            return reader.read(cells)
        except UserError as error:
            raise UserError(f"{error} {hint}") from None

    def _read_numbers(self, cells: Cells) -> dict[str, float]:
        """They are read last, so any columns that are left are named."""
        numbers = self.numbers.read(cells)
        unused = cells.unused()
        if unused:
            cells.note(f"columns not used: {', '.join(unused)}.")
        return numbers

    # Its examples.

    def _examples(self, draft: Draft) -> Iterator[Example]:
        branches = (
            [draft.tokens] if draft.tokens else [one for text in draft.texts for one in self.encoder.encode(text)]
        )
        text = next((one for one in draft.row.conversations if isinstance(one, Text)), None)
        if text and not text.prompt and self.form == "answers":
            yield from self.lengths.windows(replace(branches[0], columns=draft.numbers), text)
            return
        for rendered in draft.texts[:1]:
            variables = rendered.variables
            self.switches[tuple((name, bool(variables[name])) for name in SWITCHES if name in variables)] += 1
        if text:
            written, answers = draft.texts[0].branches[0]
            self.n_more_with_space += 1 if written[: answers[0][0] if answers else None].endswith(" ") else -1

        if self.form == "pairs" and text and draft.texts[0].branches[0].answers:  # a reward model's have none marked
            branches = with_one_start(branches, has_prompt=bool(text.prompt))
        branches = self.lengths.fit(branches, is_judged=self.form != "answers")
        if self.form == "pairs" and branches and np.array_equal(branches[0].tokens, branches[1].tokens):
            source = branches[0].source
            why = f"the two answers give the same tokens within data.max_length ({self.lengths.limit:,})"
            as_error = f"{source}: {why}. Raise data.max_length, or make them differ sooner."
            self.notes.left_out(source, f"dropped, because {why}.", as_error)
        elif branches:
            draft.row.columns = with_types(draft.row.columns, self.types)
            example = replace(branches[0], columns=draft.numbers, row=draft.row)
            yield example.with_branches(branches) if len(branches) > 1 else example


def _at_most(records: Iterator[Record], n_rows: float) -> Iterator[Record]:
    for record in records:
        yield record
        n_rows -= record.ends
        if n_rows == 0:
            return


def _first_branches(batch: list[Draft]) -> Iterator[Branch]:
    return (text.branches[0] for draft in batch for text in draft.texts)


def _batches(drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
    batch = []
    characters = 0
    for draft in drafts:
        batch.append(draft)
        characters += ROW_OVERHEAD + len(draft.tokens or ())
        characters += sum(len(branch.text) for text in draft.texts for branch in text.branches)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch
