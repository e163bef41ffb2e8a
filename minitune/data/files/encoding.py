"""Which encoding a text file is in: UTF-8, UTF-16, UTF-32 or Windows-1252. Any other is refused.

A wrong guess would be trained on unseen. charset-normalizer judges a few samples by how much they look like prose,
which tells the two byte orders of UTF-16 apart. It cannot be left the rest: it takes UTF-8 with one damaged byte for
Windows-1252, and finds `25°C ± 2` less likely than Russian read as Windows-1252.
"""

import codecs
import math
import re
from pathlib import Path

import charset_normalizer

from minitune.data.files.compression import open_bytes
from minitune.data.files.text_files import UNDECODED, open_text
from minitune.data.notes import Notes
from minitune.errors import UserError

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive, or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an old Office document",
    b"%PDF-": "a PDF",
}
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19]")
DECODED = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")  # a character past ASCII that was valid UTF-8
# Four accented letters in a row are a word of another alphabet. The five single bytes are not in Windows-1252.
NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def find_encoding(path: Path, name: str, notes: Notes) -> str:
    # What the file says of itself.
    with open_bytes(path) as file:
        start = file.read(4096)
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    for magic, kind in BINARY_FORMATS.items():
        if start.startswith(magic):
            raise _not_text(name, kind)

    # In UTF-16, each ASCII character has a zero byte. No other text has them.
    if start.count(0) > len(start) / 8:
        utf16 = _guess_utf16(start)
        if utf16 is not None:
            notes.add(name, "read as UTF-16, a guess from its zero bytes.")
            return utf16
    if _is_binary(start.decode("latin-1")):
        raise _not_text(name, "a binary file")
    return _utf8_or_windows_1252(path, name, notes)


def _guess_utf16(start: bytes) -> str | None:
    # Half of a surrogate pair, as at the sample's end, would rule out the right byte order.
    sample = re.sub(b"[\xd8-\xdf]", b"?", start[: len(start) // 2 * 2])
    # There is no threshold, since data need not look like prose.
    guess = charset_normalizer.from_bytes(sample, cp_isolation=["utf_16_le", "utf_16_be"], threshold=math.inf).best()
    if guess is None or _is_binary(str(guess)):
        return None
    return guess.encoding


def _utf8_or_windows_1252(path: Path, name: str, notes: Notes) -> str:
    """Windows-1252 has a letter for nearly every byte, so it is guessed only if nothing speaks against it."""
    first_bad_line = None
    is_western = True
    line = 1
    with open_text(path, "utf-8") as file:
        for block in iter(lambda: file.read(2**20), ""):
            if not block.isascii():
                undecoded = [match.start() for match in UNDECODED.finditer(block)]
                # Other encodings are seldom valid UTF-8 by chance. Damaged lines are named when they are read.
                if len(DECODED.findall(block)) >= len(undecoded) / 4:
                    return "utf-8"
                if first_bad_line is None:
                    first_bad_line = line + block.count("\n", 0, undecoded[0])
                if NOT_WESTERN.search(block):
                    is_western = False
            line += block.count("\n")

    if first_bad_line is None:
        return "utf-8"
    source = f"{name}:{first_bad_line}"
    if not is_western:
        raise UserError(
            f"{source}: this is neither UTF-8 nor Windows-1252, and its encoding cannot be told. Save it as UTF-8."
        )
    notes.add(source, "this is not UTF-8, so the file is read as Windows-1252, a guess.")
    return "cp1252"


def _is_binary(text: str) -> bool:
    return len(CONTROL_CHARACTER.findall(text)) > max(2, len(text) / 100)


def _not_text(name: str, kind: str) -> UserError:
    return UserError(f"{name}:1: this is {kind}, not text. Unpack it, or export it as JSONL, CSV or Parquet.")
