"""Files as they are really saved give the examples of a clean one."""

import csv
import gzip
import io
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minitune import UserError
from minitune.data.files import csv_files, json_files, readers, text_files
from minitune.data.files.sources import DataFile
from minitune.data.notes import Notes
from tests.data.helpers import chat

ROWS = [
    {"prompt": 'Say "café", then; stop', "completion": "null"},
    {"prompt": "Two\nlines – and a\ttab", "completion": "007"},
    {"prompt": "NA", "completion": " x, " * 30},
]


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=ROWS, header=None, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header or list(rows[0]), *map(dict.values, rows)])
    return out.getvalue()


def parquet(rows=ROWS):
    pyarrow, out = pytest.importorskip("pyarrow"), io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


# name: (the file's ending, its text, words of the warning about what was guessed)
LAYOUTS = {
    "jsonl": (".jsonl", jsonl(), None),
    "blank lines": (".jsonl", "\n" + jsonl().replace("}\n", "}\n \n"), None),
    "files joined": (".jsonl", jsonl().replace("\n{", "\n\ufeff{"), None),
    "keys in another case": (".JSONL", jsonl().replace('"prompt"', '" Prompt"'), None),
    "an array": (".json", json.dumps(ROWS, ensure_ascii=False), None),
    "an indented array named jsonl": (".jsonl", json.dumps(ROWS, indent=2), None),
    "jsonl named json": (".json", jsonl(), None),
    "jsonl with no ending": ("", jsonl(), None),
    "jsonl named txt": (".txt", jsonl(), "read as JSON"),
    "indented objects": (".jsonl", "\n".join(json.dumps(row, indent=4) for row in ROWS), None),
    "a wrapped list": (".json", json.dumps({"version": 1, "data": ROWS}, indent=1), "its list `data`"),
    "csv": (".csv", table(), None),
    "all quoted": (".csv", table(quoting=csv.QUOTE_ALL), None),
    "semicolons": (".csv", table(delimiter=";"), "semicolons"),
    "sep line": (".csv", "sep=;\n" + table(delimiter=";"), None),
    "tsv": (".tsv", table(delimiter="\t"), None),
    "tsv named csv": (".csv", table(delimiter="\t"), "tabs"),
    "a title": (".csv", "My prompt, and more\nExported today,\n\n" + table(), "taken for the header"),
    "a title and semicolons": (".csv", 'The "data;\n' + table(delimiter=";"), "taken for the header"),
    "empty rows": (".csv", "\n,\n" + table().replace("null\n", "null\n,\n\n") + ",,\n", None),
    "stray spaces and case": (".csv", table(header=[" PROMPT", "Completion "]), None),
    "a trailing delimiter": (".csv", table([row | {"": ""} for row in ROWS]), None),
    "an index column": (".csv", table([{"": i} | row for i, row in enumerate(ROWS)]), "columns not used: column 1"),
    "spaces after commas": (".csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "'), "space after each"),
    "a repeated header": (".csv", table(ROWS[:1]) + table(ROWS[1:]), "header is repeated"),
}
SAVINGS = {
    "utf-8": (lambda text: text.encode(), None),
    "byte-order mark, CRLF": (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), None),
    "utf-16": (lambda text: text.replace("\n", "\r\n").encode("utf-16"), None),
    "utf-16, no mark": (lambda text: text.encode("utf-16-be"), "read as utf-16-be"),
    "windows-1252": (lambda text: text.replace("\ufeff", "").encode("cp1252"), "Windows-1252"),
    "gzip": (lambda text: gzip.compress(text.encode("utf-16")), None),
}


def read(reader, name, contents, **settings):
    reader.path = reader.path.with_name(name)
    reader.path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [(reader.text(example), reader.spans(example)) for example in reader.read(**settings)]


def expected(rows=ROWS):
    return [(row["prompt"] + row["completion"] + "</s>", [row["completion"] + "</s>"]) for row in rows]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_way_of_saving(reader, layout, saving, capsys):
    (ending, text, guess), (save, encoding_guess) = LAYOUTS[layout], SAVINGS[saving]
    assert read(reader, f"rows{ending}{'.gz' * (saving == 'gzip')}", save(text), chat_template="none") == expected()
    said = capsys.readouterr().err
    guesses = [words for words in (guess, encoding_guess) if words and not (words == "Windows-1252" and text.isascii())]
    assert all(words in said for words in guesses) and (guesses or "guess" not in said)


@pytest.mark.parametrize("zipped", [False, True])
def test_parquet(reader, zipped):
    contents = gzip.compress(parquet()) if zipped else parquet()
    assert read(reader, "rows.parquet" + ".gz" * zipped, contents, chat_template="none") == expected()
    with pytest.raises(UserError, match=r"rows\.parquet: cut off"):
        read(reader, "rows.parquet", parquet()[:-20])


