"""A record holds only what JSON can, wherever it came from. So one row gives one text, in every format."""

from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

WRITTEN_AS_TEXT = (date, time, timedelta, Decimal, UUID)


def as_plain_text(value: Any) -> str:
    """One of WRITTEN_AS_TEXT."""
    if isinstance(value, Decimal):
        return format(value, "f")  # `str` writes 0.00000000 as 0E-8
    return str(value)


def has_nan(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_nan, value.values()))
    if isinstance(value, list):
        return any(map(has_nan, value))
    return value != value


def nan_as_null(value: Any) -> Any:
    """NaN is what pandas puts in an empty cell."""
    if isinstance(value, dict):
        return {key: nan_as_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [nan_as_null(item) for item in value]
    return None if value != value else value


def without_added_nulls(value: Any, feature: Any = None) -> Any:
    """In Arrow, one schema serves all rows, so each tool call comes back with every other tool's arguments, null.

    `feature` is the value's type in `datasets`, if that is known. Its `Json` has no schema: those nulls are the user's.
    """
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: without_added_nulls(item, fields.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_added_nulls(item, getattr(feature, "feature", None)) for item in value]
    return value
