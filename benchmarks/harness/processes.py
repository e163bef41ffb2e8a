"""Commands in process groups of their own, which end by a deadline and leave no process behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

GRACE = 6  # seconds between Ctrl-C and the kill, in which Python says where it was
KEPT_BYTES = 2**18  # of the output's end
Command = Sequence[str | Path]
Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Finished:
    """How a command ended."""

    problem: str | None  # None if it exited with 0, in time
    output: str
    timed_out: bool = False


def run(
    command: Command, deadline: float | None = None, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Finished:
    """`deadline` is on `time.monotonic`'s clock. With none, the output goes to stderr as it comes, and is not kept."""
    return run_together([command], deadline, env, cwd)[0]


def run_together(
    commands: Sequence[Command], deadline: float | None, env: Mapping[str, str] | None, cwd: Path | None
) -> list[Finished]:
    with ExitStack() as files:
        # The output goes to files. A pipe would stay open for as long as any grandchild lived.
        logs = [files.enter_context(tempfile.TemporaryFile()) for _ in commands]
        started: list[Process] = []
        try:
            for command, log in zip(commands, logs, strict=True):
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=sys.stderr if deadline is None else log,
                    stderr=subprocess.STDOUT,
                    env=os.environ | dict(env or {}),
                    cwd=cwd,
                    start_new_session=True,
                )
                started.append(process)
            late = _wait_or_interrupt(started, deadline)
        finally:
            _signal_groups(started, signal.SIGKILL)
            _wait(started, time.monotonic() + 2)  # one that is stuck in the driver may never end

        finished = []
        for process, log in zip(started, logs, strict=True):
            problem = "ran out of time" if process in late else _problem(process.returncode)
            finished.append(Finished(problem, _read_end(log), timed_out=process in late))
        return finished


def _wait_or_interrupt(processes: list[Process], deadline: float | None) -> list[Process]:
    """Returns those that did not end by themselves."""
    if deadline is None:
        return _wait(processes, None)
    grace = min(GRACE, (deadline - time.monotonic()) / 5)
    late = _wait(processes, deadline - grace)
    _signal_groups(late, signal.SIGINT)
    _wait(late, deadline)
    return late


def _wait(processes: list[Process], deadline: float | None) -> list[Process]:
    """Returns those that are still running."""
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(None if deadline is None else max(0, deadline - time.monotonic()))
    return [process for process in processes if process.poll() is None]


def _signal_groups(processes: list[Process], number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):  # the group is empty. macOS says so with the second.
            os.killpg(process.pid, number)


def _read_end(log: IO[bytes]) -> str:
    size = log.seek(0, os.SEEK_END)
    log.seek(max(0, size - KEPT_BYTES))
    return log.read().decode(errors="replace")


def _problem(code: int) -> str | None:
    if code == -signal.SIGKILL:
        return "was killed, as happens when RAM runs out"
    if code < 0:
        return f"was ended by a signal ({signal.strsignal(-code)})"
    return f"exited with {code}" if code else None
