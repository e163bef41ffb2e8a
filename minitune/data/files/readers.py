"""A data file -> records, by the reader that its name and its first bytes call for."""

import gzip
import zlib
from collections.abc import Collection, Iterator
from typing import TextIO

from minitune.data.files.json_files import read_json_records
from minitune.data.files.record import Record
from minitune.data.files.sources import DataFile
from minitune.data.files.tables import read_csv, read_parquet
from minitune.data.files.text_files import NOT_UTF8, UNDECODED, find_encoding, open_bytes, open_text
from minitune.data.notes import Notes
from minitune.errors import UserError
from minitune.io.files import read_start

TEXT_PART = 2**18  # characters of a text file that are tokenised at once


def read_records(source: DataFile, known: Collection[str], notes: Notes) -> Iterator[Record]:
    """`known` are the folded names of the columns that can be used, by which a CSV's header is found."""
    path, name = source.fetch(), source.name
    kind = name.lower().removesuffix(".gz").rpartition(".")[2]
    read_start(path)
    try:
        with open_bytes(path) as raw:
            is_parquet = raw.read(5) == b"PAR1\x15"
        if is_parquet or kind == "parquet":
            yield from read_parquet(path, name)
            return
        with open_text(path, find_encoding(path, name, notes)) as file:
            start = "".join(file.read(4096).split())
            file.seek(0)
            looks_like_json = start.startswith(('{"', '[{"'))
            if looks_like_json and kind in ("csv", "tsv", "txt"):
                notes.add(name, "it starts as JSON does, so it is read as JSON, a guess.")
            if looks_like_json or kind in ("json", "jsonl", "ndjson") or not start:
                yield from read_json_records(file, name, known, notes)
            elif kind in ("csv", "tsv"):
                yield from read_csv(file, name, "," if kind == "csv" else "\t", known, notes)
            elif kind in ("txt", "text", "md"):
                yield from _read_text(file, name)
            else:
                raise UserError(
                    f"{name}:1: its format cannot be told. Name it .jsonl, .json, .csv, .tsv, .txt or .parquet."
                )
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{name}: this gzip file is cut off or damaged. Make it or download it again.") from None
    except UnicodeError:
        raise UserError(f"{name}: this UTF-16 file is cut off or damaged. Save it again, as UTF-8.") from None


def _read_text(file: TextIO, name: str) -> Iterator[Record]:
    """The whole file is one text. Its parts end before a space where they can, as tokens do."""
    line, starts, part = 1, True, file.read(TEXT_PART)
    while part:
        more = file.read(TEXT_PART)
        if more and (cut := len(part[: part.rfind(" ") + 1].rstrip())):
            part, more = part[:cut], part[cut:] + more
        if bad := UNDECODED.search(part):
            raise UserError(f"{name}:{line + part.count(chr(10), 0, bad.start())}: {NOT_UTF8}")
        yield Record(line, {"text": part}, starts=starts, ends=not more)
        line, starts, part = line + part.count("\n"), False, more
