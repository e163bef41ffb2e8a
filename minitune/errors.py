"""How minitune speaks up: errors that end a run with one message, and a logger for warnings and progress."""

import difflib
import logging
import re
import sys
from collections.abc import Iterable

from tqdm import tqdm

# Control characters but for tab and newline, those that reorder text, and the undecodable bytes of a file's name.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """A fault in the input. The message says where (a key, or file:line), why, and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


class RunError(Exception):
    """The input was fine, but the run cannot go on: the loss is not finite, say, or the disk is full."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Interrupted(KeyboardInterrupt):
    """A signal asked the work to stop, and it has saved or cleaned up. The argument is the signal's number."""


class _AboveTheProgressBar(logging.Handler):
    """Writes to whatever stderr is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(record.getMessage()), file=sys.stderr)


logger = logging.getLogger("minitune")
logger.addHandler(_AboveTheProgressBar())
logger.setLevel(logging.INFO)
logger.propagate = False


def printable(text: str) -> str:
    """Text from a file or a model, with whatever a terminal would obey written as an escape such as `\\x1b`."""
    return UNPRINTABLE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def counted(n: int, noun: str, plural: str | None = None) -> str:
    """As in "1 example" and "1,200 examples". `plural` is for a noun that does more than add an s."""
    if n == 1:
        return f"1 {noun}"
    return f"{n:,} {plural or noun + 's'}"


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is likeliest to be a misspelling of, if any is near enough."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the likeliest of `choices`, or lists them."""
    choices = list(dict.fromkeys(choices))
    match = closest(word, choices)
    if match:
        return f"Did you mean {match}?"
    return f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
