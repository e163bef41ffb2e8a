"""A text comes back as it was written, or the file is refused: never as mojibake."""

import tracemalloc

import pytest

from minitune import UserError
from minitune.data.files.encoding import find_encoding
from minitune.data.files.readers import read_records
from minitune.data.files.sources import DataFile
from minitune.data.notes import Notes

ENGLISH = "Natalia sold clips to 48 of her friends in April.\n"
WESTERN = ["é", "25°C ± 2 × 3 ½", "©2024 Acme™", "£5 or €6", "It’s “fine” – really…", "ÉCOLE ÉTÉ", "A ação, Größe"]


def alone_and_among_english(text):
    return [f"{text}\n" * 50, f"{text}\n{ENGLISH}", f"{ENGLISH * 25_000}{text}\n"]


def read(tmp_path, contents, name="a.txt"):
    path, notes = tmp_path / name, Notes()
    path.write_bytes(contents)
    return list(read_records(DataFile(name, "", lambda: path), {"text"}, notes)), " ".join(notes.lines())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252"])
def test_text_is_read_back_and_a_guess_is_reported(encoding, tmp_path):
    for text in WESTERN:
        for whole in alone_and_among_english(text):
            records, said = read(tmp_path, whole.encode(encoding))
            assert "".join(record.columns["text"] for record in records) == whole
            assert ("a guess" in said) == (encoding in ("utf-16-le", "utf-16-be", "cp1252"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_half_an_emoji_does_not_turn_the_byte_order(encoding, tmp_path):
    text = (ENGLISH * 50)[:2047] + "🙂"  # the first 4,096 bytes end inside it
    assert read(tmp_path, text.encode(encoding))[0][0].columns == {"text": text}
    with pytest.raises(UserError, match="UTF-16 file is cut off or damaged"):
        read(tmp_path, f"{ENGLISH}\ud83d{ENGLISH}".encode(encoding, "surrogatepass"))


@pytest.mark.parametrize("text", ["café", "Привет", "你好", "🙂"])
@pytest.mark.parametrize("rows", [1, 1000])
def test_one_damaged_byte_costs_one_row(text, rows, tmp_path):
    good = f"{text}\n".encode() * rows
    records, said = read(tmp_path, b"text\n" + good + b"caf\xe9\n" + good, "a.csv")
    assert [record.line for record in records if record.problem] == [rows + 2] and not said
    assert [record.columns for record in records if not record.problem] == [{"text": text}] * 2 * rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Привет, мир"),
        ("koi8_r", "Привет, мир"),
        ("cp1253", "Καλημέρα κόσμε"),
        ("cp1255", "שלום עולם"),
        ("gbk", "这是一个用于测试的中文句子"),
        ("shift_jis", "こんにちは、世界。"),
    ],
)
def test_other_alphabets_are_refused(encoding, text, tmp_path):
    for whole in alone_and_among_english(text):
        with pytest.raises(UserError, match="neither UTF-8 nor Windows-1252"):
            read(tmp_path, whole.encode(encoding))


@pytest.mark.parametrize("contents", [bytes(5000), ENGLISH.encode("utf-32-le")], ids=["zeros", "utf-32, no mark"])
def test_other_zero_bytes_are_not_taken_for_utf_16(contents, tmp_path):
    with pytest.raises(UserError, match="a binary file"):
        read(tmp_path, contents)


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(megabytes):
        (tmp_path / "a.txt").write_bytes(f"{ENGLISH * 20}café\n".encode("cp1252") * 1000 * megabytes)
        tracemalloc.start()
        assert find_encoding(tmp_path / "a.txt", "a.txt", Notes()) == "cp1252"
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(16) < 1.2 * peak(4)
