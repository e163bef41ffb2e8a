"""A row's cells, by a column's name whatever its case and the spaces around it. `a.b` reaches into the cell `a`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from minitune.data.files.json_files import parse_if_text
from minitune.data.files.record import Record, folded
from minitune.data.notes import Notes
from minitune.errors import UserError

MISSING: Any = object()


class Cells:
    """One row while it is being read. It remembers which cells were taken, so that the rest can be named."""

    def __init__(self, record: Record, source: str, notes: Notes) -> None:
        self.record = record
        self.source = source  # file:line
        self.notes = notes
        self.spellings = {folded(column): column for column in record.columns}
        self.taken: set[str] = set()  # as the row spells them

    def has_column(self, name: str) -> bool:
        """Even with a null in it."""
        return self._find(name)[1] is not MISSING

    def has_value(self, name: str) -> bool:
        return self.peek(name) is not None

    def among(self, names: Iterable[str]) -> list[str]:
        """Those of these folded names under which the row has a value."""
        return [name for name in names if name in self.spellings and self.has_value(name)]

    def take(self, name: str) -> Any:
        """The cell, or None if the row lacks it."""
        column, cell = self._find(name)
        if cell is MISSING:
            return None
        self.taken.add(column)
        if folded(column) != folded(name):
            self.taken.add(name)
        return cell

    def peek(self, name: str) -> Any:
        """The same, but the cell still counts as unused."""
        _, cell = self._find(name)
        return None if cell is MISSING else cell

    def _find(self, name: str) -> tuple[str, Any]:
        """The column as the row spells it, and the cell. The exact spelling comes before any other."""
        columns = self.record.columns
        if name in columns:
            return name, columns[name]
        column = self.spellings.get(folded(name))
        if column is not None:
            if any(other != column and folded(other) == folded(name) for other in columns):
                raise self.error(f"two columns could be {name}, in different spellings. Rename one.")
            return column, columns[column]
        outer, _, key = name.rpartition(".")
        if not outer:
            return name, MISSING

        column, cell = self._find(outer)
        with suppress(UserError):
            cell = parse_if_text(cell, "")
        if isinstance(cell, list):
            cell = dict(enumerate(cell))
        inner = {folded(str(own)): value for own, value in cell.items()} if isinstance(cell, dict) else {}
        return column, inner.get(folded(key), MISSING)

    def unused(self) -> list[str]:
        """The columns that hold something, and were not taken."""
        cells = self.record.columns
        return [column for column, cell in cells.items() if cell is not None and column not in self.taken]

    def note(self, message: str) -> None:
        self.notes.add(self.source, message)

    def error(self, message: str) -> UserError:
        return UserError(f"{self.source}: {message}")
