"""A checkpoint's `state.json`: how far the run had got, and the checksums that show whether the checkpoint is whole."""

import json
import math
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from minitune.errors import UserError, first_line
from minitune.io.atomic import write_json

FORMAT = 4  # format 3 lacks `evaluations`, format 2 the checksums too, and format 1 also `optimizer`
STATE = "state.json"
CHUNK_BYTES = 2**20


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says how."""


@dataclass(frozen=True)
class Progress:
    """All of a checkpoint that is not a tensor."""

    step: int
    loss_scale: float | None  # only fp16 has one
    calm_steps: int
    metrics_bytes: int  # the length of metrics.jsonl, which shows whether it has lost lines since
    data: dict[str, str]  # a hash of the train and of the eval examples
    token_ids: dict[str, list[int]]  # whose rows `embedding_rows` and `head_rows` hold
    optimizer: dict[str, Any] = field(default_factory=dict)  # see optimizer_state.py
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # those so far: see best.py


def write_state(folder: Path, progress: Progress) -> None:
    """Call it last: it takes the checksum of every file that is in `folder`."""
    files = {path.name: file_checksum(path) for path in sorted(folder.iterdir())}
    state = {"format": FORMAT} | asdict(progress) | {"files": files}
    write_json(folder / STATE, state | {"checksum": _state_checksum(state)})


def read_state(folder: Path) -> Progress:
    """Raises `Damaged` unless every file is as it was written, as far as the format can tell."""
    try:
        state = _parse(folder / STATE)
        if state["format"] > FORMAT:
            raise UserError(f"{folder}: this checkpoint is in a later format. Upgrade minitune, or change output.")
        if state["format"] >= 3:
            _verify(folder, state)
    except OSError as error:
        raise Damaged(f"{Path(error.filename or folder).name}: {error.strerror}") from None

    del state["format"]
    try:
        progress = Progress(**state)
    except TypeError:
        raise Damaged(f"{STATE} has other fields than it should") from None
    if not _is_well_formed(progress):
        raise Damaged(f"{STATE} has a value of the wrong kind")
    return progress


def _parse(path: Path) -> dict[str, Any]:
    try:
        state = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{STATE} is not JSON: {first_line(error)}") from None
    if not isinstance(state, dict) or not _is_count(state.get("format")) or state["format"] == 0:
        raise Damaged(f"{STATE} names no format")
    return state


def _verify(folder: Path, state: dict[str, Any]) -> None:
    """Takes the checksums out of `state`."""
    stored = state.pop("checksum", None)
    if stored != _state_checksum(state):
        raise Damaged(f"{STATE} does not match its checksum")
    for name, checksum in state.pop("files").items():
        if file_checksum(folder / name) != checksum:
            raise Damaged(f"{name} does not match its checksum")


def _state_checksum(state: dict[str, Any]) -> int:
    """Of the values, so that the file's spacing and line ends do not matter."""
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def file_checksum(path: Path) -> dict[str, int]:
    """CRC-32 is for accidents and not for forgery, and keeps up with most disks."""
    crc = 0
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(CHUNK_BYTES), b""):
            crc = zlib.crc32(chunk, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _is_well_formed(progress: Progress) -> bool:
    """All that can be checked in the formats that have no checksum."""
    if not all(_is_count(count) for count in (progress.step, progress.calm_steps, progress.metrics_bytes)):
        return False
    if not all(isinstance(mapping, dict) for mapping in (progress.data, progress.token_ids, progress.optimizer)):
        return False
    scale = progress.loss_scale
    has_scale = scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf)
    has_hashes = all(isinstance(progress.data.get(part), str) for part in ("train", "eval"))
    has_ids = all(isinstance(ids, list) and all(map(_is_count, ids)) for ids in progress.token_ids.values())
    has_optimizer = all(isinstance(part, dict) for part in progress.optimizer.values())
    return has_scale and has_hashes and has_ids and has_optimizer


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
