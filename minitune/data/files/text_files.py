"""Opening a file as it was really saved: perhaps packed, in any encoding, with any line ending, or with a damaged byte.

A byte that cannot be decoded does not stop the reading. It becomes a mark in the text, so that the reader can name
its row and go on to the next.
"""

import importlib
import io
import re
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, TextIO

from minitune.data.notes import Notes
from minitune.errors import UserError

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# A packed file's first bytes -> the module that opens it.
PACKERS = {rb"\x1f\x8b": "gzip", rb"BZh[1-9]1AY": "bz2", rb"\xfd7zXZ": "lzma", rb"\x28\xb5\x2f\xfd|P\*M\x18": ZSTD}
PACKED_ENDING = r"\.(gz|zst|zstd|bz2|xz)"
# What Windows saves text in, wherever it is used. With DOS's encodings among them, a short file is often mistaken.
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp932", "cp949", "gb18030", "big5hkscs"]
ENCODINGS += ["cp874", *(f"cp{number}" for number in range(1250, 1258))]
LEAST_CONFIDENCE = 0.025  # below it, a few signs such as £ and ° are all that there is to go by
START = 64  # bytes
BLOCK = 2**16

# The limits. Text packs to about a fifth, and rows that all repeat one long system prompt to about a hundredth.
CHECKED = 2**30  # bytes at a file's start
MAX_BLANK = 32 * 2**20
MAX_RATIO = 500
ANY_RATIO_UP_TO = 128 * 2**20
MAX_RECORD = 32 * 2**20  # characters. A long novel has 3 million.

TOO_BIG = (
    f"this record has over {MAX_RECORD:,} characters, which is the limit. Split it, or close its open quote. "
    "If it is a whole table, save it with a row on each line."
)
NOT_UTF8 = (
    "this is not in the encoding of the rest of the file. Mend it, save the file again as UTF-8, or set data.encoding."
)
UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that cannot be decoded


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(16)
    for magic, module in PACKERS.items():
        if re.match(magic, start):
            return importlib.import_module(module).open(path)
    return path.open("rb")


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line ending reads as \\n, and nothing else does: not U+2028, which JSON may hold raw."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def check_limits(path: Path, name: str, is_text: bool) -> None:
    """A pass over bytes is a thousand times quicker than one over lines or tokens, so it comes first."""
    most = max(ANY_RATIO_UP_TO, MAX_RATIO * path.stat().st_size)
    size = 0
    blank = 0
    with open_bytes(path) as file:
        while size < CHECKED and (block := file.read(BLOCK)):
            size += len(block)
            if is_text and len(block.translate(None, b" \t\n\r\v\f\0")) < len(block) / 100:  # UTF-16 has zeros
                blank += len(block)
            if blank > MAX_BLANK:
                raise UserError(
                    f"{name}: it has over {MAX_BLANK // 2**20} MiB of blank lines or spaces, which is the limit. "
                    "Remove them."
                )
            if size > most:
                raise UserError(
                    f"{name}: it unpacks to over {MAX_RATIO} times its size, which is the limit. "
                    "If it is the data that you mean, unpack it first."
                )


def find_encoding(path: Path, name: str, notes: Notes) -> str:
    """UTF-8, or else chardet's guess. It would take a damaged byte for another encoding, and garble the rest."""
    sample = _sample(path)
    n_damaged = len(UNDECODED.findall(sample.decode("utf-8", "surrogateescape")))
    n_sound = len(re.findall("[^\0-\x7f]", sample.decode("utf-8", "ignore")))
    if n_damaged <= 4 * n_sound and not _is_wide_or_binary(sample):
        return "utf-8-sig"

    import chardet

    guess = chardet.detect(sample, include_encodings=ENCODINGS)
    if guess["encoding"] is None:
        raise UserError(
            f"{name}:1: this is not text, but {guess['mime_type']}. "
            "If it is an archive, unpack it, and if an Excel workbook, save it as CSV."
        )
    encoding = guess["encoding"] if guess["confidence"] > LEAST_CONFIDENCE else "Windows-1252"
    if guess["confidence"] < 1:
        word = re.search(r"\S{0,20}[^\0-\x7f]\S{0,20}", sample.decode(encoding, "ignore"))
        example = f", as in {word[0]!r}" if word else ""
        notes.add(name, f"read as {encoding}, a guess{example}. If that is wrong, set data.encoding.")
    return encoding


def _is_wide_or_binary(sample: bytes) -> bool:
    """UTF-16 has a zero beside each ASCII character. A few are only padding, as fixed-width exports leave."""
    start = sample[:START]
    return len(re.findall(b"[\0-\x08]", start)) > len(start) / 4


def _sample(path: Path) -> bytes:
    """A file's start, and its lines that are not ASCII. The others would tell nothing."""
    with open_bytes(path) as file:
        sample = file.read(START)
        if _is_wide_or_binary(sample):  # it has no lines of bytes
            return sample + file.read(BLOCK)
        sample += file.readline(BLOCK)
        while len(sample) < BLOCK and (block := file.read(BLOCK) + file.readline(BLOCK)):
            if not block.isascii():
                sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
    return sample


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
