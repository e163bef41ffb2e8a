"""A text comes back as it was written, and any guess is shown with a word from the file."""

import tracemalloc

import pytest

from minitune import UserError
from minitune.data.files.readers import read_records
from minitune.data.files.sources import DataFile
from minitune.data.files.text_files import find_encoding
from minitune.data.notes import Notes

ENGLISH = "Natalia sold clips to 48 of her friends in April.\n"
WESTERN = ["é", "It is 25°C ± 2", "©2024 Acme™", "£5 or €6", "It’s “fine” – really…", "ÉCOLE ÉTÉ", "A ação, Größe"]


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
    with pytest.raises(UserError, match=r"cut off or damaged|not text"):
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
        ("cp1250", "Dziękuję"),
        ("cp1253", "Καλημέρα κόσμε"),
        ("cp1255", "שלום עולם"),
        ("gbk", "这是一个用于测试的中文句子"),
        ("shift_jis", "こんにちは、世界。"),
    ],
)
def test_other_alphabets_are_read(encoding, text, tmp_path):
    for whole in (f"{text}\n" * 50, f"{text}\n{ENGLISH}", ENGLISH * 25_000 + f"{text}\n" * 5):
        records, said = read(tmp_path, whole.encode(encoding))
        assert "".join(record.columns["text"] for record in records) == whole
        assert text[:4] in said and "set data.encoding" in said


@pytest.mark.parametrize(
    ("encoding", "text"), [("mac_roman", "Größe"), ("koi8_r", "Привет"), ("cp1254", "Teşekkür"), ("UTF8", "\ufeffé")]
)
def test_a_user_who_knows_better(encoding, text, reader, capsys):
    reader.path = reader.path.with_suffix(".txt")
    reader.path.write_bytes(text.encode(encoding))
    assert reader.text(reader.read(encoding=encoding)[0]) == text.lstrip("\ufeff") + "</s>"
    assert "guess" not in capsys.readouterr().err
    for unknown in ("klingon", "zip"):
        with pytest.raises(UserError, match=f"data.encoding is {unknown}"):
            reader.read(encoding=unknown)


@pytest.mark.parametrize("contents", [bytes(5000), ENGLISH.encode("utf-32-le")], ids=["zeros", "utf-32, no mark"])
def test_other_zero_bytes_are_not_taken_for_utf_16(contents, tmp_path):
    with pytest.raises(UserError, match="this is not text"):
        read(tmp_path, contents)


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(megabytes):
        (tmp_path / "a.txt").write_bytes(f"{ENGLISH * 19}café {ENGLISH}".encode("cp1252") * 1000 * megabytes)
        tracemalloc.start()
        assert find_encoding(tmp_path / "a.txt", "a.txt", Notes()).startswith("Windows-125")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak(1)  # chardet loads its models
    assert peak(16) < 1.2 * peak(4)


@pytest.mark.parametrize("n_zeros", [1, 2, 9])
def test_padding_with_zeros_does_not_garble_utf_8(n_zeros, tmp_path):
    text = "Café" + "\0" * n_zeros + ENGLISH * 3
    assert read(tmp_path, text.encode())[0][0].columns == {"text": text}
