"""`metrics.jsonl`, a line of strict JSON at a time. No fault in it is worth a run."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from minitune.errors import counted, first_line, logger
from minitune.io.atomic import atomic_write
from minitune.store.checkpoint import Progress

STEP_KEYS = ("step", "loss", "lr", "grad_norm", "tokens", "seconds", "peak_memory_bytes")  # those that are read back
EVAL_KEYS = ("step", "eval_loss")


class MetricsFile:
    """The file, and the steps and evaluations that are in it."""

    def __init__(self, path: Path, progress: Progress | None) -> None:
        """Drops the lines that came after the checkpoint, so that each step is logged once, and any damaged ones."""
        self.path = path
        self.lines: list[dict[str, Any]] = []
        self.unwritten = b""
        path.touch()
        if progress is None:
            os.truncate(path, 0)
        else:
            self._go_back_to(progress)

    def append(self, line: dict[str, Any]) -> None:
        """On a full disk, lines wait for the next one."""
        self.lines.append(line)
        was_behind = bool(self.unwritten)
        self.unwritten += json.dumps(line, allow_nan=False).encode() + b"\n"
        length = None
        try:
            with self.path.open("ab") as file:
                length = file.tell()
                file.write(self.unwritten)
            self.unwritten = b""
        except OSError as error:
            if length is not None:
                with suppress(OSError):
                    os.truncate(self.path, length)  # a part may have fitted
            if not was_behind:
                logger.warning(
                    f"{self.path} cannot be written ({first_line(error)}). Training goes on: free some disk space."
                )

    def _go_back_to(self, progress: Progress) -> None:
        found = self.path.read_bytes()
        texts = []
        for text in re.split(rb"[\n\0]+", found):  # a crash can leave a run of zeros where lines were
            line = _parse(text)
            if line is None or (_has_numbers(line, ("step",)) and line["step"] > progress.step):
                continue
            texts.append(text + b"\n")
            if _is_whole(line):
                self.lines.append(line)

        kept = b"".join(texts)
        if found.startswith(kept):
            os.truncate(self.path, len(kept))
        else:
            with atomic_write(self.path) as partial:
                partial.write_bytes(kept)
        if len(kept) < progress.metrics_bytes:
            n_logged = sum("loss" in line for line in self.lines)
            logger.warning(
                f"{self.path} has lost lines, and holds {n_logged:,} of the {counted(progress.step, 'step')} so far. "
                "Training does not depend on them."
            )


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The steps and evaluations that can be read. The file is left as it is."""
    texts = re.split(rb"[\n\0]+", path.read_bytes()) if path.exists() else []
    return [line for line in map(_parse, texts) if line is not None and _is_whole(line)]


def _is_whole(line: dict[str, Any]) -> bool:
    return _has_numbers(line, STEP_KEYS) or _has_numbers(line, EVAL_KEYS)


def _parse(text: bytes) -> dict[str, Any] | None:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        line = json.loads(text.decode(), parse_constant=refuse)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None


def _has_numbers(line: dict[str, Any], keys: tuple[str, ...]) -> bool:
    return all(type(line.get(key)) in (int, float) for key in keys)
