"""Opening a text file as it was really saved: perhaps compressed, with any line ending, or with a damaged byte.

A byte that cannot be decoded does not stop the reading. It becomes a mark in the text, so that the reader can name
its row and go on to the next.
"""

import io
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TextIO

from minitune.data.files.compression import open_bytes
from minitune.errors import UserError

MAX_RECORD = 32 * 2**20  # characters. A long novel has 3 million.
TOO_BIG = (
    f"this record has over {MAX_RECORD:,} characters, which is the limit. Split it, or close its open quote. "
    "If it is a whole table, save it with a row on each line."
)
NOT_UTF8 = "this is not UTF-8, though other parts of the file are. Mend it, or save the file again as UTF-8."
UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line ending reads as \\n, and nothing else does: not U+2028, which JSON may hold raw."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    """As iterating over the file does, but a file with no line ending cannot fill the memory."""
    for number in count(1):
        line = file.readline(MAX_RECORD + 1)
        if not line:
            return
        if len(line) > MAX_RECORD:
            raise UserError(f"{name}:{number}: {TOO_BIG}")
        yield line


def has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and UNDECODED.search(text) is not None
