"""Opening a text file as it was really saved: perhaps gzipped, with a byte-order mark, or not in UTF-8."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

from minitune.data.notes import Notes
from minitune.errors import UserError

MAX_RECORD = 32 * 2**20  # characters. A long novel has 3 million.
TOO_BIG = f"this record has over {MAX_RECORD:,} characters, which is the limit. Split it, or close its open quote."
NOT_UTF8 = "this is not UTF-8, though other parts of the file are. Mend it, or save the file again as UTF-8."
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
BINARY = {
    b"PK\x03\x04": "a zip archive, or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an old Office document",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\xff\xff\xff\xff": "an Arrow file",
}
UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8
DECODED = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line ending reads as \\n, and nothing else does: not U+2028, which JSON may hold raw."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def lines_of(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD:
            raise UserError(f"{name}:{number}: {TOO_BIG}")
        yield line


def has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and UNDECODED.search(text) is not None


def find_encoding(path: Path, name: str, notes: Notes) -> str:
    with open_bytes(path) as file:
        start = file.read(4096)
    if marked := [encoding for mark, encoding in MARKS.items() if start.startswith(mark)]:
        return marked[0]
    kind = next((kind for magic, kind in BINARY.items() if start.startswith(magic)), None)
    evens, odds = start[0::2].count(0), start[1::2].count(0)
    if kind is None and max(evens, odds) > len(start) / 8 and min(evens, odds) < max(evens, odds) / 8:
        notes.add(name, "read as UTF-16, a guess from its zero bytes.")
        return "utf-16-le" if odds > evens else "utf-16-be"
    if kind or len(re.findall(b"[\x00-\x08\x0e-\x19]", start)) > max(2, len(start) / 100):
        raise UserError(
            f"{name}:1: this is {kind or 'a binary file'}, not text. Unpack it, or export it as JSONL, CSV or Parquet."
        )

    # Windows-1252 has a letter for nearly every byte, so it is guessed only if nothing speaks against it.
    first_bad, line, western = None, 1, True
    with open_text(path, "utf-8") as text:
        while block := text.read(2**20):
            if not block.isascii():
                bad = [match.start() for match in UNDECODED.finditer(block)]
                if 4 * len(DECODED.findall(block)) >= len(bad):
                    return "utf-8"  # if a few bytes are damaged, their lines are named when they are read
                first_bad = first_bad or line + block.count("\n", 0, bad[0])
                western &= not re.search("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]", block)
            line += block.count("\n")
    if first_bad is None:
        return "utf-8"
    if not western:
        raise UserError(
            f"{name}:{first_bad}: this is neither UTF-8 nor Windows-1252, and its encoding cannot be told. "
            "Save it as UTF-8."
        )
    notes.add(f"{name}:{first_bad}", "this is not UTF-8, so the file is read as Windows-1252, a guess.")
    return "cp1252"
