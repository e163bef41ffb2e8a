"""`data.train` or `data.eval` -> the files to read: from a path, a folder, a glob or a data set on the hub."""

import glob
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from minitune.config import Source
from minitune.errors import UserError, first_line, notice, suggest
from minitune.io.atomic import write_json
from minitune.io.files import cache_folder, read_json, read_start
from minitune.io.hub import explain

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet)(\.gz)?$", re.IGNORECASE)
NOT_DATA = re.compile(r"(^|/)(\.|__MACOSX|(readme|license|dataset_infos?|dataset_dict|state)\.[a-z]+$)", re.IGNORECASE)
SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}


@dataclass(frozen=True)
class DataFile:
    name: str  # as messages show it
    version: str  # changes whenever the contents do
    fetch: Callable[[], Path]  # a file on the hub is downloaded only if it is reached


def find_files(key: str, source: Source) -> list[DataFile]:
    path = Path(source.path).expanduser()
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        return [_local(path / name) for name in _choose(key, source, names, [])]
    matches = [path] if path.exists() else [Path(name) for name in _in_order(glob.glob(str(path), recursive=True))]
    if files := [match for match in matches if not match.is_dir()]:
        if source.subset or source.split:
            raise UserError(
                f"{key}: subset and split are for a folder or a hub data set, not {source.path}. Remove them."
            )
        return [_local(file) for file in files]
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.path) and not DATA_FILE.search(source.path):
        return _on_hub(key, source)
    raise UserError(
        f"{key}: there is no file {source.path}. Name a file, a folder, a glob, or a hub data set as owner/name. "
        f"Relative paths start at {Path.cwd()}."
    )


def _local(path: Path) -> DataFile:
    if not path.is_file():
        raise UserError(f"{path}: this is a pipe or a device, and data is read more than once. Save it to a file.")
    read_start(path)
    with path.open("rb") as file:
        return DataFile(str(path), hashlib.file_digest(file, "sha256").hexdigest(), lambda: path)


def _on_hub(key: str, source: Source) -> list[DataFile]:
    from huggingface_hub import HfApi, errors, hf_hub_download

    def failure(error: Exception) -> UserError:
        problem = explain(error, f"datasets/{source.path}") or (
            f"is not a folder, and could not be fetched from the hub ({first_line(error)}). "
            "Check the name and the connection."
        )
        return UserError(f"{key}: {source.path} {problem}")

    # The listing is kept, because the hub's cache alone cannot tell a whole split from a part of one.
    remembered = cache_folder() / "datasets" / f"{source.path.replace('/', '--')}.json"
    try:
        info = HfApi().dataset_info(source.path, timeout=20)
        configs = (info.card_data.get("configs") if info.card_data else None) or []
        listing: dict[str, Any] = {
            "commit": info.sha,
            "files": [f.rfilename for f in info.siblings or []],
            "configs": configs,
        }
        with suppress(OSError):
            remembered.parent.mkdir(parents=True, exist_ok=True)
            write_json(remembered, listing)
    except Exception as error:  # offline mode, or any of the HTTP client's errors
        if isinstance(error, errors.RepositoryNotFoundError) or not remembered.exists():
            raise failure(error) from None
        notice(f"The hub is out of reach, so {source.path} is read from the cache.")
        listing = read_json(remembered)

    def fetch(name: str) -> Path:
        try:
            return Path(hf_hub_download(source.path, name, repo_type="dataset", revision=listing["commit"]))
        except Exception as error:
            raise failure(error) from None

    names = _choose(key, source, listing["files"], listing["configs"])
    return [DataFile(f"{source.path}/{name}", listing["commit"], partial(fetch, name)) for name in names]


def _choose(key: str, source: Source, names: list[str], configs: list[dict[str, Any]]) -> list[str]:
    """The files of one subset and one split: as a data set's card declares them, or else by their names."""
    names = _in_order([name for name in names if not NOT_DATA.search(name)])
    data, where = [name for name in names if DATA_FILE.search(name)], f"{key}: {source.path}"
    if not data:
        raise UserError(f"{where} has no JSONL, JSON, CSV, TSV, text or Parquet file. Export the data as one of those.")
    if others := [name for name in names if name not in data]:
        notice(f"{where}: {len(others):,} files are not of a data format and are left out, such as {others[0]}.")
    data, declared = _subset(where, source.subset, data, configs)

    splits = declared or {split: [name for name in data if _has_word(name, words)] for split, words in SPLITS.items()}
    if not declared:
        unnamed = [name for name in data if not _has_word(name, "|".join(SPLITS.values()))]
        splits["train"] = splits["train"] or unnamed
        if source.split and source.split not in SPLITS:
            splits[source.split] = [name for name in data if _has_word(name, re.escape(source.split))]
    splits = {split: files for split, files in splits.items() if files}
    if source.split is None and not declared and list(splits) == ["train"] and len(unnamed) == len(data):
        return data
    wanted = [source.split] if source.split else ["validation", "test"] if key == "data.eval" else ["train"]
    if (split := next((split for split in wanted if split in splits), None)) is None:
        raise UserError(
            f"{where} has no split {wanted[0]}. Write {{path: {source.path}, split: ...}}. {suggest(wanted[0], splits)}"
        )
    if source.split is None and len(splits[split]) < len(data):
        notice(f"{where}: reading the {split} split, which is {len(splits[split]):,} of its {len(data):,} files.")
    return splits[split]


def _subset(
    where: str, subset: str | None, data: list[str], configs: list[dict[str, Any]]
) -> tuple[list[str], dict[str, list[str]]]:
    """A subset's files, and its splits if the card lists them."""
    if not configs:
        inside = [name for name in data if subset is None or subset in (*name.split("/")[:-1], DATA_FILE.sub("", name))]
        if not inside:
            raise UserError(
                f"{where} has no subset {subset}. "
                f"{suggest(subset or '', (DATA_FILE.sub('', name.split('/')[0]) for name in data))}"
            )
        return inside, {}
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [
        name for name, config in by_name.items() if config.get("default") or name == "default" or len(by_name) == 1
    ]
    if (chosen := subset or next(iter(defaults), "")) not in by_name:
        problem = f"has no subset {subset}" if subset else "has several subsets, and needs {path: ..., subset: ...}"
        raise UserError(f"{where} {problem}. {suggest(chosen, by_name)}")

    folder = f"{by_name[chosen]['data_dir'].strip('/')}/" if by_name[chosen].get("data_dir") else ""
    entries = by_name[chosen].get("data_files") or []
    splits: dict[str, list[str]] = {}
    for entry in [entries] if isinstance(entries, str) else entries:
        split, backend = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for pattern in [backend] if isinstance(backend, str) else backend:
            pattern = folder + pattern.removeprefix("./").replace("**/", "*")
            splits.setdefault(split, []).extend(name for name in data if fnmatchcase(name, pattern))
    return [name for name in data if name.startswith(folder)], splits


def _has_word(name: str, words: str) -> bool:
    return re.search(f"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE) is not None


def _in_order(names: list[str]) -> list[str]:
    """part-2 before part-10, and the same on every file system."""
    return sorted(names, key=lambda name: (re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name), name))
