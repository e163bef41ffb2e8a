"""Whether a run's data still gives the examples that it was trained on, and if not, which rows have changed."""

import shlex

import numpy as np

from minitune.config import Config
from minitune.data.chats.rows.legacy_rows import REFUSED_TODAY
from minitune.data.dataset import Dataset
from minitune.errors import UserError, counted, notice
from minitune.io.atomic import atomic_write
from minitune.runs.changes import OR_RESTART
from minitune.runs.files import RunFiles

MOST_LISTED = 10


def record_examples(data: Dataset, files: RunFiles) -> None:
    hashes = np.unique(np.concatenate([part.column("hash") for part in data.parts]))
    with atomic_write(files.examples) as partial, partial.open("wb") as file:
        np.save(file, hashes)


def check_resumable_data(data: Dataset, hashes: dict[str, str], files: RunFiles, config: Config) -> None:
    """`check_same_data`, for a run that is to go on. One from before format 3 may have misread some rows."""
    misread = misread_rows(data) if config.data.legacy else None
    has_refused_rows = any(REFUSED_TODAY in note for note in data.train.about["notes"])
    if misread and (has_refused_rows or data.hashes["train"] != hashes["train"]):
        raise UserError(
            f"data.train: an earlier minitune began the run in {files.path}, and misread {misread}. Going on would "
            f"build on the wrong text. {how_to_start_anew(files, config)}"
        )
    if misread and data.hashes["eval"] != hashes["eval"]:  # held-out rows were never learned
        notice(f"An earlier minitune misread {misread}, so the eval losses from here on do not compare with its own.")
    else:
        check_same_data(data, hashes, files, config)


def check_same_data(data: Dataset, hashes: dict[str, str], files: RunFiles, config: Config) -> None:
    """`hashes` are `Dataset.hashes` as the run had them."""
    changed = [f"data.{part}" for part in ("train", "eval") if data.hashes[part] != hashes[part]]
    if not changed:
        return
    raise UserError(
        f"{changed[0]} gives other tokens than it did for the run in {files.path}: a row, the template or the "
        f"tokenizer has changed.{_what_changed(data, files)} Put it back. {OR_RESTART} "
        f"{how_to_start_anew(files, config)}"
    )


def misread_rows(data: Dataset) -> str | None:
    """Those that gave other text before format 3, in words."""
    by_folder = {part.folder: part.about["misread"] for part in data.parts}  # a held-out fraction shares its folder
    count = sum(count for count, _ in by_folder.values())
    places = [place for _, places in by_folder.values() for place in places]
    return f"{counted(count, 'row')} ({_listed(places, count)})" if count else None


def how_to_start_anew(files: RunFiles, config: Config) -> str:
    run = shlex.quote(str(files.path))
    if config.train.method == "lora":
        how = f"add model.adapter={run} and another output"
    else:
        how = f"run `minitune export {run} --to FOLDER`, and train with model.name=FOLDER and another output"
    return f"That run is left whole. To start a new one from what it has learned, {how}."


def _what_changed(data: Dataset, files: RunFiles) -> str:
    """Sentences, with their leading space."""
    try:
        before = np.load(files.examples)
    except (OSError, ValueError, EOFError):  # the run is from before format 3
        return ""
    places = []
    n_new = 0
    gone = before
    for part in data.parts:
        now = part.column("hash")
        new = np.flatnonzero(~np.isin(now, before))
        n_new += len(new)
        places += [part[int(at)].source for at in new[:MOST_LISTED]]
        gone = gone[~np.isin(gone, now)]
    if n_new:
        return f" New or edited: {_listed(places, n_new)}."
    if len(gone):
        return f" It lacks {counted(len(gone), 'example')} that it had."
    return " The texts are the same, so it is their order, their count, their weights or their other columns."


def _listed(places: list[str], count: int) -> str:
    more = " and more" if count > MOST_LISTED else ""
    return ", ".join(dict.fromkeys(places[:MOST_LISTED])) + more
