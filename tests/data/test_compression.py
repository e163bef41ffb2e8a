"""Compressed files give their rows, and one that unpacks to a great deal of nothing is refused at once."""

import bz2
import gzip
import lzma
import subprocess
import sys

import pyarrow as pa
import pytest

from minitune import UserError
from minitune.data.files import csv_files
from tests.data.test_files import expected, jsonl, parquet, read, table

PACKERS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
# It reads each file under a cap on memory and on processor time, and prints the refusal.
CAPPED = """
import resource, sys
from minitune.config import Source
from minitune.data.files.readers import read_records
from minitune.data.files.sources import find_files
from minitune.data.notes import Notes
from minitune.errors import UserError
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        for file in find_files("data.train", Source(path)):
            for record in read_records(file, {"text"}, Notes()):
                pass
    except UserError as error:
        print(error)
"""


def refusals_under_a_cap(paths):
    pytest.importorskip("resource")
    done = subprocess.run([sys.executable, "-c", CAPPED, *map(str, paths)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("ending", PACKERS)
def test_each_compression_of_each_format(reader, ending):
    files = {"a.jsonl": jsonl().encode(), "a.tsv": table(delimiter="\t").encode("utf-16"), "a.parquet": parquet()}
    for name, contents in files.items():
        packed = PACKERS[ending](contents[:50]) + PACKERS[ending](contents[50:])  # as parallel packers write it
        assert read(reader, f"{name}.{ending}", packed, chat_template="none") == expected()
        with pytest.raises(UserError, match="cut off or damaged"):
            read(reader, f"{name}.{ending}", packed[:-12])


@pytest.mark.slow
def test_a_gibibyte_of_nothing_is_refused_quickly(tmp_path):
    def write(name, start, filler):
        pack = PACKERS[name.rpartition(".")[2]]
        (tmp_path / name).write_bytes(pack(start) + pack(filler * (2**20 // len(filler))) * 1024)
        return tmp_path / name

    blank = [write(f"a.jsonl.{ending}", b'{"text": "a"}', b"\n") for ending in PACKERS]
    blank += [
        write("a.json.gz", b"[", b" "),
        write("a.csv.gz", "text\né".encode(), b"\r\n"),
        write("a.txt.gz", "é".encode("utf-16"), " ".encode("utf-16-le")),
        write("b.txt.gz", b"", b"a" + b"\n" * 1023),
    ]
    repetitive = [
        write("c.csv.gz", b"text,x\n", b",\n"),
        write("c.txt.zst", b"", b"a "),
        write("c.parquet.xz", b"", b"a"),
    ]
    said = refusals_under_a_cap(blank + repetitive)
    assert ["32 MiB of blank lines or spaces" in line for line in said] == [True] * 8 + [False] * 3
    assert all("over 500 times its size" in line for line in said[8:])


def test_empty_rows_have_a_limit_unless_rows_lie_between_them(reader, monkeypatch):
    monkeypatch.setattr(csv_files, "MAX_EMPTY_ROWS", 10)
    assert len(read(reader, "a.csv", "text,x\n" + "a,b\n\n" * 50)) == 50
    with pytest.raises(UserError, match="over 10 empty rows"):
        read(reader, "a.csv", "text,x\na,b\n" + ",\n" * 50)
