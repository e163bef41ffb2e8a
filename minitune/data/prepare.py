"""Files -> examples that fit `data.max_length`, as a stream: memory does not grow with the data.

source_rows.py reads each row and renders it as text. Here the texts are tokenised in batches, and each example is then
fitted to the length limit.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from minitune.batch import Example
from minitune.config import DataConfig
from minitune.data.chats.encoder import Branched, Encoder, Rendered
from minitune.data.notes import Notes
from minitune.data.numeric_columns import NumericColumns
from minitune.data.preferences import with_one_start
from minitune.data.source_rows import Row, SourceFiles, SourceRows
from minitune.errors import UserError

BATCH_CHARACTERS = 2**18  # tokenised at once
ROW_OVERHEAD = 100  # in characters: a row costs more than its text


class Preparer:
    """Makes the examples of `data.train` or of `data.eval`, and counts what it cuts and leaves out."""

    def __init__(self, config: DataConfig, encoder: Encoder, numeric_columns: NumericColumns) -> None:
        self.config = config
        self.encoder = encoder
        self.notes = Notes()
        self.rows = SourceRows(encoder, numeric_columns, self.notes)
        self.source_sizes: list[int] = []  # in examples
        self._last_token = np.zeros(0, dtype=np.int32)  # of the previous part of a text file

    def examples(self, sources: Sequence[SourceFiles]) -> Iterator[Example]:
        for source in sources:
            self.source_sizes.append(0)
            for example in self._examples_of(source):
                self.source_sizes[-1] += 1
                yield example

    def _examples_of(self, source: SourceFiles) -> Iterator[Example]:
        for batch, encoded in self._tokenise(_batches(self.rows.read(source))):
            for row in batch:
                if isinstance(row, Example):
                    yield from self._fit(row, None)
                elif isinstance(row, Branched):
                    yield from self._fit_tree([next(encoded) for _ in row.branches], row)
                else:
                    yield from self._fit(next(encoded), row)

    def _tokenise(self, batches: Iterator[list[Row]]) -> Iterator[tuple[list[Row], Iterator[Example]]]:
        """The tokenizer lets go of Python's lock, so it works on one batch while the next is read and rendered."""

        def encode(batch: list[Row]) -> Iterator[Example]:
            return self.encoder.encode([text for row in batch for text in _texts_of(row)])

        with ThreadPoolExecutor(max_workers=1) as worker:
            batch = next(batches)
            job = worker.submit(encode, batch)
            for next_batch in batches:
                next_job = worker.submit(encode, next_batch)
                yield batch, job.result()
                batch = next_batch
                job = next_job
            yield batch, job.result()

    def _fit(self, example: Example, row: Rendered | None) -> Iterator[Example]:
        """The example as it is, or what `data.too_long` makes of it."""
        limit = self.config.max_length
        action = self.config.too_long
        is_cut = row is not None and row.is_cut
        text = row.plain if row else None
        is_part_of_file = text is not None and not (text.starts and text.ends)
        if len(example) <= limit and not is_part_of_file:
            yield example
        elif action == "error":
            raise UserError(_too_long(example, limit, is_cut))
        elif action == "truncate" and text is not None and not text.prompt:
            yield from self._windows(example, text.starts)
        elif action == "truncate" and example.supervised[:limit].any():
            # No EOS is put at the cut: it would teach the model to stop in mid-answer.
            self.notes.add(example.source, f"cut to data.max_length ({limit:,}). The rest is not learned.")
            yield replace(example, tokens=example.tokens[:limit], supervised=example.supervised[:limit])
        else:
            self._drop_as_too_long(example, is_cut)

    def _fit_tree(self, branches: list[Example], row: Branched) -> Iterator[Example]:
        """`data.max_length` bounds each branch. They lose their ends, and the prompt is never cut."""
        limit = self.config.max_length
        if row.is_pair:
            branches = with_one_start(branches[0], branches[1], is_plain=row.branches[0].plain is not None)
        too_long = [(one, text.is_cut) for one, text in zip(branches, row.branches, strict=True) if len(one) > limit]
        if too_long and self.config.too_long == "error":
            raise UserError(_too_long(too_long[0][0], limit, too_long[0][1]))

        cut = [replace(one, tokens=one.tokens[:limit], supervised=one.supervised[:limit]) for one in branches]
        kept = [one for one in cut if one.n_supervised]
        source = branches[0].source
        lacks_answer = len(kept) < (2 if row.is_pair else 1)
        if too_long and (lacks_answer or self.config.too_long == "drop"):
            self._drop_as_too_long(*too_long[0])
        elif lacks_answer or (row.is_pair and np.array_equal(cut[0].tokens, cut[1].tokens)):
            why = f"do not differ within data.max_length ({limit:,})" if too_long else "give the same tokens"
            self.rows.left_out(f"{source}: the two answers {why}. Raise data.max_length, or make them differ sooner.")
            self.notes.add(source, f"dropped, because the two answers {why}.")
        else:
            if too_long:
                self.notes.add(source, f"cut to data.max_length ({limit:,}). The rest is not learned.")
            yield replace(kept[0], columns=row.columns).with_branches(kept)

    def _drop_as_too_long(self, example: Example, is_cut: bool) -> None:
        limit = self.config.max_length
        self.rows.left_out(_too_long(example, limit, is_cut))
        why = "it is longer than" if self.config.too_long == "drop" else "the answer starts past"
        self.notes.add(example.source, f"dropped, because {why} data.max_length ({limit:,}).")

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


def _texts_of(row: Row) -> list[Rendered]:
    if isinstance(row, Branched):
        return row.branches
    return [row] if isinstance(row, Rendered) else []


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """There is always at least one. The last may be empty."""
    batch = []
    characters = 0
    for row in rows:
        batch.append(row)
        size = len(row) if isinstance(row, Example) else sum(len(one.text) for one in _texts_of(row))
        characters += ROW_OVERHEAD + size
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


def _too_long(example: Example, limit: int, is_cut: bool) -> str:
    """Of a row that `is_cut`, the true length is not known."""
    if not example.supervised[:limit].any():
        at = "" if is_cut or not example.n_supervised else f"at token {int(example.supervised.argmax()) + 1:,}, "
        return (
            f"{example.source}: the answer starts {at}past data.max_length ({limit:,}), so "
            "nothing would be learned from it. Raise data.max_length, or shorten the prompt."
        )
    length = "more tokens" if is_cut else f"{len(example):,} tokens, more"
    return (
        f"{example.source}: this example has {length} than data.max_length ({limit:,}). "
        "Raise data.max_length, or set data.too_long=truncate."
    )
