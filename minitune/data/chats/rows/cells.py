"""A row's cells, found by a column's name whatever its case and the spaces around it."""

import re
from typing import Any

from minitune.data.files.record import Record, folded
from minitune.data.notes import Notes
from minitune.errors import UserError

IN_SPREADSHEET = re.compile(r"\.[ct]sv(\.\w+)?:[0-9]+$", re.IGNORECASE)


class Cells:
    """One row while it is being read. It remembers which cells were taken, so that the rest can be named."""

    def __init__(self, record: Record, source: str, notes: Notes) -> None:
        self.record = record
        self.source = source  # file:line
        self.notes = notes
        self.spellings = {folded(column): column for column in record.columns}
        self.taken: set[str] = set()  # as the row spells them

    @property
    def are_all_text(self) -> bool:
        """Whether the file's format has only text, so that a list or an object has to be JSON in a cell."""
        return IN_SPREADSHEET.search(self.source) is not None

    def has_column(self, name: str) -> bool:
        """Whether the row has this column, even with a null in it. `name` is folded."""
        return name in self.spellings

    def has_value(self, name: str) -> bool:
        """Whether the row has this column, and it is not null. `name` is folded."""
        return name in self.spellings and self.record.columns[self.spellings[name]] is not None

    def take(self, name: str) -> Any:
        """The cell, or None if the row lacks it."""
        column = self._column(name)
        if column is None:
            return None
        self.taken.add(column)
        return self.record.columns[column]

    def peek(self, name: str) -> Any:
        """The same, but the cell still counts as unused."""
        column = self._column(name)
        return None if column is None else self.record.columns[column]

    def _column(self, name: str) -> str | None:
        """The exact spelling comes before any other."""
        if name in self.record.columns:
            return name
        wanted = folded(name)
        matches = [column for column in self.record.columns if folded(column) == wanted]
        if len(matches) > 1:
            raise self.error(f"two columns could be {name}, in different spellings. Rename one.")
        return matches[0] if matches else None

    def unused(self) -> list[str]:
        """The columns that hold something, and were not taken."""
        cells = self.record.columns
        return [column for column, cell in cells.items() if cell is not None and column not in self.taken]

    def note(self, message: str) -> None:
        self.notes.add(self.source, message)

    def error(self, message: str) -> UserError:
        return UserError(f"{self.source}: {message}")
