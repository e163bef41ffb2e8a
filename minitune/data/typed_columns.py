"""A typed text, and columns given by name -> `data.prompt` and `data.system`, filled as a row of the data would be."""

from collections.abc import Collection, Mapping
from typing import Any

from minitune.config import DataConfig
from minitune.data.files.record import Record, folded
from minitune.data.notes import Notes
from minitune.data.rows.cells import Cells
from minitune.data.rows.mapping import ColumnMapping
from minitune.errors import UserError, logger, suggest

Columns = Mapping[str, Any]
TYPED = "the prompt"  # what messages call a prompt that has no file:line


class TypedColumns:
    """Makes a row of what the user typed. The text goes to the first column of `data.prompt` that is not given."""

    def __init__(self, config: DataConfig, trained_columns: Collection[str] | None) -> None:
        self.mapping = ColumnMapping(config, trained_columns)
        self.names = {key: self._names_in(key) for key in ("prompt", "system")}
        self.keeps_others = False  # as an agent's environment does
        self._said: set[str] = set()

    def _names_in(self, key: str) -> dict[str, str]:
        """The setting's columns, in order: folded -> as it spells them."""
        pairs = self.mapping.needed(key)
        if not pairs and key == "prompt" and self.mapping.trained_columns is None:  # there is no run to ask
            pairs = [braces for braces in self.mapping.braces.get(key, []) if braces.may_be_meant_as_column]
        return {braces.column: braces.name.strip() for braces in pairs}

    @property
    def _choices(self) -> list[str]:
        pairs = [braces for key in self.names for braces in self.mapping.braces.get(key, [])]
        needed = [*self.names["prompt"].values(), *self.names["system"].values()]
        return needed + [braces.name for braces in pairs if braces.may_be_meant_as_column and not braces.is_doubled]

    def has_place_for(self, name: str) -> bool:
        return folded(name) in map(folded, self._choices)

    def check(self, given: Columns) -> None:
        """A column that no setting has a place for would be dropped."""
        for name in given:
            if not isinstance(name, str) or not (self.keeps_others or self.has_place_for(name)):
                advice = suggest(str(name), self._choices) if self._choices else "They have none, so leave it out."
                raise UserError(f"{name} is no column of data.prompt or data.system. {advice}")

    def not_given(self, key: str, given: Columns) -> list[str]:
        given_names = {folded(name) for name in given}
        return [name for column, name in self.names[key].items() if column not in given_names]

    def fill_the_prompt(self, given: Columns) -> bool:
        """Whether these columns are a whole prompt, with no place left for a text."""
        return bool(self.names["prompt"]) and not self.not_given("prompt", given)

    def require_all(self, given: Columns) -> None:
        missing = ", ".join(self.not_given("prompt", given))
        if missing:
            raise UserError(f'data.prompt has columns that are not given: {missing}. Add each, if only as "".')

    def row(self, text: str, given: Columns, strict: bool) -> dict[str, Any]:
        """Columns that are left over are empty, with a warning. If `strict`, what may garble the text is refused."""
        if not self.names["prompt"]:
            return dict(given)
        if self.fill_the_prompt(given):
            raise UserError("every column of data.prompt is given, so the text has no place. Leave one of them out.")

        first, *others = self.not_given("prompt", given)
        row = {**given, first: text, **dict.fromkeys(others, "")}
        if others and strict and not self._are_one_text([first, *others], row):
            raise UserError(
                f"data.prompt has the columns {', '.join([first, *others])}, and one text cannot fill them all. "
                f"Give them by name, as in {_flags([first, *others])}. The text goes to the one that you leave out."
            )
        if others:
            self._say_once(
                f"The text goes to {{{first}}} in data.prompt, with nothing for {', '.join(others)}. "
                f"Give columns by name, as in {_flags(others)}, or columns={{...}} in Python."
            )
        return row

    def _are_one_text(self, names: list[str], row: Columns) -> bool:
        """Whether only whitespace parts these columns, as in `{instruction} {input}`. A text may be all of them."""
        self._begin(row)
        form = self.mapping.form("prompt")
        wanted = {folded(name) for name in names}
        indices = [i for i, braces in enumerate(form.columns) if braces.column in wanted]
        between = form.texts[indices[0] + 1 : indices[-1] + 1]
        return len(between) == len(indices) - 1 and not "".join(between).strip()

    def prompt(self, row: Columns) -> str | None:
        """None if `data.prompt` has no column to put a text in."""
        return self._fill("prompt", row) if self.names["prompt"] else None

    def system(self, row: Columns) -> str | None:
        if "system" not in self.mapping:
            return None
        return self._fill("system", {**row, **self.empty_system_columns(row)})

    def empty_system_columns(self, row: Columns) -> Columns:
        """Those that the row lacks."""
        missing = self.not_given("system", row)
        if missing:
            self._say_once(
                f"data.system has columns that are left empty: {', '.join(missing)}. "
                f"Give them by name, as in {_flags(missing)}, or columns={{...}} in Python."
            )
        return dict.fromkeys(missing, "")

    def _fill(self, key: str, row: Columns) -> str:
        self._begin(row)
        return self.mapping.fill(key, Cells(Record(1, dict(row)), TYPED, Notes()))

    def _begin(self, row: Columns) -> None:
        self.mapping.set_columns({folded(name): name for name in row})

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)


def _flags(names: list[str]) -> str:
    return " ".join(f'--column "{name}=..."' for name in names)
