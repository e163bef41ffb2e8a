"""CSV and TSV -> records. Cells stay as they were typed: `007`, `NA` and `null` are text.

Spreadsheets differ in their delimiter, and people put titles above the header. Both are found at once: of all the
first lines, split in every way, the header is the one with the most column names that we can use.
"""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TextIO

from minitune.data.files.record import Record, folded
from minitune.data.files.text_files import MAX_RECORD, NOT_UTF8, TOO_BIG, has_undecoded_bytes, lines_of
from minitune.data.notes import Notes
from minitune.errors import UserError, counted

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_WITHIN = 30  # lines
MAX_EMPTY_ROWS = 2**21  # twice the rows of a spreadsheet
TOTALS = (
    "totals?|totale|totaal|totaux|sum|summe|suma|somme|gesamt(summe|ergebnis)?|average|mean|count|итого|合计|总计|合計"
)
TOTAL = re.compile(rf"(grand |sub-?)?({TOTALS})( g[eé]n[eé]ral)? ?:?", re.IGNORECASE)
FIGURE = re.compile(r"[^\w]*[0-9][0-9.,' \u00a0\u202f]*[^\w]*|=.*")  # 10, $1,200.50, 15 % or =SUM(B2:B9)


@dataclass(frozen=True)
class Dialect:
    """How one file writes its table."""

    delimiter: str
    lines_above_header: int
    space_after_delimiter: bool = False
    quoting: Any = csv.QUOTE_MINIMAL


class Row(NamedTuple):
    """A row's cells, and the lines that they were parsed from."""

    line: int  # where it starts
    cells: list[str]
    lines: list[str]


def read_csv(
    file: TextIO, name: str, usual_delimiter: str, usable_columns: Collection[str], notes: Notes
) -> Iterator[Record]:
    """`usual_delimiter` is the one that the file's name implies."""
    csv.field_size_limit(MAX_RECORD)
    dialect = _find_dialect(file, name, usual_delimiter, usable_columns, notes)
    rows = _rows(file, name, dialect)
    header_line, header, _ = next(rows, Row(1, [], []))
    columns = _column_names(header, f"{name}:{header_line}")
    usable = [i for i, column in enumerate(columns) if folded(column) in usable_columns]

    for row in _without_totals(rows, name, notes):
        line, cells, _ = row
        if len(cells) < len(columns) or not _is_blank(cells[len(columns) :]):
            delimiters = DELIMITERS.get(dialect.delimiter, dialect.delimiter)
            problem = (
                f"this row has {counted(len(cells), 'cell')}, and the header has {len(columns)}. "
                f"Fill in the row, or put quotes around a cell that has {delimiters} or a line break."
            )
            yield Record(line, {}, problem)
        elif len(columns) > 1 and [cell.lstrip("\ufeff") for cell in cells] == header:
            notes.add(f"{name}:{line}", "the header is repeated, as when files are joined. It is left out.")
        elif any(has_undecoded_bytes(cell) for cell in cells):
            yield Record(line, {}, NOT_UTF8)
        else:
            _note_doubts(row, usable, len(header), dialect.delimiter, name, notes)
            yield Record(line, dict(zip(columns, cells, strict=False)), is_all_text=True)


def _without_totals(rows: Iterator[Row], name: str, notes: Notes) -> Iterator[Row]:
    """A spreadsheet may end in rows such as `Total,10`. The same row among the others is data."""
    totals: list[Row] = []
    for row in rows:
        label, *figures = filter(None, map(str.strip, row.cells))
        if TOTAL.fullmatch(label) and all(map(FIGURE.fullmatch, figures)) and len(row.cells) > 1 and len(totals) < 5:
            totals.append(row)
            continue
        yield from totals
        yield row
        totals = []
    for row in totals:
        notes.add(f"{name}:{row.line}", "this row is taken for the spreadsheet's total, and is left out.")


def _note_doubts(row: Row, usable: list[int], width: int, delimiter: str, name: str, notes: Notes) -> None:
    """What is valid CSV, and yet may not be what was meant. `usable` are the positions of the cells that matter."""
    # A stray quote at a cell's start, and another at the end of a later one, enclose all the rows between them.
    if len(row.lines) > 1 and (width > 1 or delimiter == "\t"):
        widths = {line.count(delimiter) + 1 for line in row.lines if line.strip()}
        has_doubled_quote = any('"' in cell for cell in row.cells if "\n" in cell)  # so a CSV writer quoted it
        if widths == {width} and not has_doubled_quote:
            notes.add(
                f"{name}:{row.line}-{row.line + len(row.lines) - 1}",
                "these lines are read as one row, since quotes enclose the breaks, though each could be a row. "
                'If they are, put quotes around the cells that have a ", and write it as "".',
            )

    spaced_cells = [row.cells[i] for i in usable if i > 0 and row.cells[i].startswith(" ")]
    if any(delimiter + cell in "".join(row.lines) for cell in spaced_cells):  # so it is not in quotes
        notes.add(f"{name}:{row.line}", "a cell starts with a space, which is kept. Remove it if it is not meant.")


