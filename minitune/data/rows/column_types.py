"""A CSV's cells are all text. Scorers get them as `datasets` gives them to TRL's rewards, where that loses nothing.

So `3` is a number, and `False` is false, if the rest of its column is of that type too. `007` stays as it is.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from minitune.data.files.record import Record

WHOLE = "-?(0|[1-9][0-9]{0,17})"
TOO_LONG = "[-.0-9]{18}"  # more digits than a float holds are an id's
DECIMAL = rf"(?!{TOO_LONG})({WHOLE}(\.[0-9]+)?|-?\.[0-9]+)([eE][-+]?[0-9]{{1,2}})?"
TYPES: dict[str, Callable[[str], Any]] = {
    WHOLE: int,
    DECIMAL: float,
    "True|TRUE|true|False|FALSE|false": lambda cell: cell.lower() == "true",
    "(?s).+": str,
}

ColumnTypes = dict[str, str]  # a column -> the one of TYPES that its cells have


def column_types(first_records: Sequence[Record]) -> ColumnTypes:
    types = {}
    for column in dict.fromkeys(column for record in first_records for column in record.columns):
        cells = [record.columns[column].strip() for record in first_records if column in record.columns]
        types[column] = next(kind for kind in TYPES if all(re.fullmatch(kind, cell) for cell in cells if cell))
    return types


def with_types(cells: dict[str, Any], types: ColumnTypes) -> dict[str, Any]:
    """An empty cell is None. One that is not of its column's type stays text."""
    typed = dict(cells)
    for column in types.keys() & cells.keys():
        cell, kind = cells[column], types[column]
        if kind == WHOLE and "." in str(cell):  # a decimal, after the rows that were looked at
            kind = DECIMAL
        if cell == "":
            typed[column] = None
        elif isinstance(cell, str) and TYPES[kind] is not str and re.fullmatch(kind, cell.strip()):
            typed[column] = TYPES[kind](cell.strip())
    return typed
