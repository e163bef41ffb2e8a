"""Families that were registered from outside the package. Less is assumed of them, and their mistakes get messages."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minitune.errors import UserError, first_line

READ_RULE = "`read` is a @classmethod of (fields). A spec that adds fields needs @dataclass(frozen=True, kw_only=True)."
BUILD_RULE = "`make_block`, `make_attention` and `make_mlp` take (index, backend). `names` is a minitune.ModuleNames."
FORWARD_RULE = "A block's forward takes (x, context) and returns a tensor. `project` takes a list of minitune.Linear."


def is_ours(definition: Any) -> bool:
    """Whether a class or a function was defined in this package."""
    return str(getattr(definition, "__module__", "")).startswith("minitune.")


@contextmanager
def explaining_mistakes(family: type, rule: str) -> Iterator[None]:
    """`rule` says what the family's code must do at this point."""
    try:
        yield
    except (TypeError, AttributeError, ValueError) as error:
        if is_ours(family):
            raise
        place = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__") == family.__module__:
                place = f"{frame.f_code.co_filename}:{line}: "
        raise UserError(f"{place}{family.__name__} failed ({first_line(error)}). {rule}") from error
