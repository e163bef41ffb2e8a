r"""Settings such as `data.prompt: "{question}"`, which map a file's own columns to the parts of an example.

The file's columns are learned first, from its first rows. `{a column's name}` is then filled, and anything else that
looks like a placeholder (braces.py) is refused, since it would be trained on as text.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from minitune.config import DataConfig
from minitune.data.files.record import Record, column_spellings, folded
from minitune.data.messages import as_text
from minitune.data.notes import Notes
from minitune.data.rows.braces import LITERAL_MARK, Braces, find_braces
from minitune.data.rows.cells import Cells
from minitune.data.rows.json_cells import Place, find_places, write_cell
from minitune.errors import UserError, closest

KEYS = ("prompt", "response", "reasoning", "text", "system", "chosen", "rejected", "context")
SYSTEM_TURNS = ("system", "context")  # the second is distill.context


@dataclass
class Form:
    """A setting, cut at the columns of one file. It has one text more than it has columns."""

    texts: list[str] = field(default_factory=list)
    columns: list[Braces] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)  # each column's
    kept: list[Braces] = field(default_factory=list)  # they are in the texts, because the file has no such column
    notes: list[str] = field(default_factory=list)


class ColumnMapping:
    """Those of KEYS that the config sets, and the columns of the file that is being read."""

    def __init__(self, config: DataConfig, trained_columns: Collection[str] | None = None) -> None:
        """`trained_columns` are those that a run's data had, folded, for generating with that run."""
        self.trained_columns = trained_columns
        self.settings: dict[str, str] = {key: getattr(config, key) for key in KEYS if vars(config).get(key) is not None}
        self.braces = {key: find_braces(setting) for key, setting in self.settings.items()}
        pairs = [braces for own in self.braces.values() for braces in own]
        # Each is filled, if it is a column.
        self.placeholders = {braces.column for braces in pairs if braces.kind != "literal"}

        self.columns: dict[str, str] = {}  # the file's: folded -> as it spells them
        self._forms: dict[str, Form] = {}
        self._first_met: dict[tuple[str, int], tuple[bool, str]] = {}  # whether a pair was a column, and in which file

    def __contains__(self, key: str) -> bool:
        return key in self.settings

    def sole_column(self, key: str) -> str | None:
        """The column's name, if the setting is one placeholder and nothing else."""
        if key not in self.settings:
            return None
        form = self.form(key)
        return form.columns[0].name if form.texts == ["", ""] else None

    def columns_of(self, records: Sequence[Record]) -> dict[str, str]:
        """Those that any of the records has, with the placeholders that reach into their cells."""
        columns = column_spellings(records)
        rows = [Cells(record, "", Notes()) for record in records]
        for name in self.placeholders - columns.keys():
            outer, is_path, _ = name.rpartition(".")
            if is_path and any(row.has_column(name) for row in rows):
                columns[name] = name
            elif is_path and rows and isinstance(rows[0].peek(outer), dict):  # for a message to suggest
                columns |= {folded(f"{outer}.{key}"): f"{outer}.{key}" for key in rows[0].peek(outer)}
        return columns

    def begin_file(self, source: str, first_records: Sequence[Record], keys: Iterable[str]) -> None:
        """Learns a file's columns, and checks these settings against them."""
        self.set_columns(self.columns_of(first_records))
        if not self.columns:  # the first rows are all bad, and each will say why
            return
        for key in keys:
            if key in self.settings:
                self._check(key, source)
                self._check_against_earlier_files(key, source)

    def set_columns(self, spellings: dict[str, str]) -> None:
        self.columns = spellings
        self._forms = {}

    def fill(self, key: str, cells: Cells) -> str:
        """The setting, with this row's cells in place of its columns."""
        form = self.form(key)
        for braces in form.kept:
            self._check_late_column(key, braces, cells)
        for note in form.notes:
            cells.note(note)

        pieces = [form.texts[0]]
        for braces, place, text_after in zip(form.columns, form.places, form.texts[1:], strict=True):
            cell = cells.take(braces.name)
            written = write_cell(cell, place)
            if cell is None:
                cells.note(f"{braces.name} is null or missing, and is read as {written or 'empty'}.")
            elif place != "text" and written != as_text(cell):
                cells.note(f"{braces.written} in {full_key(key)} is inside JSON, so its cell is escaped or quoted.")
            pieces += [written, text_after]
        return "".join(pieces)

    def form(self, key: str) -> Form:
        if key not in self._forms:
            self._forms[key] = self._cut(key)
        return self._forms[key]

    def _cut(self, key: str) -> Form:
        setting = self.settings[key]
        form = Form(texts=[""])
        position = 0
        for braces in self.braces[key]:
            is_column = self._is_column(braces)
            if is_column:
                form.texts[-1] += setting[position : braces.start]
                form.texts.append("")
                form.columns.append(braces)
                position = braces.end
            elif braces.is_doubled:
                form.texts[-1] += setting[position : braces.start - 1] + braces.written
                position = braces.end + 1
            if not is_column and self._can_be_column(braces):
                form.kept.append(braces)
            note = _note_on(key, braces, is_column)
            if note and note not in form.notes:
                form.notes.append(note)
        form.texts[-1] += setting[position:]
        form.places = find_places(form.texts)
        if '{{"' in setting:  # as Python's `format` would want it
            form.notes.append(f"{full_key(key)} has JSON in double braces, which stay double. JSON needs no escape.")
        return form

    # What is a column.

    def _is_column(self, braces: Braces) -> bool:
        return braces.column in self.columns and self._can_be_column(braces)

    def _can_be_column(self, braces: Braces) -> bool:
        if braces.kind == "literal":
            return False
        if self.trained_columns is not None and (braces.is_doubled or braces.kind == "argument"):
            return braces.column in self.trained_columns  # or else training saw it as text
        return True

    def needed(self, key: str) -> list[Braces]:
        """The pairs that must be filled: the placeholders, and whatever else was a column in training."""
        trained = self.trained_columns or ()
        pairs = [braces for braces in self.braces.get(key, []) if braces.kind != "literal"]
        return [one for one in pairs if one.column in trained or (one.kind == "placeholder" and not one.is_doubled)]

    # What is refused.

    def _check(self, key: str, source: str) -> None:
        form = self.form(key)
        suspects = [braces for braces in form.kept if braces.may_be_meant_as_column]
        unused_columns = self.columns.keys() - self.placeholders
        for braces in suspects:
            match = closest(braces.column, unused_columns)
            if match and not braces.is_doubled:
                raise UserError(
                    f"{source}: {full_key(key)} has {braces.written}, which is no column. "
                    f"Did you mean {{{self.columns[match]}}}? {self._how_to_keep(key, braces)}"
                )

        # A system turn may be the same for every row, and so may a prompt that has nothing like a column's name.
        missing = [braces for braces in self.needed(key) if not self._is_column(braces)]
        doubtful = missing + suspects
        may_be_constant = key in SYSTEM_TURNS or (key == "prompt" and not doubtful)
        choices = ", ".join(f"{{{column}}}" for column in self.columns.values())
        if not form.columns and not may_be_constant:
            message = f"{source}: {full_key(key)} names no column of this file. Use one or more of: {choices}."
            if doubtful:
                message += f" {doubtful[0].written} is none of them. {self._how_to_keep(key, doubtful[0])}"
            raise UserError(message)
        if missing:
            raise UserError(
                f"{source}: {full_key(key)} has {missing[0].written}, which is no column of this file's first rows. "
                f"Use one of {choices}, or give it to the first row, if only as null. "
                f"{self._how_to_keep(key, missing[0])}"
            )

    def _check_against_earlier_files(self, key: str, source: str) -> None:
        r"""`{{unit}}` and `\text{unit}` are text in a file with no such column, which is right only if none has it."""
        for braces in self.braces[key]:
            is_column = self._is_column(braces)
            was_column, earlier = self._first_met.setdefault((key, braces.start), (is_column, source))
            if is_column != was_column:
                with_it, without_it = (source, earlier) if is_column else (earlier, source)
                raise UserError(
                    f"{without_it}: {full_key(key)} has {braces.written}, which is a column at {with_it} and not "
                    f"in this file. Give it to both. To keep it as text, write {as_literal(braces)}."
                )

    def _check_late_column(self, key: str, braces: Braces, cells: Cells) -> None:
        if cells.has_column(braces.column):
            raise cells.error(
                f"{braces.written} in {full_key(key)} is a column only from here on. Give it to the first row too."
            )
        if not self.columns and braces in self.needed(key):  # there were no good rows to check the setting against
            raise cells.error(
                f"{full_key(key)} has {braces.written}, which is no column. {self._how_to_keep(key, braces)}"
            )

    def _how_to_keep(self, key: str, braces: Braces) -> str:
        is_inside_another = self.settings[key].endswith("{", 0, braces.start)
        is_enough_to_double = not is_inside_another and (key in SYSTEM_TURNS or self.form(key).columns)
        escaped = "{" + braces.written + "}" if is_enough_to_double else as_literal(braces)
        return f"To keep it as text, write {escaped}."


def full_key(key: str) -> str:
    return "distill.context" if key == "context" else f"data.{key}"


def column_named(setting: str) -> str:
    """A setting that names one column may be `chosen` or `{chosen}`."""
    return setting.strip().removeprefix("{").removesuffix("}")


def as_literal(braces: Braces) -> str:
    return "{{" + LITERAL_MARK + braces.name + "}}"


def _note_on(key: str, braces: Braces, is_column: bool) -> str | None:
    """What to say of a pair that can be taken in two ways."""
    single = braces.written
    double = "{" + single + "}"
    if is_column and braces.kind == "argument":
        return (
            f"{single} in {full_key(key)} is a column, so its cell replaces it, braces and all. "
            f"Write {double} for the cell in braces, or {as_literal(braces)} for the text."
        )
    if is_column and braces.is_doubled:
        return (
            f"{double} in {full_key(key)} is a column, so it gives the cell in braces. "
            f"Write {single} for the cell alone, or {as_literal(braces)} for the text."
        )
    if is_column or not braces.may_be_meant_as_column:
        return None
    if braces.is_doubled:
        return f"{double} in {full_key(key)} is no column, so it gives the text {single}."
    return f"{single} in {full_key(key)} is no column, so it stays as text."