def test_mapped_columns_find_their_header(reader):
    text = "Title\n" + table(header=["Q ", "the answer"], delimiter=";")
    assert read(reader, "a.csv", text, prompt="{q}", response="{The Answer}", chat_template="none") == expected()


def test_a_lone_row_with_a_list_is_not_taken_for_a_wrapper(reader):
    assert read(reader, "a.json", json.dumps({"text": "ab", "examples": [{"text": "x"}]})) == [("ab</s>", ["b</s>"])]


def test_many_kinds_of_bad_row_do_not_hide_a_cut(reader, capsys):
    rows = [*({f"odd {i}": 1} for i in range(99)), {"prompt": "a", "completion": "#" * 50}]
    read(reader, "a.jsonl", jsonl(rows), bad_rows="skip", max_length=20, too_long="truncate")
    said = capsys.readouterr().err
    assert "a.jsonl:100: cut to" in said and "(89 in all)" in said and len(said.splitlines()) < 20


def test_a_chat_in_a_cell(reader):
    turns = chat("a", "b", "c", "d")
    assert read(reader, "a.csv", table([{"messages": json.dumps(turns["messages"])}])) == read(
        reader, "a.jsonl", jsonl([turns])
    )


def test_a_tsv_whose_quotes_are_text(reader, capsys):
    assert read(reader, "a.tsv", 'text\n"Hi," she said\n"open\n') == [
        (t, [t[1:]]) for t in ('"Hi," she said</s>', '"open</s>')
    ]
    assert "read as ordinary text" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_rows_that_stray_quotes_merge_are_named(reader, name, delimiter, capsys):
    text = 'prompt→completion\nx→y\n"Open quote→a\nmiddle→b\nsize 5"→c\n'.replace("→", delimiter)
    assert len(read(reader, name, text)) == 2
    assert f"{name}:3-5: these lines are read as one row" in capsys.readouterr().err
    read(reader, name, table(delimiter=delimiter))
    assert "read as one row" not in capsys.readouterr().err


def test_a_space_after_most_commas(reader, capsys):
    text = "prompt, completion\na, b\nc,d\ne, f\n"
    assert [text for text, _ in read(reader, "a.csv", text, chat_template="none")] == ["ab</s>", "cd</s>", "ef</s>"]
    assert "a space after most delimiters" in capsys.readouterr().err

    # With no space in the header they may be meant.
    examples = read(reader, "a.csv", text.replace(", ", ",", 1), chat_template="none")
    assert [text for text, _ in examples] == ["a b</s>", "cd</s>", "e f</s>"]
    assert "a.csv:4 (2 in all): a cell starts with a space, which is kept" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "write"), [("a.csv", table), ("a.json", json.dumps)])
def test_very_long_cells(reader, name, write):
    rows = [{"prompt": "a", "completion": " one two" * 40_000}] * 2
    assert read(reader, name, write(rows), chat_template="none", max_length=10**6) == expected(rows)


