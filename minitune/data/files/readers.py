"""A data file -> records, by the reader that its name and its first bytes call for."""

import codecs
import re
from collections.abc import Collection, Iterator
from typing import TextIO

from minitune.data.files.arrow_files import read_table, table_format
from minitune.data.files.csv_files import read_csv
from minitune.data.files.in_memory import is_written_rows
from minitune.data.files.json_files import read_json_lines, read_json_records
from minitune.data.files.record import Record, folded, has_nan, nan_as_null
from minitune.data.files.sources import DataFile
from minitune.data.files.text_files import NOT_UTF8, PACKED_ENDING, UNDECODED, check_limits, find_encoding, open_text
from minitune.data.notes import Notes
from minitune.errors import UserError, first_line
from minitune.io.files import read_start

TEXT_PART = 2**18  # characters of a text file that are tokenised at once


def read_records(
    file: DataFile, usable_columns: Collection[str], notes: Notes, encoding: str = "auto"
) -> Iterator[Record]:
    """`usable_columns` are the folded names that a row can be made from, by which a CSV's header is found."""
    for record in _read_file(file, usable_columns, notes, encoding):
        empty_columns = [column for column, cell in record.columns.items() if has_nan(cell)]
        if any(folded(column) in usable_columns for column in empty_columns):
            notes.add(f"{file.name}:{record.line}", "NaN is read as null, since pandas writes an empty cell so.")
        yield record._replace(columns=nan_as_null(record.columns)) if empty_columns else record


def extension_of(name: str) -> str:
    """`jsonl` for `a.JSONL.gz`."""
    return re.sub(f"{PACKED_ENDING}$", "", name.lower()).rpartition(".")[2]


def _read_file(source: DataFile, usable_columns: Collection[str], notes: Notes, encoding: str) -> Iterator[Record]:
    name = source.name
    path = source.fetch()
    read_start(path)  # refuses a file that cannot be read, and a Git LFS pointer
    if is_written_rows(str(path)):  # we wrote it, so there is nothing to guess
        with open_text(path, "utf-8") as file:
            yield from read_json_lines(file, name)
        return

    try:
        kind = table_format(path, extension_of(name))
        check_limits(path, name, is_text=kind is None)
        if kind is not None:
            yield from read_table(path, name, kind, usable_columns)
            return
        with open_text(
            path, find_encoding(path, name, notes) if encoding == "auto" else _skipping_mark(encoding)
        ) as file:
            yield from _read_decoded(file, name, usable_columns, notes)
    except (UserError, ImportError, MemoryError):
        raise
    except Exception as error:  # each packer and each encoding has errors of its own
        raise UserError(
            f"{name}: this file is cut off or damaged ({first_line(error)}). Make it or download it again."
        ) from None


def _skipping_mark(encoding: str) -> str:
    """A user who says UTF-8 means a file with a byte-order mark too."""
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _read_decoded(file: TextIO, name: str, usable_columns: Collection[str], notes: Notes) -> Iterator[Record]:
    extension = extension_of(name)
    start = "".join(file.read(4096).split())  # without its whitespace
    file.seek(0)

    looks_like_json = start.startswith(('{"', '[{"', '[[{"'))
    if looks_like_json and extension in ("csv", "tsv", "txt"):
        notes.add(name, "it starts as JSON does, so it is read as JSON, a guess.")
    if looks_like_json or extension in ("json", "jsonl", "ndjson") or not start:
        return read_json_records(file, name, usable_columns, notes)
    if extension in ("csv", "tsv"):
        return read_csv(file, name, "," if extension == "csv" else "\t", usable_columns, notes)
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
