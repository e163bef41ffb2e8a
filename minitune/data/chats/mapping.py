r"""Settings such as `data.prompt: "{question}"`, which map a file's own columns to the parts of an example.

Only `{a column's name}` is replaced, so that JSON and LaTeX survive. To tell a row that lacks a column from the
braces in `\frac{a}{b}`, the file's columns are learned first, from its first rows.
"""

import re
from collections.abc import Iterable

from minitune.config import DataConfig
from minitune.data.chats.cells import Cells
from minitune.data.chats.messages import as_text
from minitune.data.files.record import Record, column_spellings, folded
from minitune.errors import UserError, closest

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
KEYS = ("prompt", "response", "reasoning", "text", "system")


class ColumnMapping:
    """Those of KEYS that the config sets, and the columns of the file that is being read."""

    def __init__(self, config: DataConfig) -> None:
        self.settings: dict[str, str] = {}
        self.placeholders: set[str] = set()  # folded
        for key in KEYS:
            setting = getattr(config, key)
            if setting is not None:
                self.settings[key] = setting
                self.placeholders.update(_placeholders(setting))
        self.columns: dict[str, str] = {}  # the file's: folded -> as it spells them

    def __contains__(self, key: str) -> bool:
        return key in self.settings

    def sole_column(self, key: str) -> str | None:
        """The column's name, if the setting is one placeholder and nothing else."""
        match = PLACEHOLDER.fullmatch(self.settings.get(key, ""))
        return match[1] if match and folded(match[1]) in self.columns else None

    def begin_file(self, source: str, first_records: Iterable[Record], keys: Iterable[str]) -> None:
        """Learns a file's columns, and checks these settings against them."""
        self.columns = column_spellings(first_records)
        if not self.columns:  # the first rows are all bad, and each will say why
            return
        for key in keys:
            if key in self.settings:
                self._check(key, source)

    def _check(self, key: str, source: str) -> None:
        """Other braces are left as they are, so a misspelt column would otherwise be trained on as text."""
        names = _placeholders(self.settings[key])
        unused_columns = self.columns.keys() - self.placeholders
        for name in names:
            if name in self.columns:
                continue
            match = closest(name, unused_columns)
            if match:
                raise UserError(
                    f"{source}: data.{key} has {{{name}}}, which is no column. Did you mean {{{self.columns[match]}}}?"
                )

        # A system turn may be the same for every row, and so may a prompt that has nothing like a column's name.
        if key == "system":
            return
        if key == "prompt" and not any(name.isidentifier() for name in names):
            return
        if not any(name in self.columns for name in names):
            choices = ", ".join(f"{{{column}}}" for column in self.columns.values())
            raise UserError(f"{source}: data.{key} names no column of this file. Use one or more of: {choices}.")

    def fill(self, key: str, cells: Cells) -> str:
        """The setting, with this row's cells in place of its columns."""

        def replacement(match: re.Match[str]) -> str:
            placeholder = match[0]  # with its braces
            name = match[1]
            if folded(name) in self.columns:
                cell = cells.take(name)
                if cell is None:
                    cells.note(f"{name} is null or missing, and is read as empty.")
                return as_text(cell)
            if cells.has_column(folded(name)):
                raise cells.error(
                    f"{placeholder} in data.{key} is a column only from here on. Give it to the first row too."
                )
            if folded(name).isidentifier():
                cells.note(f"{placeholder} in data.{key} is no column, so it stays as text.")
            return placeholder

        return PLACEHOLDER.sub(replacement, self.settings[key])


def _placeholders(setting: str) -> list[str]:
    return [folded(name) for name in PLACEHOLDER.findall(setting)]
