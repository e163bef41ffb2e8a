"""The names of a data set's files -> those of one subset and one split.

A data set's card may list them (cards.py). Otherwise a subset is a folder, and a split is a word such as `test` in a
path.
"""

import re
from itertools import islice

from minitune.config import Source
from minitune.data.files.cards import Subset
from minitune.data.files.text_files import PACKED_ENDING
from minitune.errors import UserError, counted, logger, suggest

TABLES = ("parquet", "jsonl", "ndjson", "json", "csv", "tsv", "arrow")  # of two copies, the earlier kind is read
DATA_FILE = re.compile(rf"\.({'|'.join(TABLES)}|txt|md)({PACKED_ENDING})?$", re.IGNORECASE)
DOCUMENT = re.compile(rf"\.(txt|md)({PACKED_ENDING})?$", re.IGNORECASE)
NOT_DATA = re.compile(
    r"(^|/)(\.|__[^/]*/|(readme|license)\.[a-z]+$|(dataset_infos?|dataset_dict|state|config)\.json$|cache-[^/]*\.arrow$)",
    re.IGNORECASE,
)
SHARD = re.compile(r"data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*")  # as `push_to_hub` names a split's files
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}

Splits = dict[str, list[str]]  # a split's name -> its files


def choose_files(key: str, source: Source, names: list[str], subsets: list[Subset]) -> list[str]:
    """`key` is the setting that names the source. For data.eval, the default split is not the train split."""
    where = f"{key}: {source.path}"
    names = natural_order(names)
    subset = _choose_subset(where, source.subset, subsets, names)
    files = _data_files(where, names, subset)
    if subset is not None and subset.patterns:
        splits = subset.splits(files, [name for name in names if DATA_FILE.search(name)])
    elif subset is not None:
        inside = [name.removeprefix(subset.folder) for name in files if name.startswith(subset.folder)]
        splits = _splits_by_layout(inside, source.split)
        splits = {split: [subset.folder + name for name in members] for split, members in splits.items()}
    elif source.subset is not None:
        splits = _splits_by_layout(_subset_by_name(where, source.subset, files), source.split)
    else:
        splits = _splits_by_layout(files, source.split)

    split = _choose_split(key, source, splits)
    chosen = splits[split]
    has_left_out = len(chosen) < len(files) and (subset is not None or source.subset is None or len(splits) > 1)
    if split != source.split and has_left_out:
        what = f"the {split} split" + (f" of the subset {subset.name}" if len(subsets) > 1 and subset else "")
        logger.info(f"{where}: reading {what}, which is {len(chosen):,} of its {len(files):,} files.")
    if subset is not None:
        _say_what_is_not_followed(where, subset, subset.missing(split, chosen))
    return chosen


def natural_order(names: list[str]) -> list[str]:
    """part-2 before part-10, and the same on every file system."""

    def sort_key(name: str) -> tuple[str, str]:
        padded = re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
        return padded, name

    return sorted(names, key=sort_key)


def _data_files(where: str, names: list[str], subset: Subset | None) -> list[str]:
    names = [name for name in names if not NOT_DATA.search(name)]
    files = [name for name in names if DATA_FILE.search(name)]
    if not files:
        raise UserError(
            f"{where} has no JSONL, JSON, CSV, TSV, text, Parquet or Arrow file. Export the data as one of those."
        )
    others = [name for name in names if not DATA_FILE.search(name)]
    if others:
        logger.warning(f"{where}: leaving out {counted(len(others), 'file')} of no data format, such as {others[0]}.")
    if subset is not None and subset.patterns:
        return files

    # Beside tables, a text file is a note, such as requirements.txt.
    tables = [name for name in files if not DOCUMENT.search(name)]
    notes = [name for name in files if tables and DOCUMENT.search(name) and not _is_named_as_split(name)]
    texts = [name for name in notes if ".txt" in name.lower()]
    if len(texts) > len(tables):
        raise UserError(
            f"{where} has both text files, such as {texts[0]}, and tables, such as {tables[0]}. "
            "Name those that you mean with a glob, such as FOLDER/*.txt."
        )
    kept = _without_copies(natural_order(list(set(files) - set(notes))))
    if len(kept) < len(files):
        n_left_out = counted(len(files) - len(kept), "likely copy or note", "likely copies or notes")
        logger.warning(f"{where}: leaving out {n_left_out}, such as {min(set(files) - set(kept))}.")
    return kept


def _without_copies(files: list[str]) -> list[str]:
    """`train.parquet`, `train.jsonl` and `train.jsonl.zst` are copies. `datasets` makes Arrow files of others."""

    def rank(name: str) -> tuple[int, bool]:
        kind, packed = DATA_FILE.findall(name.lower())[0][:2]
        return (*TABLES, "txt", "md").index(kind), bool(packed)

    files = [name for name in files if not name.endswith(".arrow")] or files
    stems = {name: re.sub("-[0-9]{5}-of-[0-9]{5}$", "", DATA_FILE.sub("", name)) for name in files}
    best = {stems[name]: rank(name) for name in sorted(files, key=rank, reverse=True)}
    return [name for name in files if rank(name) == best[stems[name]]]