CELLS = st.text(st.sampled_from(list('ab ,;\t"\n\\{}[]é中\u2028\x85')), min_size=1, max_size=8).filter(str.strip)
WRITERS = {
    "a.jsonl": jsonl,
    "a.json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "a.csv": table,
    "b.csv": lambda rows: table(rows, delimiter=";", lineterminator="\r\n"),
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
@given(
    st.lists(st.builds(lambda q, a: {"q": q, "a": a}, CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_whatever_is_written_is_read_back(name, tmp_path_factory, rows, encoding):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(WRITERS[name](rows).encode(encoding))
    records = list(readers.read_records(DataFile(name, "", lambda: path), {"q", "a"}, Notes()))
    assert [record.columns for record in records] == rows


def test_a_json_array_is_read_as_a_stream_with_true_line_numbers():
    rows = [{"text": "é" * (i % 97), "n": [1.5e10, True, None]} for i in range(5000)]
    file = io.StringIO(json.dumps(rows, indent=1))
    records = json_files.read_json_records(file, "a.json", set(), Notes())
    assert file.tell() < len(file.getvalue()) / 5
    assert [(record.line, record.columns) for record in records] == [(2 + 8 * i, row) for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", "", "a.jsonl:1: the file is empty"),
        ("a.csv", "text\n", "a.csv:1: the file is empty, or has only a header"),
        ("a.json", "[]", "a.json:1: the file is empty"),
        ("a.txt", " \n", "a.txt:1: the file is empty"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "a.parquet:1: this is a Git LFS pointer"),
        ("a.csv", b"PK\x03\x04\x14\x00", "a.csv:1: this is not text, but application/zip"),
        ("a.txt", bytes(range(256)), "a.txt:1: this is not text"),
        ("a.jsonl.gz", gzip.compress(jsonl().encode())[:-12], "this file is cut off"),
        ("a.jsonl", jsonl().encode("utf-16")[:-1], "this file is cut off"),
        ("a.jsonl", jsonl().encode() + b'{"text": "caf\xe9"}', "a.jsonl:4: this is not in the encoding of the rest"),
        ("a.txt", "é\n".encode() + b"caf\xe9", "a.txt:2: this is not in the encoding"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b', "a.json:3: not valid JSON (Unterminated string"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "a.json:3: expected , or ], and found '{'"),
        ("a.json", '[{"text": "a"},\n', "a.json:2: expected { or ], and the file ends"),
        ("a.json", '["a", "b"]', "one whole JSON array of objects"),
        ("a.json", '[["a", "b"]]', "a.json:1: this line is JSON, but not an object or a list of turns"),
        ("a.csv", 'text\nfine\n"open\nmore', "a.csv:3: a quote is not closed"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "a.csv:3: this row has 3 cells, and the header has 2"),
        ("a.csv", "prompt,completion\nc\n", "a.csv:2: this row has 1 cell,"),
        ("a.csv", "text,Text\na,b\n", "a.csv:1: two columns are called Text"),
        ("a.csv", "q;a\n1;2\n", "a.csv:2: cannot tell what to train on from the columns q, a"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "two columns could be text"),
        ("a.docx", "words", "its format cannot be told"),
        (
            "a.jsonl",
            '{"text": "a", "x": ' + "[" * 150 + "]" * 150 + "}",
            "a.jsonl:1: this record nests over 100 levels",
        ),
        ("a.json", '[{"x": ' + "[" * 10**5, "a.json:1: this record nests over 100 levels"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_is_broken_or_ambiguous_is_refused(reader, name, contents, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(reader, name, contents)


@pytest.mark.parametrize(
    ("name", "contents"), [("a.jsonl", '\n{"text": "%s"}'), ("a.json", '[\n{"text": "%s"}]'), ("a.csv", 'text\n"%s"')]
)
def test_a_record_past_the_limit_is_refused(reader, name, contents, monkeypatch):
    for module in (text_files, json_files, csv_files):
        monkeypatch.setattr(module, "MAX_RECORD", 1000)
    with pytest.raises(UserError, match=f"{name}:2: this record has over"):
        read(reader, name, contents % (("x\n" if name == "a.csv" else "x") * 200_000))


def test_bad_rows_can_be_skipped_and_are_counted(reader, capsys):
    text = jsonl() + '{"text": "cut\n' + jsonl([chat("no answer"), {"other": 1}, chat("nor here")])
    with pytest.raises(UserError, match=r"a\.jsonl:4: .*data\.bad_rows=skip"):
        read(reader, "a.jsonl", text)
    assert len(read(reader, "a.jsonl", text, bad_rows="skip")) == 3
    said = capsys.readouterr().err
    assert "bad rows: 4 of 7 skipped" in said and "a.jsonl:7 (2 in all): skipped: this chat has no assistant" in said
    with pytest.raises(UserError, match=r"a\.jsonl:1: .* No example of data.train is left"):
        read(reader, "a.jsonl", '{"other": 1}', bad_rows="skip")


@pytest.mark.parametrize("part", [50, 2**18])
@pytest.mark.parametrize(("bos", "max_length"), [(False, 16), (True, 16), (True, 2)])
def test_long_plain_text_is_split_into_windows_and_none_is_lost(reader, part, bos, max_length, monkeypatch):
    monkeypatch.setattr(readers, "TEXT_PART", part)
    reader.tokenizer.adds_bos, text = bos, "".join(f"Paris is number {i}.\n\n  and two " for i in range(20))
    reader.path = reader.path.with_name("book.txt")
    reader.path.write_text(text)
    windows, tokenizer = reader.read(max_length=max_length), reader.tokenizer
    whole = [tokenizer.bos] * bos + tokenizer.encode(text) + [tokenizer.eos]
    pairs = [(w.tokens[i - 1], w.tokens[i]) for w in windows for i in w.supervised.nonzero()[0]]
    assert pairs == list(pairwise(whole)) and max(map(len, windows)) == max_length
    assert all((window.tokens[0] == tokenizer.bos) == bos for window in windows[: 1 if max_length == 2 else None])


@pytest.mark.parametrize(
    "ending", ["Total,10", "TOTAL:,", 'Grand Total,"$1,200.50"', "Summe,=SUMME(B2:B3)", ",\nSum,10\nAverage,5.0\n,"]
)
def test_a_spreadsheets_totals_are_no_examples(reader, ending, capsys):
    text = f"prompt,completion\nTotal,4\nCount,six\n3+3,6\n{ending}\n"
    found = read(reader, "a.csv", text, chat_template="none")
    assert [text for text, _ in found] == ["Total4</s>", "Countsix</s>", "3+36</s>"]
    assert "taken for the spreadsheet's total" in capsys.readouterr().err
