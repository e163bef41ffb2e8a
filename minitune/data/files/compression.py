"""Opening a file that may be compressed, and refusing one that would take long to read and holds next to nothing."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from minitune.errors import UserError

BLOCK = 2**16  # bytes
# The limits. Text packs to about a fifth, and rows that all repeat one long system prompt to about a hundredth.
CHECKED = 2**30  # bytes at a file's start
MAX_BLANK = 32 * 2**20
MAX_RATIO = 500
ANY_RATIO_UP_TO = 128 * 2**20
BLANK = b" \t\n\r\v\f\0"  # UTF-16 puts a zero beside each of the others
DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError)


class ZstdFile(io.RawIOBase):
    """pyarrow's zstd stream, which only goes forward, as a file. It seeks as `gzip` does, by starting again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start()

    def _start(self) -> None:
        import pyarrow

        self.stream = pyarrow.input_stream(self.path, compression="zstd")
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self.stream.readinto(buffer)
        self.position += size
        return size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.read(BLOCK):
            pass
        target = offset if whence == io.SEEK_SET else self.position + offset
        if target < self.position:
            self.stream.close()
            self._start()
        while self.position < target and self.read(min(BLOCK, target - self.position)):
            pass
        return self.position

    def close(self) -> None:
        self.stream.close()
        super().close()


class Compression(NamedTuple):
    """One way of compressing a file. The first bytes tell it, whatever the file's ending."""

    name: str
    ending: str
    magic: bytes  # a regular expression
    open: Callable[[Path], Any]


COMPRESSIONS = (
    Compression("gzip", "gz", rb"\x1f\x8b", gzip.open),
    Compression(
        "zstd", "zst|zstd", rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", lambda path: io.BufferedReader(ZstdFile(path))
    ),
    Compression("bzip2", "bz2", rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    Compression("xz", "xz", rb"\xfd7zXZ", lzma.open),
)
ENDINGS = "|".join(compression.ending for compression in COMPRESSIONS)


def without_compression(name: str) -> str:
    """`a.jsonl` for `a.jsonl.gz`."""
    return re.sub(rf"\.({ENDINGS})$", "", name, flags=re.IGNORECASE)


def compression_of(path: Path) -> Compression | None:
    with path.open("rb") as file:
        start = file.read(16)
    return next((compression for compression in COMPRESSIONS if re.match(compression.magic, start)), None)


def open_bytes(path: Path) -> IO[bytes]:
    compression = compression_of(path)
    return compression.open(path) if compression else path.open("rb")


def check_limits(path: Path, name: str, is_text: bool) -> None:
    """A pass over bytes is a thousand times quicker than one over lines or tokens, so it comes first."""
    most = max(ANY_RATIO_UP_TO, MAX_RATIO * path.stat().st_size)
    size = 0
    blank = 0
    with open_bytes(path) as file:
        for block in iter(lambda: file.read(BLOCK), b""):
            size += len(block)
            if is_text and len(block.translate(None, BLANK)) < len(block) / 100:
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
            if size >= CHECKED:
                return
