"""Reading `config.json`, checked. A setting that we do not implement is refused by name."""

import json
import math
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from minitune.errors import UserError, logger

T = TypeVar("T")
KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}


@dataclass(frozen=True)
class Fields:
    """A JSON object from a model's files. A null counts as a missing key, and a key with no default is required."""

    values: dict[str, Any]
    where: str  # the file, for messages

    def with_defaults(self, **defaults: object) -> "Fields":
        """A family's own values for the keys that its files leave out."""
        return Fields(defaults | self.values, self.where)

    def replacing(self, **values: object) -> "Fields":
        return Fields(self.values | values, self.where)

    def section(self, key: str) -> "Fields":
        """An object inside this one. If there is none, it is empty."""
        return Fields(self.get(key, dict, {}), f"{self.where}: {key}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key)
        if value is None and default is None:
            raise UserError(f"{self.where}: {key} is missing. Mend the file, or download it again.")
        if value is None:
            return cast(T, default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (kind is float and not math.isfinite(cast(float, value))):
            raise self.refuse(key, KINDS.get(kind, "an object"))
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if value < 1:
            raise self.refuse(key, "a whole number from 1 up")
        return value

    def count(self, key: str) -> int:
        value = self.get(key, int, 0)
        if value < 0:
            raise self.refuse(key, "a whole number from 0 up")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if value <= 0:
            raise self.refuse(key, "a number above 0")
        return value

    def per_layer(self, key: str, default: list[T], *supported: T) -> list[T]:
        """A list as long as `default`, of these values."""
        values = self.get(key, list, default)
        if len(values) != len(default) or any(value not in supported for value in values):
            raise self.refuse(key, f"{' or '.join(map(str, supported))} for each of the {len(default)} layers")
        return values

    def require(self, key: str, *supported: object) -> None:
        """The key must be absent, or have one of these values."""
        if self.values.get(key) not in (None, *supported):
            raise self.refuse(key, " or ".join(map(json.dumps, supported)))

    def warn_if_dropout(self, *keys: str) -> None:
        for key in keys:
            if self.get(key, float, 0.0):
                logger.warning(f"{self.where}: {key} is not applied. lora.dropout is the only dropout.")

    def refuse(self, key: str, needed: str) -> UserError:
        return UserError(
            f"{self.where}: {key} is {json.dumps(self.values.get(key))}, and minitune needs {needed}. "
            "Mend the file if it is wrong, or choose another model."
        )
