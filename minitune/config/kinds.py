"""The kinds of value that a setting may have, as annotations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal


@dataclass(frozen=True)
class Range:
    """The numbers that a setting allows: in words for a message, and as a test."""

    words: str
    holds: Callable[[float], bool]


Auto = Literal["auto"]
Count = Annotated[int, Range("from 1 up", lambda n: n >= 1)]
Natural = Annotated[int, Range("from 0 up", lambda n: n >= 0)]
Seed = Annotated[int, Range("from 0 to 4294967295", lambda n: 0 <= n < 2**32)]
Length = Annotated[int, Range("from 2 up", lambda n: n >= 2)]
Positive = Annotated[float, Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Range("from 0 up", lambda x: x >= 0)]
Ratio = Annotated[float, Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Dropout = Annotated[float, Range("from 0 to below 1", lambda x: 0 <= x < 1)]
Number = Annotated[float, Range("of any sign", lambda x: True)]
Smoothing = Annotated[float, Range("from 0 to below 0.5", lambda x: 0 <= x < 0.5)]
Repeat = Annotated[float, Range("above 0, up to 1000", lambda x: 0 < x <= 1000)]
Time = Annotated[str, "see `seconds`"]
Size = Annotated[str, "see `size_in_bytes`"]
Variables = dict[str, Any]  # names, and values as JSON has them
Fraction = Annotated[float, Range("between 0 and 1", lambda x: 0 < x < 1)]
