"""The keys of a message, a part or a call. Each is understood, known to be harmless, or an error."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from minitune.config import DataConfig
from minitune.data.rows.cells import Cells
from minitune.data.rows.spellings import HARMLESS_ENDINGS, HARMLESS_KEYS, normalised
from minitune.errors import UserError


class Place(NamedTuple):
    """A place in a row, such as `message 2`, and the settings by which the row is read."""

    cells: Cells
    config: DataConfig
    name: str = ""

    def __str__(self) -> str:
        return f"{self.cells.source}: {self.name}"

    def at(self, name: str) -> "Place":
        return Place(self.cells, self.config, name)

    def inside(self, name: str) -> "Place":
        return self.at(f"{self.name}: {name}")

    def error(self, problem: str) -> UserError:
        return UserError(f"{self} {problem}")

    def ignores(self, key: str) -> bool:
        """Whether `data.ignore_keys` lists this normalised key."""
        return any(normalised(ignored) == key for ignored in self.config.ignore_keys)


class Fields:
    """One object while it is being read. Each key is removed as it is used, so that `finish` finds the rest."""

    def __init__(self, value: dict[str, Any], place: Place) -> None:
        self.place = place
        self.values: dict[str, list[Any]] = {}  # by normalised key. A wrapper and what it holds may both have one.
        self.spellings: dict[str, str] = {}
        self.add(value)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def add(self, value: dict[str, Any]) -> None:
        for spelling, item in value.items():
            key = normalised(spelling)
            if item is None:
                continue
            if self.place.ignores(key):
                self.place.cells.note(f"the key `{spelling}` is left out, by data.ignore_keys.")
                continue
            self.values.setdefault(key, []).append(item)
            self.spellings[key] = spelling

    def unwrap(self, keys: Iterable[str]) -> None:
        """Takes the keys of the object under each of `keys` as this object's own."""
        for key in keys:
            for value in self.values.pop(key, []):
                wrapped = unwrapped(value)
                if wrapped is None:
                    self.values.setdefault(key, []).append(value)
                else:
                    self.add(wrapped)

    def take_all(self, keys: Iterable[str]) -> list[Any]:
        """The values under these keys that hold something."""
        return [value for value in self._pop(keys) if not is_empty(value)]

    def take(self, keys: Iterable[str]) -> Any:
        """The one value that has these spellings, or None."""
        present = [key for key in keys if key in self.values]
        values = self._pop(present)
        filled = [value for value in values if not is_empty(value)] or values[:1]
        if any(value != filled[0] for value in filled[1:]):
            names = " and ".join(f"`{self.spellings[key]}`" for key in dict.fromkeys(present))
            raise self.place.error(f"has different values under {names}. Keep one, or list one in data.ignore_keys.")
        return filled[0] if filled else None

    def finish(self) -> None:
        """What is left would be dropped, so it must be empty or harmless."""
        for key, values in self.values.items():
            if key in HARMLESS_KEYS or key.endswith(HARMLESS_ENDINGS) or is_empty(values):
                continue
            spelling = self.spellings[key]
            raise self.place.error(
                f"has the key `{spelling}`, which is not known, so what it holds would be lost. "
                f"Rename it, or leave it out with data.ignore_keys=[{spelling}]."
            )

    def _pop(self, keys: Iterable[str]) -> list[Any]:
        return [value for key in keys if key in self.values for value in self.values.pop(key)]


def is_empty(value: Any) -> bool:
    """Null, blank, or a list or an object of nothing else. False and 0 say something."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, dict):
        return all(is_empty(item) for item in value.values())
    if isinstance(value, list):
        return all(is_empty(item) for item in value)
    return value is None


def unwrapped(value: Any) -> dict[str, Any] | None:
    """The object that this is, or that is alone in this list."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, dict) else None


def by_normalised_key(value: Any) -> dict[str, Any]:
    """An object's keys that are not null, for a look that takes nothing. What is no object has none."""
    if not isinstance(value, dict):
        return {}
    return {normalised(key): item for key, item in value.items() if item is not None}
