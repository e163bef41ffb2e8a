"""Stages that run one after another whatever becomes of each, and the Markdown report that is written as they go."""

import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from harness.markdown import end_of, table
from harness.processes import Finished

from report.redact import redact

PASSED = "passed"
SKIPPED = "skipped"  # there was nothing to do, which is no fault
FAILED = "FAILED"
TIMED_OUT = "TIMED OUT"
NOT_RUN = "NOT RUN"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Outcome:
    """What became of a stage."""

    status: str
    summary: str = ""  # one line
    details: str = ""  # Markdown


@dataclass(frozen=True)
class Stage:
    """A part of the report. `run` gets its deadline, and must do whatever can hang through `processes.run`."""

    name: str
    seconds: float  # it is sure of these, and also gets what earlier stages left over
    run: Callable[[float], Outcome]


class Stopped(BaseException):
    """A signal asked the whole command to stop. Its number is the argument."""


class Report:
    """The file is written anew at each change, so it is whole whenever the command ends."""

    def __init__(self, path: Path, title: str, folders: Mapping[Path, str]) -> None:
        """`folders` are paths to hide, each with the label that stands for it."""
        self.path = path
        self.title = title
        self.folders = folders
        self.outcomes: dict[str, Outcome] = {}
        self.seconds: dict[str, float] = {}

    def record(self, name: str, outcome: Outcome, seconds: float = 0) -> None:
        self.outcomes[name] = outcome
        self.seconds[name] = seconds
        self.path.write_text(redact(self._markdown(), self.folders), encoding="utf-8")

    def _markdown(self) -> str:
        rows = []
        sections = []
        for name, outcome in self.outcomes.items():
            rows.append([name, outcome.status, f"{self.seconds[name]:.0f}", outcome.summary])
            if outcome.details:
                sections.append(f"## {name}\n\n{outcome.details}")
        overview = table(["Stage", "Result", "Seconds", "Summary"], rows)
        return "\n\n".join([f"# {self.title}", overview, *sections]) + "\n"


def run_stages(stages: Sequence[Stage], report: Report) -> int:
    """Returns the exit code: 0 only if each stage passed, or had nothing to do."""
    deadline = time.monotonic()
    for stage in stages:
        report.record(stage.name, Outcome(NOT_RUN))
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup ignores SIGHUP
            signal.signal(number, _stop)

    for stage in stages:
        started = time.monotonic()
        deadline += stage.seconds
        try:
            report.record(stage.name, Outcome("UNFINISHED", "It was running when this was written."))
            _say(f"{stage.name}: up to {deadline - started:.0f} s")
            outcome = stage.run(deadline)
        except Stopped as stop:
            report.record(stage.name, Outcome("INTERRUPTED"), time.monotonic() - started)
            return 128 + stop.args[0]
        except Exception as error:
            outcome = Outcome(FAILED, f"It raised {type(error).__name__}.", end_of(traceback.format_exc()))
        report.record(stage.name, outcome, time.monotonic() - started)
        _say(f"    {outcome.status}. {outcome.summary}")
    return 0 if all(outcome.status in (PASSED, SKIPPED) for outcome in report.outcomes.values()) else 1


def failure(finished: Finished, lines: int = 40) -> Outcome:
    status = TIMED_OUT if finished.timed_out else FAILED
    return Outcome(status, f"It {finished.problem}.", end_of(finished.output, lines))


def _stop(number: int, frame: FrameType | None) -> None:
    for other in STOP_SIGNALS:  # a second Ctrl-C must not cut the cleaning up short
        signal.signal(other, signal.SIG_IGN)
    raise Stopped(number)


def _say(line: str) -> None:
    with suppress(OSError):  # the terminal has gone, and the report is still wanted
        print(line, file=sys.stderr, flush=True)
