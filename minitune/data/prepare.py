"""Files -> examples that fit `data.max_length`, as a stream: memory does not grow with the data."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice, pairwise

import numpy as np

from minitune.config import DataConfig
from minitune.data.chats.encoder import Encoder, Rendered
from minitune.data.chats.rows import RowReader
from minitune.data.example import Example
from minitune.data.files.readers import read_records
from minitune.data.files.record import Record
from minitune.data.files.sources import DataFile
from minitune.data.notes import Notes
from minitune.errors import UserError

BATCH_CHARACTERS = 2**18  # tokenised at once
FIRST_RECORDS, FIRST_CHARACTERS = 1000, 2**22  # looked at to learn a file's columns


class Preparer:
    def __init__(self, config: DataConfig, encoder: Encoder) -> None:
        self.config, self.encoder, self.notes = config, encoder, Notes()
        self.rows = RowReader(config, encoder.template is not None, self.notes)
        self.first_loss: str | None = None  # why the first example that was left out was
        self.rows_read = 0
        self._last_token = np.zeros(0, dtype=np.int32)

    def examples(self, sources: Sequence[tuple[list[DataFile], int | None]]) -> Iterator[Example]:
        """Each source is its files, and the most rows to take from them."""
        rows = chain.from_iterable(self._rendered(files, limit) for files, limit in sources)
        # The tokenizer lets go of Python's lock, so it works on one batch while the next is read and rendered.
        with ThreadPoolExecutor(1) as worker:
            jobs = ((batch, worker.submit(self.encoder.encode, batch)) for batch in _batches(rows))
            for (batch, encoded), _ in pairwise(chain(jobs, [([], Future())])):
                yield from self._fitted(batch, encoded.result())

    def _rendered(self, files: list[DataFile], limit: int | None) -> Iterator[Rendered]:
        taken = 0
        for file in files:
            for record in self._records(file, None if limit is None else limit - taken):
                source = f"{file.name}:{record.line}"
                try:
                    if record.problem:
                        raise UserError(f"{source}: {record.problem}")
                    yield self.encoder.render(self.rows.read(record, source), source, self.notes)
                except UserError as error:
                    if self.config.bad_rows == "error":
                        raise UserError(
                            f"{error} (data.bad_rows=skip leaves such rows out, and counts them.)"
                        ) from None
                    self.first_loss = self.first_loss or str(error)
                    self.notes.add(source, f"skipped: {str(error).removeprefix(f'{source}: ')}")
                    self.notes.skipped += 1
                self.rows_read += record.ends
                if (taken := taken + record.ends) == limit:
                    return

    def _records(self, file: DataFile, limit: int | None) -> Iterator[Record]:
        records, first, size = read_records(file, self.rows.known, self.notes), [], 0
        for record in islice(records, min(FIRST_RECORDS, limit or FIRST_RECORDS)):
            first.append(record)
            if (size := size + len(str(record.columns))) > FIRST_CHARACTERS:
                break
        if first:
            self.rows.begin(f"{file.name}:{first[0].line}", first)
        else:
            self.first_loss = self.first_loss or f"{file.name}:1: the file is empty, or has only a header. Add rows."
            self.notes.add(file.name, "the file has no rows.")
        return chain(first, records)

    def _fitted(self, batch: list[Rendered], examples: Iterator[Example]) -> Iterator[Example]:
        limit, action = self.config.max_length, self.config.too_long
        for row, example in zip(batch, examples, strict=True):
            in_parts = row.plain is not None and not (row.plain.starts and row.plain.ends)
            if len(example) <= limit and not in_parts:
                yield example
            elif action == "error":
                raise UserError(_too_long(example, limit))
            elif action == "truncate" and row.plain and not row.plain.prompt:
                yield from self._windows(example, row.plain.starts)
            elif action == "truncate" and example.supervised[:limit].any():
                # No EOS is put at the cut: it would teach the model to stop in mid-answer.
                self.notes.add(row.source, f"cut to data.max_length ({limit:,}). The rest is not learned.")
                yield Example(example.tokens[:limit], example.supervised[:limit], row.source)
            else:
                self.first_loss = self.first_loss or _too_long(example, limit)
                why = "it is longer than" if action == "drop" else "the answer starts past"
                self.notes.add(row.source, f"dropped, because {why} data.max_length ({limit:,}).")

    def _windows(self, example: Example, starts: bool) -> Iterator[Example]:
        """Each window starts with the last token of the one before, so every token is a target exactly once."""
        tokenizer, limit = self.encoder.tokenizer, self.config.max_length
        if starts:
            self.notes.add(example.source, f"split into windows of data.max_length ({limit:,}). None of it is lost.")
        tokens = example.tokens if starts else np.concatenate([self._last_token, example.tokens])
        bos = np.array([tokenizer.bos] if tokenizer.adds_bos and limit > 2 else [], dtype=np.int32)
        at, self._last_token = 0, tokens[-1:]
        while at < len(tokens) - 1:
            lead = bos[:0] if starts and at == 0 else bos  # the first window has its BOS already
            window = np.concatenate([lead, tokens[at : at + limit - len(lead)]])
            yield Example(window, np.arange(len(window)) > len(lead), example.source)
            at += len(window) - len(lead) - 1


def _batches(rows: Iterator[Rendered]) -> Iterator[list[Rendered]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if (size := size + len(row.text) + 100) >= BATCH_CHARACTERS:  # a row costs more than its text
            yield batch
            batch, size = [], 0
    yield batch


def _too_long(example: Example, limit: int) -> str:
    if (start := int(example.supervised.argmax())) >= limit:
        return (
            f"{example.source}: the answer starts at token {start + 1:,}, past data.max_length ({limit:,}), so "
            "nothing would be learned from it. Raise data.max_length, or shorten the prompt."
        )
    return (
        f"{example.source}: this example has {len(example):,} tokens, more than data.max_length ({limit:,}). "
        "Raise data.max_length, or set data.too_long=truncate."
    )