def _rows(file: TextIO, name: str, dialect: Dialect) -> Iterator[Row]:
    """The header, and each row after it that is not empty."""
    file.seek(0)
    lines: list[str] = []  # of the row that is being read

    def remembered_lines() -> Iterator[str]:
        for text in islice(lines_of(file, name), dialect.lines_above_header, None):
            lines.append(text)
            yield text

    reader = csv.reader(
        remembered_lines(),
        delimiter=dialect.delimiter,
        quoting=dialect.quoting,
        skipinitialspace=dialect.space_after_delimiter,
        strict=True,
    )
    line = dialect.lines_above_header + 1
    empty_rows = 0
    try:
        for cells in reader:
            if _is_blank(cells):
                empty_rows += 1
            else:
                yield Row(line, cells, lines.copy())
            if empty_rows > MAX_EMPTY_ROWS + (line - empty_rows):  # some files have one after every row
                raise UserError(f"{name}: it has over {MAX_EMPTY_ROWS:,} empty rows, which is the limit. Remove them.")
            line += len(lines)
            lines.clear()
    except csv.Error as error:
        if "limit" in str(error):
            raise UserError(f"{name}:{line}: {TOO_BIG}") from None
        raise UserError(
            f'{name}:{line}: a quote is not closed, or has text after it. Inside a quoted cell, write " as "".'
        ) from None


def _column_names(header: list[str], source: str) -> list[str]:
    """A column with no name gets its number. Those after the last name are only trailing delimiters."""
    names = []
    seen = set()
    last_named = 0
    for number, cell in enumerate(header, start=1):
        name = cell.replace("\ufeff", "").strip() or f"column {number}"
        if folded(name) in seen:
            raise UserError(f"{source}: two columns are called {name}. Rename one.")
        seen.add(folded(name))
        names.append(name)
        if cell.strip():
            last_named = number
    return names[:last_named]


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _find_dialect(
    file: TextIO, name: str, usual_delimiter: str, usable_columns: Collection[str], notes: Notes
) -> Dialect:
    first_lines = list(islice(lines_of(file, name), HEADER_WITHIN))
    dialect = _find_header(first_lines, name, usual_delimiter, usable_columns, notes)

    table_lines = first_lines[dialect.lines_above_header :]
    in_header = _share_spaced(table_lines[:1], dialect.delimiter)
    in_all = _share_spaced(table_lines, dialect.delimiter)
    if in_header > 0 and in_all > 0.5:
        dialect = replace(dialect, space_after_delimiter=True)
        which = "each delimiter" if in_all == 1 else "most delimiters"
        notes.add(name, f"it has a space after {which}, which is taken for no part of the cell, a guess.")

    # Spreadsheets quote cells in a TSV, and most scripts do not. Only reading it all tells which wrote this one.
    if dialect.delimiter == "\t":
        try:
            for _ in _rows(file, name, dialect):
                pass
        except UserError:
            dialect = replace(dialect, quoting=csv.QUOTE_NONE)
            notes.add(name, "its quotes do not enclose whole cells, so they are read as ordinary text, a guess.")
    return dialect


def _share_spaced(lines: list[str], delimiter: str) -> float:
    """Of the delimiters that are outside quotes, the share that a space follows."""
    outside_quotes = "".join(lines).split('"')[0::2]
    text = "x".join(outside_quotes).removesuffix(delimiter)  # each x stands for a quoted cell
    return text.count(delimiter + " ") / max(1, text.count(delimiter))


def _find_header(
    lines: list[str], name: str, usual_delimiter: str, usable_columns: Collection[str], notes: Notes
) -> Dialect:
    """The delimiter and the line that give the most usable names. In a tie the first line wins, then the widest."""
    declared = _declared_delimiter(lines)
    if declared:
        delimiters = [declared]
        first = 1
    else:
        delimiters = [usual_delimiter, *(other for other in DELIMITERS if other != usual_delimiter)]
        first = 0
    padding = "".join(delimiters) + ' \n"'
    filled_lines = [i for i in range(first, len(lines)) if lines[i].strip(padding)]

    def merit(guess: Dialect) -> tuple[int, int, int]:
        line = lines[guess.lines_above_header].rstrip("\n")
        cells = next(csv.reader([line], delimiter=guess.delimiter), [])
        names = {folded(cell[:200]) for cell in cells}  # `folded` caches its argument, so a long cell is cut
        width = len([cell for cell in cells if cell.strip()])
        return len(names.intersection(usable_columns)), -guess.lines_above_header, width

    guesses = [Dialect(delimiter, i) for delimiter in delimiters for i in filled_lines]
    best = max(guesses, key=merit, default=Dialect(usual_delimiter, 0))
    if best.delimiter != usual_delimiter and not declared:
        notes.add(name, f"its cells are taken to be separated by {DELIMITERS[best.delimiter]}, a guess.")
    if filled_lines and best.lines_above_header > filled_lines[0]:
        source = f"{name}:{best.lines_above_header + 1}"
        notes.add(source, "this line is taken for the header, a guess. What is above it is left out.")
    return best


def _declared_delimiter(lines: list[str]) -> str | None:
    """Excel names the delimiter in a first line such as `sep=;`."""
    if not lines:
        return None
    line = lines[0].strip("\ufeff\n").strip('"')
    if line.lower().startswith("sep=") and len(line) > len("sep="):
        return line[len("sep=")]
    return None
