"""math-verify, in a process of its own, which runs this file. A model may write 9^{9^{9^9}}, and no step must wait.

The library's time limit needs a process's main thread and POSIX signals, and cannot stop code that is written in C.
So it gets that thread here, and if it does not answer even so, the process ends itself.
"""

import atexit
import faulthandler
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache

SECONDS = 2  # to read one answer, and to compare two. The slowest of MATH500's takes a fifth of that.
LAST_RESORT = 10
READY = "ready\n"
ONE_AT_A_TIME = threading.Lock()


@lru_cache(maxsize=4096)
def verify(expected: tuple[str, ...], answers: tuple[str, ...]) -> bool:
    """Whether any of these readings of the answer equals any of the expected one. If it takes too long, none does."""
    with ONE_AT_A_TIME:
        if _worker().poll() is not None:  # something has killed it
            _worker.cache_clear()
        worker = _worker()
        assert worker.stdin and worker.stdout
        verdict = ""
        try:
            print(json.dumps([expected, answers]), file=worker.stdin, flush=True)
            verdict = worker.stdout.readline()
        finally:
            if not verdict:  # it has ended, or we were interrupted and are out of step with it
                _stop(worker)
                _worker.cache_clear()
    return verdict == "True\n"


@cache
def _worker() -> subprocess.Popen[str]:
    """In a session of its own, so that Ctrl-C, which lets a run finish its step, does not end it."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", __file__]
    worker = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, start_new_session=True
    )
    atexit.register(_stop, worker)
    assert worker.stdout
    if worker.stdout.readline() != READY:
        raise ImportError("math-verify cannot be started. Run `pip install math-verify`")
    return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    with suppress(OSError), worker:
        worker.kill()


def _serve() -> None:
    import math_verify

    seconds = SECONDS if os.name == "posix" else None

    def parsed(texts: list[str]) -> list[object]:
        return [one for text in texts for one in math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=seconds)]

    print(READY, end="", flush=True)
    for line in sys.stdin:
        faulthandler.dump_traceback_later(LAST_RESORT, exit=True)
        expected, answers = map(parsed, json.loads(line))
        print(math_verify.verify(expected, answers, timeout_seconds=seconds), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve()
