"""Files -> examples that fit `data.max_length`, as a stream: memory does not grow with the data.

Each row is read and rendered as text. The texts are tokenised in batches, and each example is then fitted to the
length limit.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from minitune.config import DataConfig
from minitune.data.chats.cells import Cells
from minitune.data.chats.encoder import Encoder, Rendered
from minitune.data.chats.rows import RowReader
from minitune.data.example import Example
from minitune.data.files.readers import read_records
from minitune.data.files.record import FIRST_RECORDS, Record
from minitune.data.files.sources import DataFile
from minitune.data.notes import Notes
from minitune.data.numeric_columns import NumberReader, NumericColumns
from minitune.errors import UserError

BATCH_CHARACTERS = 2**18  # tokenised at once
ROW_OVERHEAD = 100  # in characters: a row costs more than its text
FIRST_CHARACTERS = 2**22  # the most that is looked at to learn a file's columns


class SourceFiles(NamedTuple):
    """The files of one source, and the most rows to take from them."""

    files: list[DataFile]
    limit: int | None


class Preparer:
    """Makes the examples of `data.train` or of `data.eval`, and counts what it cuts and leaves out."""

    def __init__(self, config: DataConfig, encoder: Encoder, numeric_columns: NumericColumns) -> None:
        self.config = config
        self.encoder = encoder
        self.notes = Notes()
        self.rows = RowReader(config, has_template=encoder.template is not None)
        self.numbers = NumberReader(numeric_columns, self.notes)
        self.rows_read = 0
        self.rows_skipped = 0
        self.first_reason: str | None = None  # why the first example that was left out was
        self._last_token = np.zeros(0, dtype=np.int32)  # of the previous part of a text file

    def examples(self, sources: Sequence[SourceFiles]) -> Iterator[Example]:
        rows = chain.from_iterable(self._render_source(source) for source in sources)
        for batch, examples in self._tokenise(_batches(rows)):
            for row, example in zip(batch, examples, strict=True):
                yield from self._fit(row, example)

    def _tokenise(self, batches: Iterator[list[Rendered]]) -> Iterator[tuple[list[Rendered], Iterator[Example]]]:
        """The tokenizer lets go of Python's lock, so it works on one batch while the next is read and rendered."""
        with ThreadPoolExecutor(max_workers=1) as worker:
            batch = next(batches)
            job = worker.submit(self.encoder.encode, batch)
            for next_batch in batches:
                next_job = worker.submit(self.encoder.encode, next_batch)
                yield batch, job.result()
                batch = next_batch
                job = next_job
            yield batch, job.result()

    def _render_source(self, source: SourceFiles) -> Iterator[Rendered]:
        rows_left = source.limit
        for file in source.files:
            for record in self._open(file, rows_left):
                place = f"{file.name}:{record.line}"
                try:
                    yield self._render(record, place)
                except UserError as error:
                    self._skip_or_stop(error, place)
                if not record.ends:  # the parts of a text file count as one row
                    continue
                self.rows_read += 1
                if rows_left is not None:
                    rows_left -= 1
                if rows_left == 0:
                    return

    def _open(self, file: DataFile, limit: int | None) -> Iterator[Record]:
        """A file's records, once the first of them have shown which columns it has."""
        records = read_records(file, self.rows.usable_columns, self.notes)
        first_records = []
        characters = 0
        for record in islice(records, min(FIRST_RECORDS, limit or FIRST_RECORDS)):
            first_records.append(record)
            characters += len(str(record.columns))
            if characters > FIRST_CHARACTERS:
                break

        if first_records:
            self.rows.begin_file(f"{file.name}:{first_records[0].line}", first_records)
            self.numbers.begin_file(file.name, first_records)
        else:
            self._left_out(f"{file.name}:1: the file is empty, or has only a header. Add rows.")
            self.notes.add(file.name, "the file has no rows.")
        return chain(first_records, records)

    def _render(self, record: Record, source: str) -> Rendered:
        if record.problem:
            raise UserError(f"{source}: {record.problem}")
        cells = Cells(record, source, self.notes)
        row = self.rows.read(cells)
        numbers = self.numbers.read(cells)
        unused = cells.unused()
        if unused:
            cells.note(f"columns not used: {', '.join(unused)}.")
        rendered = self.encoder.render(row, source, self.notes)
        rendered.columns = numbers
        return rendered

    def _skip_or_stop(self, error: UserError, source: str) -> None:
        if self.config.bad_rows == "error":
            raise UserError(f"{error} (data.bad_rows=skip leaves such rows out, and counts them.)") from None
        self._left_out(str(error))
        reason = str(error).removeprefix(f"{source}: ")
        self.notes.add(source, f"skipped: {reason}")
        self.rows_skipped += 1

    def _left_out(self, reason: str) -> None:
        if self.first_reason is None:
            self.first_reason = reason

    def _fit(self, row: Rendered, example: Example) -> Iterator[Example]:
        """The example as it is, or what `data.too_long` makes of it."""
        limit = self.config.max_length
        action = self.config.too_long
        text = row.plain
        is_part_of_file = text is not None and not (text.starts and text.ends)
        if len(example) <= limit and not is_part_of_file:
            yield example
        elif action == "error":
            raise UserError(_too_long(example, limit))
        elif action == "truncate" and text is not None and not text.prompt:
            yield from self._windows(example, text.starts)
        elif action == "truncate" and example.supervised[:limit].any():
            # No EOS is put at the cut: it would teach the model to stop in mid-answer.
            self.notes.add(row.source, f"cut to data.max_length ({limit:,}). The rest is not learned.")
            yield replace(example, tokens=example.tokens[:limit], supervised=example.supervised[:limit])
        else:
            self._left_out(_too_long(example, limit))
            why = "it is longer than" if action == "drop" else "the answer starts past"
            self.notes.add(row.source, f"dropped, because {why} data.max_length ({limit:,}).")

    def _windows(self, example: Example, starts_text: bool) -> Iterator[Example]:
        """Each window starts with the last token of the one before, so every token is a target exactly once."""
        tokenizer = self.encoder.tokenizer
        limit = self.config.max_length
        if starts_text:
            self.notes.add(example.source, f"split into windows of data.max_length ({limit:,}). None of it is lost.")
            tokens = example.tokens
        else:
            tokens = np.concatenate([self._last_token, example.tokens])
        self._last_token = tokens[-1:]

        adds_bos = tokenizer.adds_bos and limit > 2  # a window of two has no room for BOS
        start = 0
        while start < len(tokens) - 1:
            has_bos_already = starts_text and start == 0
            bos = [tokenizer.bos] if adds_bos and not has_bos_already else []
            body = tokens[start : start + limit - len(bos)]
            window = np.concatenate([np.array(bos, dtype=np.int32), body])
            supervised = np.arange(len(window)) > len(bos)  # all but the body's first token
            yield replace(example, tokens=window, supervised=supervised)
            start += len(body) - 1


def _batches(rows: Iterator[Rendered]) -> Iterator[list[Rendered]]:
    """There is always at least one. The last may be empty."""
    batch = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row.text) + ROW_OVERHEAD
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


def _too_long(example: Example, limit: int) -> str:
    answer_start = int(example.supervised.argmax())
    if answer_start >= limit:
        return (
            f"{example.source}: the answer starts at token {answer_start + 1:,}, past data.max_length ({limit:,}), so "
            "nothing would be learned from it. Raise data.max_length, or shorten the prompt."
        )
    return (
        f"{example.source}: this example has {len(example):,} tokens, more than data.max_length ({limit:,}). "
        "Raise data.max_length, or set data.too_long=truncate."
    )
