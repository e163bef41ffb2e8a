"""A data set's card -> its subsets, and the files of each split. The card is the YAML at the top of README.md:

configs:
- config_name: main
  default: true
  data_dir: main
  data_files:
  - {split: train, path: "train-*"}
"""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from minitune.errors import UserError, first_line
from minitune.io.bounded_yaml import LARGEST, LimitError, check_limits
from minitune.io.files import encoding_of, read_json

MAX_PATTERN = 1000  # characters
OPENING = re.compile(r"\s*---[ \t]*\n")
CLOSING = re.compile(r"^---[ \t]*$", re.MULTILINE)
WILDCARD = re.compile(r"[*?\[]")
KNOWN_KEYS = ("config_name", "default", "data_dir", "data_files", "description", "version", "features")
SAVE_AGAIN = "Save or copy the data set again."
OR_NAME_FILES = "Mend the card, or name the data files themselves."


@dataclass(frozen=True)
class Subset:
    """An entry of `configs` in a card."""

    name: str
    patterns: dict[str, list[str]]  # a split's name -> globs. If empty, the files' names tell the splits.
    folder: str = ""  # what the paths of its files start with
    is_default: bool = False
    options: tuple[str, ...] = ()  # its other keys, such as `sep`

    def is_among(self, names: list[str]) -> bool:
        """Whether any of its files is there."""
        if not self.patterns:
            return any(name.startswith(self.folder) for name in names)
        patterns = {pattern for patterns in self.patterns.values() for pattern in patterns}
        return any(any(_matches(self.folder + pattern, names)) for pattern in patterns)

    def missing(self, split: str, names: list[str]) -> list[str]:
        """The patterns of a split that match no file."""
        return [pattern for pattern in self.patterns.get(split, []) if not any(_matches(self.folder + pattern, names))]

    def splits(self, files: list[str], by_name_only: list[str]) -> dict[str, list[str]]:
        """A wildcard finds only `files`. A pattern without one may name any of `by_name_only`, such as state.json."""
        splits: dict[str, list[str]] = {}
        for split, patterns in self.patterns.items():
            splits[split] = []
            for pattern in patterns:
                splits[split] += _matches(self.folder + pattern, files if WILDCARD.search(pattern) else by_name_only)
        return splits


class CardLoader(yaml.CSafeLoader):
    """It leaves scalars as text. To YAML, the subset `no` is false, and `1.10` is 1.1."""


for tag in ("bool", "int", "float", "timestamp"):
    CardLoader.add_constructor(f"tag:yaml.org,2002:{tag}", CardLoader.construct_yaml_str)  # type: ignore[type-var]


def read_card(folder: Path) -> list[Subset]:
    """The subsets of a folder's card, if it has any. `datasets` lets a file of YAML alone overrule README.md."""
    for path in (folder / ".huggingface.yaml", folder / "README.md"):
        text = _yaml_in(path) if path.is_file() else ""
        if "configs" not in text and len(text) <= LARGEST:
            continue
        try:
            check_limits(text, CardLoader)
            card = yaml.load(text, CardLoader)
        except LimitError as error:
            raise UserError(f"{path}: its card is past a limit: {error.problem}. {OR_NAME_FILES}") from None
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path}: its card is not valid YAML ({first_line(error)}). {OR_NAME_FILES}") from None
        if isinstance(card, dict) and card.get("configs"):
            return subsets_of(card["configs"], str(path))
    return []


def _yaml_in(path: Path) -> str:
    with path.open(encoding=encoding_of(path), errors="replace") as file:
        text = file.read(LARGEST + 1)
    if path.suffix == ".md":
        opening = OPENING.match(text)
        if not opening:
            return ""
        closing = CLOSING.search(text, opening.end())
        if closing:
            return text[opening.end() : closing.start()]
        if len(text) <= LARGEST:
            return ""
    return text


def subsets_of(configs: Any, where: str) -> list[Subset]:
    """`configs` is that key of a card, from a folder or as the hub gives it."""
    if not isinstance(configs, list) or not all(isinstance(config, dict) for config in configs):
        raise UserError(f"{where}: `configs` is not a list of subsets, each with a config_name. {OR_NAME_FILES}")
    subsets = []
    for config in configs:
        name = str(config.get("config_name", "default"))
        folder = _relative(config.get("data_dir") or "", where).strip("/")
        subset = Subset(
            name,
            _patterns(config.get("data_files") or [], where),
            folder=f"{folder}/" if folder else "",
            is_default=name == "default" or str(config.get("default")).lower() in ("true", "yes", "on"),
            options=tuple(str(key) for key in config if key not in KNOWN_KEYS),
        )
        subsets.append(subset)
    return subsets


def _patterns(data_files: Any, where: str) -> dict[str, list[str]]:
    """An entry of `data_files` is a split with its patterns, or a bare pattern of the train split."""
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(data_files):
        if not isinstance(entry, dict):
            entry = {"split": "train", "path": entry}
        if "split" not in entry or "path" not in entry:
            raise UserError(f"{where}: an entry of `data_files` lacks its `split` or its `path`. {OR_NAME_FILES}")
        patterns.setdefault(str(entry["split"]), []).extend(_relative(path, where) for path in _as_list(entry["path"]))
    return {split: list(dict.fromkeys(globs)) for split, globs in patterns.items()}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _relative(path: Any, where: str) -> str:
    if not isinstance(path, str) or len(path) > MAX_PATTERN:
        raise UserError(
            f"{where}: a path in its card is not a text of up to {MAX_PATTERN:,} characters. {OR_NAME_FILES}"
        )
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def _matches(pattern: str, names: list[str]) -> Iterator[str]:
    """As in a shell, `*` stays within a folder and `**` crosses any number."""
    start = WILDCARD.split(pattern)[0]
    parts = pattern.split("/")
    return (name for name in names if name.startswith(start) and _parts_match(parts, name.split("/")))


def _parts_match(pattern: list[str], path: list[str]) -> bool:
    matched = {0}  # how many parts of the path the pattern may have taken so far
    for part in pattern:
        if part == "**":
            matched = set(range(min(matched), len(path) + 1))
        else:
            matched = {i + 1 for i in matched if i < len(path) and fnmatchcase(path[i], part)}
        if not matched:
            return False
    return len(path) in matched


# The folders that `save_to_disk` writes list their own files, and may hold stale ones too.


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
