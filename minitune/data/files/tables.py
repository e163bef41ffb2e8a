"""CSV, TSV and Parquet -> records. A CSV's cells stay as they were typed: `007`, `NA` and `null` are text."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from minitune.data.files.record import Record, folded
from minitune.data.files.text_files import MAX_RECORD, NOT_UTF8, TOO_BIG, UNDECODED, lines_of, open_bytes
from minitune.data.notes import Notes
from minitune.errors import UserError, first_line

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_WITHIN = 30  # lines


def read_csv(file: TextIO, name: str, usual: str, known: Collection[str], notes: Notes) -> Iterator[Record]:
    """`usual` is the delimiter that the file's name implies, and `known` the folded names that a header may have."""
    csv.field_size_limit(MAX_RECORD)
    first_lines = list(islice(lines_of(file, name), HEADER_WITHIN))
    delimiter, skipped = _find_header(first_lines, name, usual, known, notes)
    sample = "".join(first_lines[skipped:])
    spaced = delimiter in "".join(first_lines[skipped : skipped + 1]) and _always_spaced(sample, delimiter)
    if spaced:
        notes.add(name, "it has a space after each delimiter, which is taken for no part of the cell, a guess.")

    def rows(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        file.seek(0)
        lines = islice(lines_of(file, name), skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
        line = skipped + 1
        try:
            for cells in reader:
                yield line, cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            problem = 'a quote is not closed, or has text after it. Inside a quoted cell, write " as "".'
            raise UserError(f"{name}:{line}: {TOO_BIG if 'limit' in str(error) else problem}") from None

    quoting: Any = csv.QUOTE_MINIMAL
    if delimiter == "\t":  # spreadsheets quote cells in a TSV, and most scripts do not
        try:
            sum(1 for _ in rows(quoting))
        except UserError:
            quoting = csv.QUOTE_NONE
            notes.add(name, "its quotes do not enclose whole cells, so they are read as ordinary text, a guess.")

    table = rows(quoting)
    line, typed = next(table, (1, []))
    header = [cell.replace("\ufeff", "").strip() or f"column {i}" for i, cell in enumerate(typed, start=1)]
    if twice := [column for i, column in enumerate(header) if folded(column) in map(folded, header[:i])]:
        raise UserError(f"{name}:{line}: two columns are called {twice[0]}. Rename one.")
    named = max((i for i, cell in enumerate(typed, start=1) if cell.strip()), default=0)
    for line, cells in table:
        if not "".join(cells).strip():
            continue
        if len(cells) < named or "".join(cells[named:]).strip():
            fix = (
                f"Fill in the row, or put quotes around a cell that has {DELIMITERS.get(delimiter, delimiter)} or a "
                "line break."
            )
            yield Record(line, {}, f"this row has {len(cells)} cells, and the header has {named}. {fix}")
        elif named > 1 and [cell.lstrip("\ufeff") for cell in cells] == typed:
            notes.add(f"{name}:{line}", "the header is repeated, as when files are joined. It is left out.")
        elif any(not cell.isascii() and UNDECODED.search(cell) for cell in cells):
            yield Record(line, {}, NOT_UTF8)
        else:
            yield Record(line, dict(zip(header[:named], cells, strict=False)))


def _always_spaced(text: str, delimiter: str) -> bool:
    outside_quotes = "x".join(text.split('"')[0::2])
    return re.search(f"{re.escape(delimiter)}[^ ]", outside_quotes) is None


def _find_header(lines: list[str], name: str, usual: str, known: Collection[str], notes: Notes) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header: the line that has the most known names."""
    declared = lines[0].strip("\ufeff\n").strip('"') if lines else ""
    has_sep_line = declared[:4].lower() == "sep=" and len(declared) > 4  # Excel's way to name the delimiter
    delimiters = [declared[4]] if has_sep_line else list(dict.fromkeys([usual, *DELIMITERS]))

    def merit(guess: tuple[str, int]) -> tuple[int, int, int]:
        cells = next(csv.reader([lines[guess[1]].rstrip("\n")], delimiter=guess[0]), [])
        return (
            len({folded(cell[:200]) for cell in cells} & set(known)),
            -guess[1],
            sum(bool(cell.strip()) for cell in cells),
        )

    filled = [i for i in range(has_sep_line, len(lines)) if lines[i].strip("".join(delimiters) + ' \n"')]
    delimiter, skipped = max(((d, i) for d in delimiters for i in filled), key=merit, default=(usual, 0))
    if delimiter != usual and not has_sep_line:
        notes.add(name, f"its cells are taken to be separated by {DELIMITERS[delimiter]}, a guess.")
    if filled and skipped > filled[0]:
        notes.add(f"{name}:{skipped + 1}", "this line is taken for the header, a guess. What is above it is left out.")
    return delimiter, skipped


def read_parquet(path: Path, name: str) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise UserError(f"{name}: reading Parquet needs pyarrow. Run `pip install pyarrow`.") from None
    try:
        with open_bytes(path) as file:
            batches = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(
                256, use_threads=False
            )
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Record(number, {column: _without_nulls(value) for column, value in row.items()})
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{name}: cut off or damaged Parquet ({first_line(error)}). Export or download it again."
        ) from None


def _without_nulls(value: Any) -> Any:
    """Parquet has one schema for all rows, so each tool call comes back with every other tool's arguments, null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
