"""What differs between a stored run and whatever would go on from it: the settings, or the data's rows."""

import shlex
from pathlib import Path

import numpy as np

from minitune.config.settings import Config
from minitune.data.dataset import Dataset
from minitune.data.files.in_memory import is_written_rows
from minitune.errors import UserError, counted
from minitune.io.atomic import atomic_write
from minitune.store.files import RunFiles

# These may change on resuming: they leave the steps already taken as they would have been.
DEVICE_KEYS = {"device", "devices", "context_parallel"}
LAYOUT_KEYS = DEVICE_KEYS | {"shard", "offload", "micro_tokens", "recompute", "memory", "share_prefix"}
BACKEND_KEYS = {"kernels", "compile", "debug"}
REPORTING_KEYS = {"save_every", "keep", "max_time", "eval_every", "samples", "report_to"}
FREE_KEYS = {f"train.{key}" for key in LAYOUT_KEYS | BACKEND_KEYS | REPORTING_KEYS}
FREE_KEYS |= {"eval.metrics", "eval.max_tokens", "eval.labels"}
# And these change where the run ends, or what it ends with. So they open a finished run again.
LENGTH_KEYS = {"train.steps", "train.epochs", "eval.best", "eval.patience"}

OR_RESTART = "Change output, or pass --restart to replace that run."
MOST_LISTED = 10


def changed_keys(stored: Config, asked: Config) -> list[str]:
    """The keys that would change the result."""
    changed = []
    for section in ("model", "lora", "data", "train", "eval", "preference", "grpo", "distill"):
        stored_values = vars(getattr(stored, section))
        for name, value in vars(getattr(asked, section)).items():
            key = f"{section}.{name}"
            is_free = key in FREE_KEYS or (key == "model.revision" and value is None)
            if not is_free and _comparable(value) != _comparable(stored_values[name]):
                changed.append(key)
    return changed


def _comparable(value: object) -> object:
    """A file of rows from memory is named after its contents, so its folder does not matter."""
    return Path(value).name if isinstance(value, str) and is_written_rows(value) else value


def record_examples(data: Dataset, files: RunFiles) -> None:
    hashes = np.unique(np.concatenate([part.column("hash") for part in data.parts]))
    with atomic_write(files.examples) as partial, partial.open("wb") as file:
        np.save(file, hashes)


def check_same_data(
    data: Dataset, hashes: dict[str, str], files: RunFiles, config: Config, had_other_rules: bool = False
) -> None:
    """`hashes` are `Dataset.hashes` as the run had them."""
    changed = [f"data.{part}" for part in ("train", "eval") if data.hashes[part] != hashes[part]]
    if not changed:
        return
    if had_other_rules:
        raise UserError(
            f"{changed[0]} gives other examples than it did for the run in {files.path}, which an earlier minitune "
            f"began: a rule for reading rows has been corrected since, or a row has changed."
            f"{_what_changed(data, files)} {how_to_start_anew(files, config)}"
        )
    raise UserError(
        f"{changed[0]} gives other tokens than it did for the run in {files.path}: a row, the template or the "
        f"tokenizer has changed.{_what_changed(data, files)} Put it back. {OR_RESTART} "
        f"{how_to_start_anew(files, config)}"
    )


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
        return f" New or edited: {listed(places, n_new)}."
    if len(gone):
        return f" It lacks {counted(len(gone), 'example')} that it had."
    return " The texts are the same, so it is their order, their count, their weights or their other columns."


def listed(places: list[str], count: int) -> str:
    more = " and more" if count > MOST_LISTED else ""
    return ", ".join(dict.fromkeys(places[:MOST_LISTED])) + more
