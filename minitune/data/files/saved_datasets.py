"""The folders that `save_to_disk` of `datasets` writes. They list their own files, and may hold stale ones too.

a Dataset        state.json, which lists the shards, and data-00000-of-00002.arrow, ...
a DatasetDict    dataset_dict.json, which lists the splits, and a Dataset in a folder for each
"""

import glob
from pathlib import Path

from minitune.data.files.cards import Subset
from minitune.errors import UserError
from minitune.io.files import read_json

SAVE_AGAIN = "Save or copy the data set again."


def saved_splits(folder: Path) -> list[Subset]:
    """A DatasetDict, as the one subset of a card. For any other folder, nothing."""
    path = folder / "dataset_dict.json"
    if not path.is_file() or not any(folder.glob("*/*.arrow")):
        return []
    splits = read_json(path).get("splits")
    if not isinstance(splits, list):
        raise UserError(f"{path}: it has no list of `splits`. {SAVE_AGAIN}")
    return [Subset("default", {str(split): [f"{glob.escape(str(split))}/*.arrow"] for split in splits})]


def saved_shards(folder: Path, names: list[str]) -> list[str]:
    """`names` are the files in `folder`. Of those in a saved Dataset, only the shards that it lists are kept."""
    for parent in {Path(name).parent for name in names if name.endswith(".arrow")}:
        state = folder / parent / "state.json"
        if not state.is_file():
            continue
        try:
            shards = {(parent / entry["filename"]).as_posix() for entry in read_json(state)["_data_files"]}
        except (KeyError, TypeError):
            raise UserError(f"{state}: it does not list the data set's files. {SAVE_AGAIN}") from None
        missing = shards.difference(names)
        if missing:
            raise UserError(f"{state}: it lists {min(missing)}, which is missing. {SAVE_AGAIN}")
        names = [name for name in names if name in shards or Path(name).parent != parent]
    return names
