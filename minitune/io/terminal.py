"""Work that outlives its terminal: a closed pipe, a lost connection or a full log file costs only the messages."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


class _Forgiving:
    """A stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def outliving(*names: str) -> Iterator[None]:
    """In here, writing to the streams of `sys` with these names, "stdout" or "stderr", never fails."""
    streams = {name: getattr(sys, name) for name in names}
    files = {name: stream for name, stream in streams.items() if isinstance(stream, io.TextIOWrapper)}
    for name, stream in files.items():
        setattr(sys, name, _Forgiving(stream))
    try:
        yield
    finally:
        for name, stream in files.items():
            setattr(sys, name, stream)
            flush_or_drop(stream)


def flush_or_drop(stream: TextIO) -> None:
    """Python flushes its streams as it exits, and changes the exit code to 120 if that fails."""
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