def _choose_subset(where: str, wanted: str | None, subsets: list[Subset], names: list[str]) -> Subset | None:
    """None if the card does not decide. A folder may hold only some of the subsets that its card lists."""
    by_name = {subset.name: subset for subset in subsets}
    if not subsets:
        return None
    if wanted in by_name:
        if not by_name[wanted].is_among(names):
            raise UserError(f"{where} has none of the files that its card lists for {wanted}. Download them.")
        return by_name[wanted]
    if wanted is not None:
        if not _in_subset(wanted, names):
            raise UserError(f"{where} has no subset {wanted}. {suggest(wanted, by_name)}")
        return None

    defaults = [subset for subset in subsets if subset.is_default]
    if len(defaults) == 1 and defaults[0].is_among(names):
        return defaults[0]
    present = list(islice((subset for subset in subsets if subset.is_among(names)), 2))
    if len(present) > 1:
        raise UserError(f"{where} has several subsets, and needs {{path: ..., subset: ...}}. {suggest('', by_name)}")
    if not present:
        logger.warning(f"{where} has none of the files that its card lists, so the card is passed over.")
        return None
    if len(subsets) > 1:
        logger.warning(f"{where}: of the subsets in its card, it has only the files of {present[0].name}.")
    return present[0]


def _say_what_is_not_followed(where: str, subset: Subset, missing: list[str]) -> None:
    if missing:
        logger.warning(
            f"{where}: its card lists data files that are not there, such as {missing[0]}. The others are read."
        )
    if subset.options:
        logger.warning(
            f"{where}: its card sets {', '.join(subset.options)}, which only `datasets` follows. Check the preview."
        )


def _choose_split(key: str, source: Source, splits: Splits) -> str:
    """The split that was asked for, or else the usual one."""
    names = [split for split, members in splits.items() if members]
    if source.split:
        wanted = [source.split]
    elif names == [""] or (names == ["train"] and _in_no_split(splits["train"]) == splits["train"]):
        wanted = names  # the files are not divided into splits, so they serve data.eval too
    elif key == "data.eval":
        wanted = ["validation", "test"]
    else:
        wanted = ["train"]

    for split in wanted:
        if split in names:
            return split
    for split in wanted:  # `dev` serves as validation, and `train_sft` as train, unless there is `train_gen` too
        alike = [name for name in names if _has_word(name, SPLIT_WORDS.get(split, re.escape(split)))]
        if len(alike) == 1:
            return alike[0]
    raise UserError(
        f"{key}: {source.path} has no split {wanted[0]}. Write {{path: {source.path}, split: ...}}. "
        f"{suggest(wanted[0], names)}"
    )


def _in_subset(subset: str, files: list[str]) -> list[str]:
    """The files in a folder of that name, or the file of that name."""
    return [name for name in files if subset in name.split("/")[:-1] or subset == DATA_FILE.sub("", name)]


def _subset_by_name(where: str, subset: str, files: list[str]) -> list[str]:
    inside = _in_subset(subset, files)
    if not inside:
        subsets = [DATA_FILE.sub("", name.split("/")[0]) for name in files]
        raise UserError(f"{where} has no subset {subset}. {suggest(subset, subsets)}")
    return inside


def _splits_by_layout(files: list[str], asked_for: str | None) -> Splits:
    """As in `datasets`, the names of shards come first, then those of folders, and then those of files."""
    is_named_by_topic = all(map(DOCUMENT.search, files)) and _in_no_split(files) and not asked_for
    if is_named_by_topic and not any(map(_is_named_as_split, files)):  # such as train-timetable.txt
        return {"": files}

    shards: Splits = {}
    for name in files:
        match = SHARD.fullmatch(name)
        if match:
            shards.setdefault(match[1], []).append(name)
    splits = _splits_by_words(files, asked_for)
    if shards:
        unsharded = {split: members for split, members in splits.items() if not any(map(SHARD.fullmatch, members))}
        return unsharded | shards

    # With both train/ and test/, the file train/test_cases.jsonl is not held out.
    in_folders = {}
    for split, words in SPLIT_WORDS.items():
        in_folders[split] = {name for name in files if _has_word(name.rpartition("/")[0], words)}
    if len([members for members in in_folders.values() if members]) > 1:
        placed = set().union(*in_folders.values())
        for split, members in in_folders.items():
            splits[split] = [name for name in splits.get(split, []) if name in members or name not in placed]
    return splits


def _splits_by_words(files: list[str], asked_for: str | None) -> Splits:
    splits = {}
    for split, words in SPLIT_WORDS.items():
        splits[split] = [name for name in files if _has_word(name, words)]
    if not splits["train"]:
        splits["train"] = _in_no_split(files)
    if asked_for and asked_for not in SPLIT_WORDS:
        splits[asked_for] = [name for name in files if _has_word(name, re.escape(asked_for))]
    return {split: members for split, members in splits.items() if members}


def _is_named_as_split(name: str) -> bool:
    """As are train/a.txt, train_01.txt and wiki.train.txt."""
    any_split = "|".join(SPLIT_WORDS.values())
    return re.search(rf"(^|[/.])({any_split})[-_0-9]*[/.]", name, re.IGNORECASE) is not None


def _in_no_split(files: list[str]) -> list[str]:
    any_split = "|".join(SPLIT_WORDS.values())
    return [name for name in files if not _has_word(name, any_split)]


def _has_word(name: str, words: str) -> bool:
    """`words` is a regular expression. `test` is a word of `test_0.json`, and not of `latest.json`."""
    return re.search(f"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE) is not None
