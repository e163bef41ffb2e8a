"""`data.train` or `data.eval` -> the files to read: from a path, a folder, a glob or a data set on the hub."""

import glob
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from minitune.config import Source
from minitune.data.files.cards import read_card, saved_shards, saved_splits, subsets_of
from minitune.data.files.in_memory import label_of
from minitune.data.files.splits import DATA_FILE, choose_files, natural_order
from minitune.errors import UserError, first_line, logger
from minitune.io.files import read_json, read_start
from minitune.io.hub import explain, listing_path, remember, retried, why_cached

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")  # owner/name
MOST_LISTED = 1000  # files. The hub describes a larger data set with only some of them.
BESIDE_SHARDS = re.compile(r"state\.json|dataset_info\.json|cache-.*\.arrow")  # what `datasets` keeps for itself


@dataclass(frozen=True)
class DataFile:
    """A file of data, on this machine or on the hub."""

    name: str  # as messages show it
    version: str  # changes whenever the contents do
    fetch: Callable[[], Path]  # a file on the hub is downloaded only if it is reached

    @property
    def folder(self) -> Path:
        """Where a path in one of its rows starts."""
        return Path() if label_of(str(self.fetch())) else self.fetch().parent


def find_files(key: str, source: Source) -> list[DataFile]:
    """`key` is the setting that names the source."""
    path = Path(source.path).expanduser()
    files = _matching_files(path)
    if files and source.revision is not None:
        raise UserError(f"{key}: revision is for a data set on the hub, and {source.path} is local. Remove it.")
    if path.is_dir():
        return _folder_files(key, source, path)
    if files:
        if source.subset or source.split:
            raise UserError(
                f"{key}: subset and split are for a folder or a hub data set, not {source.path}. Remove them."
            )
        return [_local_file(file) for file in files]

    if HUB_NAME.fullmatch(source.path) and not DATA_FILE.search(source.path):
        return _hub_files(key, source)
    raise UserError(
        f"{key}: there is no file {source.path}. Name a file, a folder, a glob, or a hub data set as owner/name. "
        f"Relative paths start at {Path.cwd()}."
    )


def _matching_files(path: Path) -> list[Path]:
    """The file of that name, or else those that it matches as a glob."""
    if path.exists():
        return [path]
    names = natural_order(glob.glob(str(path), recursive=True))
    return [Path(name) for name in names if not Path(name).is_dir() and not _is_bookkeeping(Path(name))]


def _is_bookkeeping(path: Path) -> bool:
    if path.name == "dataset_dict.json":
        return True
    return BESIDE_SHARDS.fullmatch(path.name) is not None and path.with_name("dataset_info.json").exists()


def _folder_files(key: str, source: Source, folder: Path) -> list[DataFile]:
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    chosen = choose_files(key, source, saved_shards(folder, names), saved_splits(folder) or read_card(folder))
    return [_local_file(folder / name) for name in chosen]


def _local_file(path: Path) -> DataFile:
    if not path.is_file():
        raise UserError(f"{path}: this is a pipe or a device, and data is read more than once. Save it to a file.")
    read_start(path)  # refuses a file that cannot be read, and a Git LFS pointer
    with path.open("rb") as file:
        version = hashlib.file_digest(file, "sha256").hexdigest()
    name = label_of(str(path)) or str(path)  # rows from memory go by `data`, wherever they were written
    return DataFile(name, version, lambda: path)


def _hub_files(key: str, source: Source) -> list[DataFile]:
    listing = _hub_listing(key, source)
    commit = listing["commit"]
    subsets = subsets_of(listing["configs"], f"{key}: {source.path}/README.md")
    chosen = choose_files(key, source, listing["files"], subsets)
    return [DataFile(f"{source.path}/{name}", commit, partial(_download, key, source, name, commit)) for name in chosen]


def _hub_listing(key: str, source: Source) -> dict[str, Any]:
    """The data set's commit, its files, and the subsets in its card."""
    from huggingface_hub import HfApi, errors

    # The listing is kept, because the hub's cache alone cannot tell a whole split from a part of one.
    remembered = listing_path("datasets", source.path, source.revision)
    try:
        info = retried(lambda: HfApi().dataset_info(source.path, revision=source.revision, timeout=20))
        files = [file.rfilename for file in info.siblings or []]
        if len(files) >= MOST_LISTED:
            files = retried(lambda: HfApi().list_repo_files(source.path, repo_type="dataset", revision=info.sha))
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{key}: {source.path} has no revision {source.revision}. Name a branch, tag or commit."
        ) from None
    except Exception as error:  # offline mode, or any of the HTTP client's errors
        if isinstance(error, errors.RepositoryNotFoundError) or not remembered.exists():
            raise _hub_error(key, source, error) from None
        logger.warning(f"{why_cached(error)}, so {source.path} is read from the cache.")
        return read_json(remembered)

    configs = info.card_data.get("configs") if info.card_data else None
    listing = {"commit": info.sha, "files": files, "configs": configs or []}
    remember(remembered, listing)
    return listing


def _download(key: str, source: Source, name: str, commit: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(retried(lambda: hf_hub_download(source.path, name, repo_type="dataset", revision=commit)))
    except Exception as error:
        raise _hub_error(key, source, error) from None


def _hub_error(key: str, source: Source, error: Exception) -> UserError:
    problem = explain(error, f"datasets/{source.path}")
    if not problem:
        problem = (
            f"is not a folder, and could not be fetched from the hub ({first_line(error)}). "
            "Check the name and the connection."
        )
    return UserError(f"{key}: {source.path} {problem}")
