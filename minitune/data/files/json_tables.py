"""A JSON file that is one object -> its rows, if that object is a whole table and not a row.

    a wrapper       {"data": [{"q": "a"}, {"q": "b"}]}                pandas' orient="table" too
    split           {"columns": ["q"], "data": [["a"], ["b"]]}
    by columns      {"q": ["a", "b"]}                                 `Dataset.to_dict`
                    {"q": {"0": "a", "1": "b"}}                       pandas' default
    by labels       {"0": {"q": "a"}, "1": {"q": "b"}}                pandas' orient="index"

A row may hold lists and objects too. The columns that an example would be made from tell the two apart.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from minitune.data.files.record import folded, is_turn
from minitune.errors import UserError, counted

WRAPPER_KEYS = ("data", "rows", "records", "examples", "instances", "items", "train")


class Table(NamedTuple):
    """The rows that were found in an object."""

    rows: list[Any]
    layout: str  # in words, for the warning


def find_table(whole: dict[str, Any], usable_columns: Collection[str], source: str) -> Table | None:
    usable = {column: cell for column, cell in whole.items() if folded(column) in usable_columns}
    if usable:
        return _by_columns(whole, usable, source)
    return (
        _split(whole, source)
        or _wrapped(whole, usable_columns, source)
        or _by_labels(whole, usable_columns, source)
        or _by_columns(whole, whole, source)  # so that the error about its columns names the right ones
    )


def _split(whole: dict[str, Any], source: str) -> Table | None:
    columns = whole.get("columns")
    data = whole.get("data")
    if not _is_list_of(columns, str | int) or not _is_list_of(data, list):
        return None
    names = [str(column) for column in whole["columns"]]
    if len(set(names)) < len(names):
        raise UserError(f"{source}: two of its `columns` have the same name. Rename one.")
    rows = []
    for number, cells in enumerate(whole["data"], start=1):
        if len(cells) != len(names):
            size = counted(len(cells), "cell")
            raise UserError(f"{source}: row {number} has {size}, and `columns` names {len(names)}. Mend it.")
        rows.append(dict(zip(names, cells, strict=True)))
    return Table(rows, "its `columns` and `data`")


def _wrapped(whole: dict[str, Any], usable_columns: Collection[str], source: str) -> Table | None:
    lists = [key for key in WRAPPER_KEYS if isinstance(whole.get(key), list)]
    if len(lists) == 1 and _is_list_of(whole[lists[0]], dict | list):
        return Table(whole[lists[0]], f"its list `{lists[0]}`")
    objects = [key for key in WRAPPER_KEYS if isinstance(whole.get(key), dict)]
    if len(objects) == 1:
        table = find_table(whole[objects[0]], usable_columns, source)
        return table and Table(table.rows, f"its table `{objects[0]}`")
    return None


def _by_labels(whole: dict[str, Any], usable_columns: Collection[str], source: str) -> Table | None:
    rows = list(whole.values())
    if not rows or not _is_list_of(rows, dict):
        return None
    has_usable_column = any(folded(column) in usable_columns for column in rows[0])
    if _are_numbers(whole) or (has_usable_column and not find_table(rows[0], usable_columns, source)):
        return Table(rows, "its values")
    return None


def _by_columns(whole: dict[str, Any], usable: dict[str, Any], source: str) -> Table | None:
    columns = list(usable.values())
    if not columns:
        return None
    kept: dict[str, Any]
    if _is_list_of(columns, list) and _lists_are_columns(columns):
        lengths = {name: len(cells) for name, cells in usable.items()}
        if len(set(lengths.values())) > 1:
            if usable is whole:
                return None
            counts = ", ".join(f"`{name}` has {length:,}" for name, length in lengths.items())
            raise UserError(
                f"{source}: this is a table stored by columns, whose lengths differ: {counts}. "
                "Make them equal, or if it is one row, put it between [ and ]."
            )
        length = len(columns[0])
        kept = {name: cells for name, cells in whole.items() if isinstance(cells, list) and len(cells) == length}
        rows = [{name: cells[i] for name, cells in kept.items()} for i in range(length)]
    elif _is_list_of(columns, dict) and _objects_are_columns(columns):
        kept = {name: cells for name, cells in whole.items() if isinstance(cells, dict)}
        by_label: dict[str, dict[str, Any]] = {label: {} for cells in columns for label in cells}
        for name, cells in kept.items():
            for label in cells:
                if label in by_label:
                    by_label[label][name] = cells[label]
        rows = list(by_label.values())
    else:
        return None
    others = [name for name in whole if name not in kept]
    return Table(rows, "its columns" + (f" (which leaves out {', '.join(others)})" if others else ""))


def _lists_are_columns(lists: list[list[Any]]) -> bool:
    """One row has lists of turns, of typed parts or of token ids. A table has texts, or lists of those lists."""
    cells = [cell for cells in lists for cell in cells]
    return any(isinstance(cell, str | list) for cell in cells) and not any(map(is_turn, cells))


def _objects_are_columns(objects: list[dict[str, Any]]) -> bool:
    """pandas labels rows by number, unless it was given an index. Then all columns have the same labels."""
    if all(map(_are_numbers, objects)):
        return True
    labels = objects[0].keys()
    is_message = is_turn(objects[0]) or "type" in labels
    return len(labels) > 1 and not is_message and all(cells.keys() == labels for cells in objects)


def _are_numbers(labels: Collection[str]) -> bool:
    """Most of them are, since a table may have a row such as `total`."""
    numbers = [label for label in labels if label.removeprefix("-").isdecimal()]
    return len(numbers) >= len(labels) / 2


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
