"""Running the user's tools beside the sampler, each within a time limit.

As in TRL, ordinary functions run one at a time and in order, so they need not be thread-safe. Async ones run together.
"""

import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from minitune.scorers.scorer import ScorerError
from minitune.scorers.user_code import is_loop_blocked, start_async

Job = tuple[Future[Any], Callable[[], Any]]
BLOCKED = (
    "an async tool waits without `await`, as time.sleep and requests do, which holds up every other. "
    "Await what it waits for, or make it an ordinary function."
)


class Runner:
    """A call that runs out of time has its future cancelled."""

    def __init__(self, seconds: float) -> None:
        self.seconds = min(seconds, threading.TIMEOUT_MAX)
        self.jobs: SimpleQueue[Job] = SimpleQueue()
        self._start_worker()

    def start(self, call: Callable[[], Any], as_text: bool = False) -> Future[Any]:
        """`as_text`: a result other than None is made text at once, before a later call can change it."""

        def finish(result: Any) -> Any:
            return str(result) if as_text and result is not None else result

        async def call_async() -> Any:
            return finish(await call())

        def call_in_turn() -> Any:
            result = call()
            if inspect.isawaitable(result):  # an async function, inside an ordinary decorator
                result = start_async(result).result()
            return finish(result)

        if inspect.iscoroutinefunction(call):
            future = start_async(call_async())
            self._limit_time(future, future.cancel)
        else:
            future = Future()
            self.jobs.put((future, call_in_turn))
        return future

    def result(self, future: Future[Any]) -> Any:
        """Waits for it. It raises what the call raised, or a TimeoutError."""
        try:
            return future.result()
        except CancelledError:
            if is_loop_blocked(self.seconds):
                raise ScorerError(BLOCKED) from None
            raise TimeoutError(f"It took longer than {self.seconds:g} s.") from None

    def _start_worker(self) -> None:
        self.worker = threading.Thread(target=self._work, daemon=True)  # so that a hung call cannot hold up the exit
        self.worker.start()

    def _work(self) -> None:
        with suppress(InvalidStateError):  # its call was given up on, and another worker has taken over
            while True:
                future, call = self.jobs.get()
                self._limit_time(future, partial(self._give_up_on, future))
                try:
                    result = call()
                except BaseException as error:  # exit() too
                    future.set_exception(error)
                else:
                    future.set_result(result)

    def _give_up_on(self, future: Future[Any]) -> None:
        """A thread cannot be killed. This raises SystemExit in it, or a busy loop would slow the rest of the run."""
        if future.cancel():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self.worker.ident or 0), ctypes.py_object(SystemExit)
            )
            self._start_worker()

    def _limit_time(self, future: Future[Any], give_up: Callable[[], object]) -> None:
        timer = threading.Timer(self.seconds, give_up)
        timer.daemon = True
        timer.start()
        future.add_done_callback(lambda _: timer.cancel())
