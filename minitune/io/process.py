"""Signals that ask this process to stop, a terminal that may close, and the garbage collector."""

import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, TextIO

from minitune.errors import Interrupted


@dataclass
class Caught:
    """Where a signal handler leaves word for the loop, which looks between steps."""

    number: int = 0  # of the first signal, if one has come


def left_to_the_parent(number: int, frame: FrameType | None) -> None:
    """A rank's handler of Ctrl-C. The process that started it gets that too, and passes it on as SIGTERM."""


@contextmanager
def catching_signals(at_first: Callable[[], object]) -> Iterator[Caught]:
    """In here, Ctrl-C, SIGTERM and SIGHUP are only noted, and the first calls `at_first`. A second Ctrl-C raises."""
    caught = Caught()

    def note(number: int, frame: FrameType | None) -> None:
        if caught.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not caught.number:
            caught.number = number
            at_first()

    with _handled_by(note):
        yield caught


def raising_on_signals() -> AbstractContextManager[None]:
    """In here, SIGTERM and SIGHUP raise as Ctrl-C does, so that `finally` blocks run."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Interrupted(number)

    return _handled_by(interrupt)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in _signals_to_catch():
            previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


def _signals_to_catch() -> list[signal.Signals]:
    numbers = [signal.SIGTERM]
    if signal.getsignal(signal.SIGINT) is not left_to_the_parent:
        numbers.append(signal.SIGINT)
    # SIGHUP says that the terminal has closed. Windows has none, and `nohup` has asked that it be ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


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
def ignore_broken_pipe(*names: str) -> Iterator[None]:
    """In here, a closed pipe or a full log file costs only the messages. `names` are "stdout" or "stderr"."""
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


@contextmanager
def paused_gc() -> Iterator[None]:
    """Importing torch makes many objects and little garbage, and searching them for cycles is much of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
