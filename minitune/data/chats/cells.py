"""A row's cells, found by a column's name whatever its case and the spaces around it."""

from typing import Any

from minitune.data.files.record import Record, folded
from minitune.data.notes import Notes
from minitune.errors import UserError


class Cells:
    """One row while it is being read. It remembers which cells were taken, so that the rest can be named."""

    def __init__(self, record: Record, source: str, notes: Notes) -> None:
        self.record = record
        self.source = source  # file:line
        self.notes = notes
        self.spellings = {folded(column): column for column in record.columns}
        self.taken: set[str] = set()  # as the row spells them

    def has_column(self, name: str) -> bool:
        """Whether the row has this column, even with a null in it. `name` is folded."""
        return name in self.spellings

    def has_value(self, name: str) -> bool:
        """Whether the row has this column, and it is not null. `name` is folded."""
        return self.has_column(name) and self.record.columns[self.spellings[name]] is not None

    def take(self, name: str) -> Any:
        """The cell, or None if the row lacks it. The exact spelling comes before any other."""
        cells = self.record.columns
        if name not in cells:
            wanted = folded(name)
            matches = [column for column in cells if folded(column) == wanted]
            if len(matches) > 1:
                raise self.error(f"two columns could be {name}, in different spellings. Rename one.")
            if not matches:
                return None
            name = matches[0]
        self.taken.add(name)
        return cells[name]

    def unused(self) -> list[str]:
        """The columns that hold something, and were not taken."""
        cells = self.record.columns
        return [column for column, cell in cells.items() if cell is not None and column not in self.taken]

    def note(self, message: str) -> None:
        self.notes.add(self.source, message)

    def error(self, message: str) -> UserError:
        return UserError(f"{self.source}: {message}")
