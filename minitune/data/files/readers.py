"""A data file -> records, by the reader that its name and its first bytes call for."""

import gzip
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from minitune.data.files import parquet_files
from minitune.data.files.csv_files import read_csv
from minitune.data.files.encoding import find_encoding
from minitune.data.files.in_memory import is_written_rows
from minitune.data.files.json_files import read_json_lines, read_json_records
from minitune.data.files.record import Record
from minitune.data.files.sources import DataFile
from minitune.data.files.text_files import NOT_UTF8, UNDECODED, open_bytes, open_text
from minitune.data.notes import Notes
from minitune.errors import UserError
from minitune.io.files import read_start

TEXT_PART = 2**18  # characters of a text file that are tokenised at once


def read_records(source: DataFile, usable_columns: Collection[str], notes: Notes) -> Iterator[Record]:
    """`usable_columns` are the folded names that a row can be made from, by which a CSV's header is found."""
    name = source.name
    path = source.fetch()
    read_start(path)  # refuses a file that cannot be read, and a Git LFS pointer
    try:
        if is_written_rows(str(path)):  # we wrote it, so there is nothing to guess
            with open_text(path, "utf-8") as file:
                yield from read_json_lines(file, name)
        elif _is_parquet(path, name):
            yield from parquet_files.read_parquet(path, name)
        else:
            with open_text(path, find_encoding(path, name, notes)) as file:
                yield from _read_decoded(file, name, usable_columns, notes)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{name}: this gzip file is cut off or damaged. Make it or download it again.") from None
    except UnicodeError:
        raise UserError(f"{name}: this UTF-16 file is cut off or damaged. Save it again, as UTF-8.") from None


def _extension(name: str) -> str:
    return name.lower().removesuffix(".gz").rpartition(".")[2]


def _is_parquet(path: Path, name: str) -> bool:
    with open_bytes(path) as file:
        start = file.read(len(parquet_files.MAGIC))
    return start == parquet_files.MAGIC or _extension(name) == "parquet"


def _read_decoded(file: TextIO, name: str, usable_columns: Collection[str], notes: Notes) -> Iterator[Record]:
    extension = _extension(name)
    start = "".join(file.read(4096).split())  # without its whitespace
    file.seek(0)
    looks_like_json = start.startswith(('{"', '[{"'))
    if looks_like_json and extension in ("csv", "tsv", "txt"):
        notes.add(name, "it starts as JSON does, so it is read as JSON, a guess.")

    if looks_like_json or extension in ("json", "jsonl", "ndjson") or not start:
        return read_json_records(file, name, usable_columns, notes)
    if extension == "csv":
        return read_csv(file, name, ",", usable_columns, notes)
    if extension == "tsv":
        return read_csv(file, name, "\t", usable_columns, notes)
    if extension in ("txt", "text", "md"):
        return _read_plain_text(file, name)
    raise UserError(f"{name}:1: its format cannot be told. Name it .jsonl, .json, .csv, .tsv, .txt or .parquet.")


def _read_plain_text(file: TextIO, name: str) -> Iterator[Record]:
    """The whole file is one text. Its parts end before a space where they can, as tokens do."""
    line = 1
    is_first = True
    part = file.read(TEXT_PART)
    while part:
        following = file.read(TEXT_PART)
        whole_words = part[: part.rfind(" ") + 1].rstrip()
        if following and whole_words:
            following = part[len(whole_words) :] + following
            part = whole_words

        undecoded = UNDECODED.search(part)
        if undecoded:
            bad_line = line + part.count("\n", 0, undecoded.start())
            raise UserError(f"{name}:{bad_line}: {NOT_UTF8}")
        yield Record(line, {"text": part}, starts=is_first, ends=not following)

        line += part.count("\n")
        is_first = False
        part = following
