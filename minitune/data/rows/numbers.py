"""The numbers that go with an example: `data.weight`, KTO's label, and the columns that the objective asks for.

They reach the loss as fp32, where a wrong one would do harm unseen. So a cell is a number beyond doubt, or its row
is a bad row.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minitune.data.files.record import Record, column_spellings
from minitune.data.messages import as_text
from minitune.data.notes import Notes
from minitune.data.rows.cells import Cells
from minitune.data.rows.mapping import column_named
from minitune.data.rows.spellings import BAD_LABELS, GOOD_LABELS, LABEL_COLUMNS
from minitune.errors import UserError, closest, suggest

LARGEST = float(np.finfo(np.float32).max)
NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?")  # `float` alone would take 1_5 for 15
NUMBER_WITH_COMMA = re.compile(r"[+-]?[0-9.]*,[0-9.,]+")
BOOLEANS = {"true": 1.0, "false": 0.0}
SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z][A-Z/0]+[!?])|Err:[0-9]+")  # such as #DIV/0!
LABEL = "label"  # its name in `Example.columns`: 1 for good, and 0 for bad
IS_GOOD = dict.fromkeys(GOOD_LABELS, True) | dict.fromkeys(BAD_LABELS, False)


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
        if wanted.weight is not None:
            self.columns[wanted.weight] = column_named(wanted.weight)
        self.file_lacks_weight = False

    def begin_file(self, name: str, first_records: list[Record]) -> None:
        """A column that a whole file lacks is a fault of the settings, so `data.bad_rows=skip` does not hide it."""
        self.file_lacks_weight = False
        spellings = column_spellings(first_records)
        if not spellings:  # the first rows are all bad, and each will say why
            return
        for key, column in self.columns.items():
            if any(Cells(record, name, self.notes).has_column(column) for record in first_records):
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
            if cells.has_value(column):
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
    if not cells.has_column(column):
        match = closest(column, cells.unused())
        hint = f" Did you mean {match}?" if match else ""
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
    if not isinstance(cell, str):
        return None
    text = cell.strip().lower()
    if NUMBER.fullmatch(text):
        return float(text)
    return BOOLEANS.get(text)


class LabelReader:
    """`data.label` names a column, as `thumbs` or `{thumbs}`, or else is one label for a whole source."""

    def __init__(self, setting: str | None, source: str = "", first_records: Sequence[Record] = ()) -> None:
        """It serves one file, of which these are the first records."""
        self.columns = [column_named(setting)] if setting else list(LABEL_COLUMNS)
        self.constant: bool | None = None
        self._seen: set[str] = set()
        spellings = column_spellings(first_records)
        has_column = any(Cells(record, source, Notes()).has_column(self.columns[0]) for record in first_records)
        if setting is None or not spellings or has_column:
            return
        self.constant = IS_GOOD.get(_word(setting))
        if self.constant is None:
            raise UserError(
                f"{source}: data.label names no column of this file. {suggest(self.columns[0], spellings.values())}"
            )

    def read(self, cells: Cells) -> bool:
        if self.constant is not None:
            return self.constant
        present = [column for column in self.columns if cells.has_column(column)]
        if not present:
            raise cells.error(
                f"KTO needs a label for each row, and this one has no `{self.columns[0]}`. Add it as true or false, "
                "name its column in data.label, or give the row `chosen` and `rejected`."
            )
        cell = cells.take(present[0])
        word = _word(cell)
        if word not in IS_GOOD:
            shown = repr(as_text(cell)[:40]) if word else "empty"
            raise cells.error(f"`{present[0]}` is {shown}, which is no label. Use true or false, 1 or 0, or yes or no.")
        self._seen.add(word)
        if {"0", "-1"} <= self._seen:
            raise cells.error(f"`{present[0]}` has both 0 and -1, so 0 may mean neither good nor bad. Use two values.")
        return IS_GOOD[word]


def _word(cell: Any) -> str:
    """`Thumbs up` is thumbs_up, and `+1` and `1.0` are 1. An emoji loses its skin tone."""
    text = as_text(cell).strip().lower().removeprefix("+")
    text = re.sub(r"(?<=[0-9])[.,]0+$|[\ufe0f\U0001f3fb-\U0001f3ff]", "", text)
    return re.sub(r"(?<=[a-z])[ -](?=[a-z])", "_", text)
