"""The numbers that go with an example: `data.weight`, and the columns that the objective asks for.

They reach the loss as fp32, where a wrong one would do harm unseen. So a cell is a number beyond doubt, or its row
is a bad row.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from minitune.data.chats.messages import as_text
from minitune.data.chats.rows.cells import Cells
from minitune.data.files.record import Record, column_spellings, folded
from minitune.data.notes import Notes
from minitune.errors import UserError, closest, suggest

LARGEST = float(np.finfo(np.float32).max)
NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?")  # `float` alone would take 1_5 for 15
NUMBER_WITH_COMMA = re.compile(r"[+-]?[0-9.]*,[0-9.,]+")
BOOLEANS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class NumericColumns:
    """Which columns are read as numbers."""

    for_objective: tuple[str, ...] = ()
    weight: str | None = None
    weight_is_optional: bool = False  # a held-out file may do without

    @property
    def names(self) -> list[str]:
        """The keys of `Example.columns`. They are sorted, so that the order of asking changes no hash."""
        names = set(self.for_objective)
        if self.weight is not None:
            names.add(self.weight)
        return sorted(names)


class NumberReader:
    """Reads each row's numeric columns."""

    def __init__(self, wanted: NumericColumns, notes: Notes) -> None:
        self.wanted = wanted
        self.notes = notes
        self.columns = {name: name for name in wanted.names}  # a key of `Example.columns` -> the column that it names
        if wanted.weight is not None and wanted.weight.startswith("{") and wanted.weight.endswith("}"):
            self.columns[wanted.weight] = wanted.weight[1:-1]  # written as data.prompt's columns are
        self.file_lacks_weight = False

    def begin_file(self, name: str, first_records: list[Record]) -> None:
        """A column that a whole file lacks is a fault of the settings, so `data.bad_rows=skip` does not hide it."""
        self.file_lacks_weight = False
        spellings = column_spellings(first_records)
        if not spellings:  # the first rows are all bad, and each will say why
            return
        for key, column in self.columns.items():
            if folded(column) in spellings:
                continue
            if self.wanted.weight_is_optional and key not in self.wanted.for_objective:
                self.file_lacks_weight = True
                self.notes.add(name, f"it has no column `{column}` (data.weight), so each example has the weight 1.")
                continue
            raise UserError(
                f"{name}:{first_records[0].line}: {self._asker(key)} needs the column `{column}`, which is not in "
                f"this data. Add it, or name another. {suggest(column, spellings.values())}"
            )

    def read(self, cells: Cells) -> dict[str, float]:
        numbers = {}
        for key, column in self.columns.items():
            if key == self.wanted.weight:
                numbers[key] = self._read_weight(column, cells)
            else:
                numbers[key] = _read_number(column, self._asker(key), cells)
        return numbers

    def _read_weight(self, column: str, cells: Cells) -> float:
        if self.file_lacks_weight:
            if cells.has_value(folded(column)):
                raise cells.error(f"`{column}` (data.weight) is a column only from here on. Give it to every row.")
            return 1.0
        weight = _read_number(column, "data.weight", cells)
        if weight < 0:
            raise cells.error(f"`{column}` is {weight:g}, and data.weight cannot be negative. Make it 0 or more.")
        return weight

    def _asker(self, key: str) -> str:
        return "data.weight" if key == self.wanted.weight else "the objective"


def _read_number(column: str, asker: str, cells: Cells) -> float:
    """`asker` is what needs the number, as a message names it."""
    if not cells.has_column(folded(column)):
        hint = _did_you_mean(column, cells.unused())
        raise cells.error(f"`{column}` is missing, and {asker} needs a number. Add it, or remove the row.{hint}")
    cell = cells.take(column)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        state = "null" if cell is None else "empty"
        raise cells.error(f"`{column}` is {state}, and {asker} needs a number. Fill it in, or remove the row.")

    number = _as_number(cell)
    if number is not None and abs(number) <= LARGEST:  # NaN fails this too
        return float(number)

    shown = repr(cell[:40]) if isinstance(cell, str) else as_text(cell)[:40]
    if number is not None:
        raise cells.error(f"`{column}` is {shown}, which is not finite in fp32. Use a number within ±3.4e38.")
    if isinstance(cell, str) and NUMBER_WITH_COMMA.fullmatch(cell.strip()):
        raise cells.error(
            f"`{column}` is {shown}, and its comma could mark decimals or thousands. Write it as in 1.5 or 1500."
        )
    raise cells.error(f"`{column}` is {shown}, and {asker} needs a number. Write it as in 2 or 0.5.")


def _as_number(cell: Any) -> float | None:
    """An integer stays one, since it may be too large for a float."""
    if isinstance(cell, bool | int | float):
        return cell
    if isinstance(cell, Decimal):  # from Parquet
        return float(cell)
    if not isinstance(cell, str):
        return None
    text = cell.strip().lower()
    if NUMBER.fullmatch(text):
        return float(text)
    return BOOLEANS.get(text)


def _did_you_mean(column: str, others: Iterable[str]) -> str:
    match = closest(column, others)
    return f" Did you mean {match}?" if match else ""
