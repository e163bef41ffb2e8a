"""How far a long job has got: a bar on a terminal, and a plain line now and then in a log file."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Self, TypeVar

from tqdm import tqdm

from minitune.errors import logger, printable

T = TypeVar("T")
LINE_SECONDS = 30


class ProgressBar:
    """Counts work as it is done, on stderr. Use it in a `with`, or close it."""

    def __init__(
        self,
        desc: str,
        total: int | None = None,
        unit: str = "it",
        initial: int = 0,
        delay: float = 0,
        leave: bool = False,
    ) -> None:
        """A bar appears after `delay` seconds. With `leave`, the last state stays on the screen or in the log."""
        self.desc = printable(desc)
        self.total = total
        self.unit = unit
        self.initial = initial
        self.leave = leave
        self.done = initial
        self.note = ""
        self.started = time.monotonic()
        self.said = initial  # how much was done at the last line
        self.next_line = self.started + LINE_SECONDS
        self.bar = tqdm(
            desc=self.desc,
            total=total,
            unit=unit,
            initial=initial,
            delay=delay,
            leave=leave,
            dynamic_ncols=True,
            disable=not _has_screen(),
        )
        self.in_lines = self.bar.disable

    def update(self, n: int = 1, note: str = "") -> None:
        """`note` is shown after the count, as the loss is."""
        self.done += n
        self.note = note
        if not self.in_lines:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(n)
        elif time.monotonic() >= self.next_line:
            self._say()

    def close(self) -> None:
        self.bar.close()
        if self.in_lines and self.leave and self.done != self.said:
            self._say()

    def _say(self) -> None:
        now = time.monotonic()
        line = tqdm.format_meter(
            self.done,
            self.total or 0,
            now - self.started,
            ncols=0,  # the numbers, with no bar
            prefix=self.desc,
            unit=self.unit,
            postfix=self.note,
            initial=self.initial,
        )
        logger.info(line)
        self.said = self.done
        self.next_line = now + LINE_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def progress(
    items: Iterable[T], desc: str, total: int | None = None, unit: str = "it", delay: float = 0
) -> Iterator[T]:
    """`items`, counted as they are taken."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with ProgressBar(desc, total, unit, delay=delay) as bar:
        for item in items:
            yield item
            bar.update()


def _has_screen() -> bool:
    """A notebook is no terminal, but it redraws a line as one does."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def aligned(rows: list[list[str]]) -> str:
    """A table, for the terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
