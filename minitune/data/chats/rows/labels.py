"""Whether a row's answer is a good one or a bad one, for KTO."""

import re
from collections.abc import Iterable
from typing import Any

from minitune.data.chats.messages import as_text
from minitune.data.chats.rows.cells import Cells
from minitune.data.chats.rows.shapes import messages_column
from minitune.data.chats.rows.spellings import BAD_LABELS, GOOD_LABELS, LABEL_COLUMNS
from minitune.data.files.record import Record, column_spellings, folded
from minitune.errors import UserError, suggest

LABEL = "label"  # its name in `Example.columns`: 1 for good, and 0 for bad
IS_GOOD = dict.fromkeys(GOOD_LABELS, True) | dict.fromkeys(BAD_LABELS, False)


class LabelReader:
    """`data.label` names a column, as `thumbs` or `{thumbs}`, or else is one label for a whole source."""

    def __init__(self, setting: str | None) -> None:
        self.setting = setting
        self.columns = [messages_column(setting)] if setting else list(LABEL_COLUMNS)
        self.constant: bool | None = None
        self._seen: set[str] = set()

    def begin_file(self, source: str, first_records: Iterable[Record]) -> None:
        self._seen = set()
        self.constant = None
        spellings = column_spellings(first_records)
        if self.setting is None or not spellings or folded(self.columns[0]) in spellings:
            return
        self.constant = IS_GOOD.get(_word(self.setting))
        if self.constant is None:
            raise UserError(
                f"{source}: data.label names no column of this file. {suggest(self.columns[0], spellings.values())}"
            )

    def read(self, cells: Cells) -> bool:
        if self.constant is not None:
            return self.constant
        present = [column for column in self.columns if cells.has_column(folded(column))]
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
