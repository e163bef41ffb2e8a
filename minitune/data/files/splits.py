"""The names of a data set's files -> those of one subset and one split.

A data set's card may list them. Otherwise a subset is a folder, and a split is a word such as `test` in a path.
"""

import re
from fnmatch import fnmatchcase
from typing import Any

from minitune.config import Source
from minitune.errors import UserError, notice, suggest

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet)(\.gz)?$", re.IGNORECASE)
NOT_DATA = re.compile(r"(^|/)(\.|__MACOSX|(readme|license|dataset_infos?|dataset_dict|state)\.[a-z]+$)", re.IGNORECASE)
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}

Splits = dict[str, list[str]]  # a split's name -> its files
CardConfig = dict[str, Any]  # an entry of `configs` in a data set's card, which describes one subset


def choose_files(key: str, source: Source, names: list[str], configs: list[CardConfig]) -> list[str]:
    """`key` is the setting that names the source. For data.eval, the default split is not the train split."""
    where = f"{key}: {source.path}"
    files = _data_files(where, names)

    # The subset, and the splits that it has.
    splits: Splits = {}
    if configs:
        config = _choose_config(where, source.subset, configs)
        splits = _declared_splits(config, files)
        files = [name for name in files if name.startswith(_data_folder(config))]
    elif source.subset is not None:
        files = _subset_by_name(where, source.subset, files)
    if not splits:
        if source.split is None and files and _in_no_split(files) == files:
            return files
        splits = _splits_by_name(files, source.split)
    splits = {split: members for split, members in splits.items() if members}

    # The split that was asked for, or else the usual one.
    if source.split:
        wanted = [source.split]
    elif key == "data.eval":
        wanted = ["validation", "test"]
    else:
        wanted = ["train"]
    found = [split for split in wanted if split in splits]
    if not found:
        raise UserError(
            f"{where} has no split {wanted[0]}. Write {{path: {source.path}, split: ...}}. {suggest(wanted[0], splits)}"
        )
    chosen = splits[found[0]]
    if source.split is None and len(chosen) < len(files):
        notice(f"{where}: reading the {found[0]} split, which is {len(chosen):,} of its {len(files):,} files.")
    return chosen


def natural_order(names: list[str]) -> list[str]:
    """part-2 before part-10, and the same on every file system."""

    def sort_key(name: str) -> tuple[str, str]:
        padded = re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
        return padded, name

    return sorted(names, key=sort_key)


def _data_files(where: str, names: list[str]) -> list[str]:
    names = natural_order([name for name in names if not NOT_DATA.search(name)])
    files = [name for name in names if DATA_FILE.search(name)]
    if not files:
        raise UserError(f"{where} has no JSONL, JSON, CSV, TSV, text or Parquet file. Export the data as one of those.")
    others = [name for name in names if not DATA_FILE.search(name)]
    if others:
        notice(f"{where}: {len(others):,} files are not of a data format and are left out, such as {others[0]}.")
    return files


def _choose_config(where: str, subset: str | None, configs: list[CardConfig]) -> CardConfig:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    if subset:
        if subset not in by_name:
            raise UserError(f"{where} has no subset {subset}. {suggest(subset, by_name)}")
        return by_name[subset]
    for name, config in by_name.items():
        if config.get("default") or name == "default" or len(by_name) == 1:
            return config
    raise UserError(f"{where} has several subsets, and needs {{path: ..., subset: ...}}. {suggest('', by_name)}")


def _data_folder(config: CardConfig) -> str:
    """What the paths of a subset's files start with."""
    if not config.get("data_dir"):
        return ""
    return config["data_dir"].strip("/") + "/"


def _declared_splits(config: CardConfig, files: list[str]) -> Splits:
    """An entry of `data_files` is a split with its patterns, or a bare pattern of the train split."""
    splits: Splits = {}
    for entry in _as_list(config.get("data_files") or []):
        if not isinstance(entry, dict):
            entry = {"split": "train", "path": entry}
        for pattern in _as_list(entry["path"]):
            # To fnmatch, * alone crosses folders.
            pattern = _data_folder(config) + pattern.removeprefix("./").replace("**/", "*")
            members = splits.setdefault(entry["split"], [])
            members.extend(name for name in files if fnmatchcase(name, pattern))
    return splits


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _subset_by_name(where: str, subset: str, files: list[str]) -> list[str]:
    """The files in a folder of that name, or the file of that name."""
    inside = []
    for name in files:
        folders = name.split("/")[:-1]
        if subset in folders or subset == DATA_FILE.sub("", name):
            inside.append(name)
    if not inside:
        subsets = [DATA_FILE.sub("", name.split("/")[0]) for name in files]
        raise UserError(f"{where} has no subset {subset}. {suggest(subset, subsets)}")
    return inside


def _splits_by_name(files: list[str], asked_for: str | None) -> Splits:
    splits = {}
    for split, words in SPLIT_WORDS.items():
        splits[split] = [name for name in files if _has_word(name, words)]
    if not splits["train"]:
        splits["train"] = _in_no_split(files)
    if asked_for and asked_for not in SPLIT_WORDS:
        splits[asked_for] = [name for name in files if _has_word(name, re.escape(asked_for))]
    return splits


def _in_no_split(files: list[str]) -> list[str]:
    any_split = "|".join(SPLIT_WORDS.values())
    return [name for name in files if not _has_word(name, any_split)]


def _has_word(name: str, words: str) -> bool:
    """`words` is a regular expression. `test` is a word of `test_0.json`, and not of `latest.json`."""
    return re.search(f"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE) is not None
