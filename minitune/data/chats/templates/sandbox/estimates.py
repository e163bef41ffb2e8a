"""What an operation will cost, for those that cannot be left to run and be measured afterwards.

Most make a value that is at most a few times the size of what they are given. Those here can make far more, or take
far longer, in one call that nothing can interrupt. Each estimate gets the operation's own arguments, and gives a size.
"""

import math
import re
from collections.abc import Callable
from operator import length_hint
from typing import Any

from minitune.data.chats.templates.sandbox.budget import ITEM_SIZE, measure, size_of_number


def _size(value: Any) -> int:
    return measure(value, math.inf)


def _widest(*values: Any, **options: Any) -> int:
    """A width is given as a number, or as the text to pad with."""
    return max((abs(v) if isinstance(v, int) else _size(v) for v in (*values, *options.values())), default=0)


def _padded(_: Any, /, *values: Any, **options: Any) -> int:
    return _widest(*values, **options)


def _batched(_: Any, linecount: int, fill_with: Any = None) -> int:
    return 0 if fill_with is None else linecount * (ITEM_SIZE + _size(fill_with))


def _indented(text: Any, /, *values: Any, **options: Any) -> int:
    lines = len(str(text).splitlines()) + 1
    return lines * _widest(*values, **options)


def _with_tabs_expanded(text: str, tabsize: int = 8) -> int:
    return text.count("\t") * tabsize


def _replaced(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    times = str(text).count(str(old))
    if count is not None and count >= 0:
        times = min(times, count)
    return times * len(str(new))


def _for_each_item(items: Any, /, *values: Any, **options: Any) -> int:
    return length_hint(items) * sum(_size(value) for value in (*values, *options.values()))


def _joined(separator: str, items: Any) -> int:
    return _for_each_item(items, separator)


def _translated(text: str, table: Any) -> int:
    return len(text) * _widest(*map(str, table.values() if isinstance(table, dict) else table))


def _searched(text: Any, /, *values: Any, **options: Any) -> int:
    """At worst, each character is compared with each of the argument's."""
    if not values and not options:
        return 0
    return _for_each_item(str(text), *values, **options) // 1000


def _squared(value: Any, /, *values: Any, **options: Any) -> int:
    return _size(value) ** 2 // 100 + _for_each_item(value, *values, **options)


def _summed(items: Any, attribute: Any = None, start: Any = 0) -> int:
    copies = 0 if isinstance(start, int | float) else length_hint(items)  # each sum of lists copies the last
    return copies * _size([items, start]) // 100 + _for_each_item(items, attribute)


def _formatted(text: Any, /, *values: Any, **options: Any) -> int:
    """Of `text % values`. On a number, that is a remainder."""
    if isinstance(text, int | float):
        return 0
    text = str(text)
    widths = [width_in(spec) for spec in re.findall(r"[%)]([-#+ .0-9]+)", text)]
    if "*" in text:  # the width is among the values
        widths.append(_widest(*values))
    return text.count("%") * (max(widths, default=0) + _size([values, options]))


def width_in(spec: str) -> int:
    """The width and the precision that a format asks for."""
    return sum(int(digits.lstrip("0")[:18] or 0) for digits in re.findall(r"\d+", spec))


def _remainder(left: Any, right: Any = 2) -> int:
    return _formatted(left, *right) if isinstance(right, tuple) else _formatted(left, right)


def _repeated(left: Any, right: Any) -> int:
    if isinstance(left, int) == isinstance(right, int):
        return 0
    return left * _size(right) if isinstance(left, int) else right * _size(left)


def _power(base: Any, exponent: Any) -> int:
    if not isinstance(base, int) or not isinstance(exponent, int):
        return 0
    return size_of_number(base.bit_length() * max(exponent, 0))


def _rounded(_: Any, precision: int = 0, method: str = "") -> int:
    return _power(10, abs(precision))


Estimate = Callable[..., int]
OPERATORS: dict[str, Estimate] = {"*": _repeated, "**": _power, "%": _remainder}
TESTS: dict[str, Estimate] = {
    "odd": _remainder,
    "even": _remainder,
    "divisibleby": lambda value, num: _remainder(value, num),
}
FILTERS: dict[str, Estimate] = {
    "batch": _batched,
    "center": _padded,
    "format": _formatted,
    "indent": _indented,
    "replace": _replaced,
    "round": _rounded,
    "sum": _summed,
    "trim": _searched,
    **dict.fromkeys(["join", "sort", "groupby", "unique", "min", "max", "selectattr", "rejectattr"], _for_each_item),
    **dict.fromkeys(["pprint", "striptags", "urlize", "wordwrap"], _squared),
}
METHODS: dict[str, Estimate] = {
    "expandtabs": _with_tabs_expanded,
    "fromkeys": lambda _, keys, value=None: _for_each_item(keys, value),
    "join": _joined,
    "replace": _replaced,
    "strftime": lambda _, format: 256 * len(format),
    "striptags": _squared,
    "translate": _translated,
    **dict.fromkeys(["center", "ljust", "rjust", "zfill"], _padded),
    **dict.fromkeys(["strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"], _searched),
}
