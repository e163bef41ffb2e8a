"""`generate --file IN --to OUT`: the rows of IN as they were, each with its answer, as CSV, JSONL or Parquet."""

import csv
import json
import os
import re
from pathlib import Path
from typing import Any

from minitune.config import Source
from minitune.data.files.arrow_files import table_format, whole_table
from minitune.data.files.readers import extension_of
from minitune.data.files.record import folded
from minitune.data.files.sources import find_files
from minitune.data.messages import as_text
from minitune.errors import UserError, first_line
from minitune.io.atomic import atomic_write

DELIMITERS = {".csv": ",", ".tsv": "\t"}
ENDINGS = (*DELIMITERS, ".jsonl", ".parquet")
NOT_COLUMNS = ("stopped", "base_stopped")
FORMULA = re.compile(r"\s*[=+@-]")
NUMBER = re.compile(r"\s*[+-]?[0-9.,]*([0-9][eE][+-]?[0-9]+)?%?\s*")  # or a lone sign, which runs nothing either

Row = dict[str, Any]


class AnswersTable:
    """Whatever would keep it from being written is refused when it is made, before any answer is."""

    def __init__(self, origin: str, rows: list[Row], to: Path, overwrite: bool) -> None:
        self.rows = rows
        self.names = list(dict.fromkeys(name for row in rows for name in row))
        self.to = to
        self.ending = to.suffix.lower()
        if self.ending not in ENDINGS:
            raise UserError(f"--to: {to} has no known format. End its name in {', '.join(ENDINGS)}.")
        if to.is_dir() or not os.access(to.parent, os.W_OK):
            raise UserError(f"--to: {to} cannot be written. Name a file, in a folder that is there.")
        if to.exists() and not overwrite:
            raise UserError(f"--to: {to} is there already. Name another file, or pass --overwrite.")
        self.typed = self._with_types(origin) if self.ending == ".parquet" else None

    def write(self, answers: list[Row]) -> None:
        added = [name for name in dict.fromkeys(name for one in answers for name in one) if name not in NOT_COLUMNS]
        renamed = {name: self._free_name(name, added) for name in self.names}
        rows = []
        for row, answer in zip(self.rows, answers, strict=True):
            rows.append(
                {renamed[name]: cell for name, cell in row.items()} | {name: answer.get(name) for name in added}
            )

        with atomic_write(self.to) as partial:
            if self.typed is not None:
                _write_parquet(partial, self.typed.rename_columns(renamed), rows, added)
            elif self.ending == ".jsonl":
                lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
                partial.write_text("".join(lines), encoding="utf-8")
            else:
                _write_csv(partial, rows, [*renamed.values(), *added], DELIMITERS[self.ending])

    def _free_name(self, name: str, added: list[str]) -> str:
        if folded(name) not in added:
            return name
        while name in self.names or folded(name) in added:
            name = f"column_{name}"
        return name

    def _with_types(self, origin: str) -> Any:
        """The rows as an Arrow table. Those that came from one keep its types, such as dates."""
        import pyarrow

        paths = [(file.fetch(), extension_of(file.name)) for file in find_files("--file", Source(origin))]
        kinds = [(path, table_format(path, extension)) for path, extension in paths]
        try:
            if all(kind for _, kind in kinds):
                tables = [whole_table(path, str(kind)) for path, kind in kinds]
                return pyarrow.concat_tables(tables, promote_options="permissive")
            table = pyarrow.table({name: [row.get(name) for row in self.rows] for name in self.names})
            _write_parquet(pyarrow.BufferOutputStream(), table.slice(0, 0), [], [])
            return table
        except (pyarrow.ArrowException, OverflowError) as error:
            raise UserError(
                f"--to: Parquet cannot hold the columns of {origin} as they are ({first_line(error)}). Write .jsonl."
            ) from None


def _write_parquet(file: Any, table: Any, rows: list[Row], added: list[str]) -> None:
    import pyarrow
    from pyarrow import parquet

    for name in added:
        cells = [as_text(row[name]) if isinstance(row[name], list) else row[name] for row in rows]  # calls, as JSON
        table = table.append_column(name, pyarrow.array(cells))
    parquet.write_table(table, file)


def _write_csv(path: Path, rows: list[Row], names: list[str], delimiter: str) -> None:
    lines = [names, *([as_text(row.get(name)) for name in names] for row in rows)]
    is_ascii = all(cell.isascii() for line in lines for cell in line)
    with path.open("w", encoding="ascii" if is_ascii else "utf-8-sig", newline="") as file:  # Excel needs that mark
        csv.writer(file, delimiter=delimiter).writerows(map(_not_a_formula, line) for line in lines)


def _not_a_formula(cell: str) -> str:
    """A spreadsheet would run `=HYPERLINK(...)`, whoever wrote it. After an apostrophe, it is text."""
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell
