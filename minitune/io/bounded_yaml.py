"""Limits on YAML. An alias repeats a whole value, so a few lines can stand for more text than any machine holds."""

from dataclasses import dataclass
from typing import Any

import yaml

DEEPEST = 100  # levels of lists and mappings
LARGEST = 10_000_000  # characters, with each alias written out. A card with 2,000 subsets has about a million.
VALUE_SIZE = 10  # what a value costs beside its text
TOO_LARGE = f"with its aliases written out, it has over {LARGEST:,} characters"


class LimitError(yaml.MarkedYAMLError):
    """The YAML is too deep or too large."""


@dataclass
class Extent:
    """How much a value holds."""

    size: int = VALUE_SIZE
    levels: int = 0
    anchor: str | None = None


def check_limits(text: str, loader: Any) -> None:
    """The parser's events tell how deep and how large the values would be, before any is built."""
    if len(text) > LARGEST:
        raise LimitError(problem=TOO_LARGE)
    anchored: dict[str | None, Extent] = {}
    enclosing = [Extent()]  # the document, and then each list or mapping that is open
    total = 0
    event: Any
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(Extent(anchor=event.anchor))
            anchored[event.anchor] = Extent(size=LARGEST)  # an alias inside what it stands for has no end
            value = Extent(size=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            value = enclosing.pop()
            value.levels += 1
            anchored[value.anchor] = value
            total += VALUE_SIZE
        elif isinstance(event, yaml.ScalarEvent):
            value = Extent(size=VALUE_SIZE + len(event.value))
            anchored[event.anchor] = value
            total += value.size
        elif isinstance(event, yaml.AliasEvent):
            value = anchored.get(event.anchor, Extent())
            total += value.size
        else:
            continue

        enclosing[-1].size += value.size
        enclosing[-1].levels = max(enclosing[-1].levels, value.levels)
        if len(enclosing) - 1 + value.levels > DEEPEST:
            raise LimitError(problem=f"it nests over {DEEPEST} levels deep", problem_mark=event.start_mark)
        if total > LARGEST:
            raise LimitError(problem=TOO_LARGE, problem_mark=event.start_mark)
