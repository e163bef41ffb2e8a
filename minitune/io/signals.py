"""Ctrl-C, SIGTERM and SIGHUP ask a run to stop once it can be saved. A second Ctrl-C does not wait."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class Caught:
    """Where a signal handler leaves word for the loop, which looks between steps."""

    number: int = 0  # of the first signal, if one has come


def left_to_the_parent(number: int, frame: FrameType | None) -> None:
    """A rank's handler of Ctrl-C. The process that started it gets that too, and passes it on as SIGTERM."""


@contextmanager
def catching_signals(at_first: Callable[[], object]) -> Iterator[Caught]:
    """In here, a signal is only noted. The first one also calls `at_first`."""
    caught = Caught()

    def note(number: int, frame: FrameType | None) -> None:
        if caught.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not caught.number:
            caught.number = number
            at_first()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in _signals_to_catch():
            previous_handlers[number] = signal.signal(number, note)
    try:
        yield caught
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _signals_to_catch() -> list[signal.Signals]:
    numbers = [signal.SIGTERM]
    if signal.getsignal(signal.SIGINT) is not left_to_the_parent:
        numbers.append(signal.SIGINT)
    # SIGHUP says that the terminal has closed. Windows has none, and `nohup` has asked that it be ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers
