"""`on_step`: the caller's own function, called after each step. An exception in it must not cost the run."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from minitune.errors import Interrupted

OnStep = Callable[[dict[str, Any]], object]


@contextmanager
def saving_if_it_raises(on_step: OnStep | None) -> Iterator[OnStep | None]:
    """If `on_step` raises, the run saves and stops as it does for a signal, and the exception is raised after that."""
    if on_step is None or threading.current_thread() is not threading.main_thread():  # no other catches signals
        yield on_step
        return
    raised: list[BaseException] = []

    def guarded(line: dict[str, Any]) -> None:
        if raised:  # other ranks may be a step ahead
            return
        try:
            on_step(line)
        except BaseException as error:
            raised.append(error)
            signal.raise_signal(signal.SIGTERM)

    try:
        yield guarded
    except Interrupted:
        if not raised:
            raise
    if raised:
        raise raised[0]
