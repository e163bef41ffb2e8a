"""Tables as pandas, `datasets` and pyarrow write them give the rows that went in."""

import io
import json
import re
from datetime import date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from minitune import UserError
from minitune.data.files.in_memory import write_rows
from minitune.data.files.readers import read_records
from minitune.data.files.sources import DataFile
from minitune.data.notes import Notes
from tests.data.helpers import chat
from tests.data.test_files import ROWS, expected, jsonl, read

pd = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")

USABLE = {"prompt", "completion", "messages", "tools", "text", "input"}
CHATS = [chat("a", "b"), chat("c", "d", "e", "f")]
TURNS = CHATS[0]["messages"]
TOKENS = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "attention_mask": [1, 1, 1]}]
LAYOUTS = {
    "columns": lambda rows: pd.DataFrame(rows).to_json(),
    "shuffled labels": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)).to_json(indent=2),
    "index": lambda rows: pd.DataFrame(rows).to_json(orient="index"),
    "named index": lambda rows: pd.DataFrame(rows).rename(index="id{}".format).to_json(orient="index"),
    "split": lambda rows: pd.DataFrame(rows).to_json(orient="split"),
    "table": lambda rows: pd.DataFrame(rows).to_json(orient="table", index=False),
    "to_dict": lambda rows: json.dumps(pd.DataFrame(rows).to_dict("list")),
    "wrapped columns": lambda rows: json.dumps({"data": pd.DataFrame(rows).to_dict("list")}),
}


def rows_of(path, contents=None, usable=USABLE):
    if contents is not None:
        path.write_text(contents)
    records = read_records(DataFile(path.name, "", lambda: path), usable, Notes())
    return [record.problem or record.columns for record in records]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_in_json_is_its_rows(layout, tmp_path):
    for rows in (ROWS, ROWS[:1], CHATS, TOKENS, [{"prompt": "a", "completion": {"x": 1}, "id": 7}] * 2):
        assert rows_of(tmp_path / "a.json", LAYOUTS[layout](rows), USABLE | {"input_ids"}) == rows


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_in_json_with_a_mapping(reader, layout, capsys):
    text = LAYOUTS[layout]([{"Q": row["prompt"], "A": row["completion"]} for row in ROWS])
    assert read(reader, "a.json", text, prompt="{q}", response="{a}", chat_template="none") == expected()
    assert "the rows are taken from its" in capsys.readouterr().err


def test_columns_with_named_labels_or_with_other_keys_beside_them(tmp_path):
    named = pd.DataFrame(ROWS).rename(index="id{}".format).to_json()
    assert rows_of(tmp_path / "a.json", named) == ROWS
    uneven = json.dumps({"prompt": {"0": "a", "total": "b"}, "completion": {"0": "c"}})
    assert rows_of(tmp_path / "a.json", uneven) == [{"prompt": "a", "completion": "c"}, {"prompt": "b"}]
    splits = json.dumps({"train": {"text": ["a"]}, "test": {"text": ["b"]}})
    assert rows_of(tmp_path / "a.json", splits) == [{"text": "a"}]
    versioned = json.dumps({"version": 2} | datasets.Dataset.from_list(ROWS).to_dict())
    assert rows_of(tmp_path / "a.json", versioned) == ROWS


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"prompt": TURNS[0], "completion": TURNS[1]},
        {"prompt": "a", "completion": {"0": "b", "1": "c"}},
        {"prompt": "a", "completion": ["b", "c"]},
        {"prompt": {"city": "a"}, "completion": {"city": "b"}},
        {"messages": TURNS, "tags": ["x", "y"]},
        {"messages": TURNS, "tools": ["{}", "{}"]},
        TOKENS[0],
    ],
)
def test_one_row_stays_one_row(row, tmp_path):
    assert rows_of(tmp_path / "a.json", json.dumps(row)) == [row]


def test_lists_in_an_array_or_in_several_rows_are_no_columns(tmp_path):
    row = {"prompt": ["a", "b"], "completion": ["c", "d"]}
    assert rows_of(tmp_path / "a.json", json.dumps([row])) == [row]
    assert rows_of(tmp_path / "a.json", jsonl([row, row])) == [row, row]


@pytest.mark.parametrize(
    ("whole", "message"),
    [
        ({"prompt": ["a", "b"], "completion": ["c"]}, "lengths differ: `prompt` has 2, `completion` has 1"),
        ({"columns": ["text"], "data": [["a"], ["b", "c"]]}, "row 2 has 2 cells, and `columns` names 1"),
        ({"columns": ["text", "text"], "data": [["a", "b"]]}, "have the same name"),
        ({"q": {"0": "a"}, "a": {"0": "b"}}, "from the columns q, a"),
        ({"train": {"text": ["a"]}, "data": {"text": ["b"]}}, "from the columns train, data"),
        ([["a", "b"]], 'In pandas, use orient="records"'),
    ],
)
def test_a_table_that_is_broken_or_unclear_is_refused(reader, whole, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(reader, "a.json", json.dumps(whole))


@pytest.mark.parametrize(
    "write",
    [
        jsonl,
        json.dumps,
        lambda chats: json.dumps(chats, indent=1),
        lambda chats: json.dumps({"data": chats}),
        lambda chats: "\n".join(json.dumps(turns, indent=1) for turns in chats),
    ],
)
def test_a_bare_list_of_turns_is_a_chat(write, tmp_path):
    for chats in (CHATS, CHATS[:1]):
        assert rows_of(tmp_path / "a.jsonl", write([row["messages"] for row in chats])) == chats


def test_bare_lists_among_other_lines(tmp_path):
    assert rows_of(tmp_path / "a.jsonl", jsonl([CHATS[1], TURNS])) == CHATS[::-1]
    assert rows_of(tmp_path / "a.jsonl", jsonl([TURNS, CHATS[1]])) == CHATS
    first, broken, last = rows_of(tmp_path / "a.jsonl", jsonl([TURNS]) + '[{"role\n' + jsonl([TURNS]))
    assert first == last == CHATS[0] and "not valid JSON" in broken


def test_rows_that_look_like_turns_stay_rows(tmp_path):
    assert rows_of(tmp_path / "a.json", json.dumps(TURNS), {"content"}) == TURNS
    mails = [{"from": "Ann", "text": "Hi"}, {"from": "Bo", "text": "Bye"}]
    assert rows_of(tmp_path / "a.json", json.dumps(mails)) == mails
    assert rows_of(tmp_path / "a.json", jsonl([mails, mails])) == mails * 2


def test_nan_is_null(tmp_path):
    rows = [{"text": "NaN", "input": 1.5, "x": float("nan")}, {"text": "b", "input": float("nan"), "x": 2.0}]
    right = [rows[0] | {"x": None}, rows[1] | {"input": None}]
    assert rows_of(tmp_path / "a.jsonl", jsonl(rows)) == right
    assert rows_of(tmp_path / "a.json", json.dumps({"data": rows})) == right
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == right


def test_an_empty_input_adds_nothing_to_the_prompt(reader):
    row = {"instruction": "Add", "output": "4"}
    assert reader.text(reader.one(row | {"input": float("nan")})) == reader.text(reader.one(row))


def test_json_columns_as_datasets_writes_them(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"limit": None, "n": 1}}]}
    rows = [
        {"messages": [TURNS[0], call], "completion": "a", "meta": {"deep": [{"x": 1}, "y"]}},
        {"messages": TURNS, "completion": {"b": None}, "meta": {"deep": []}},
    ]
    json_type = datasets.Json()
    features = {
        "messages": datasets.List(json_type),
        "completion": json_type,
        "meta": {"deep": datasets.List(json_type)},
    }
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert rows_of(tmp_path / "a.parquet") == rows
    assert rows_of(next(tmp_path.glob("saved/*.arrow"))) == rows
    assert rows_of(write_rows(dataset, "data", tmp_path)) == rows


def test_a_cell_that_cannot_be_decoded_is_a_bad_row_only_if_it_is_used(tmp_path):
    table = pa.table({"text": pa.array(['"a"', "{", "[" * 200 + "]" * 200], pa.json_()), "image": [b"\x89PNG"] * 3})
    parquet.write_table(table, tmp_path / "a.parquet")
    good, broken, deep = rows_of(tmp_path / "a.parquet")
    assert good["text"] == "a" and "`text` is neither text nor valid JSON" in broken and "nests over 100" in deep


@pytest.mark.parametrize(
    ("cell", "plain"),
    [
        (date(2024, 1, 2), "2024-01-02"),
        (datetime(2024, 1, 2, 3, 4), "2024-01-02 03:04:00"),
        (time(3, 4), "03:04:00"),
        (Decimal("19.90"), "19.90"),
        (Decimal("0.00000000"), "0.00000000"),
    ],
)
def test_dates_and_decimals_are_plain_text_in_parquet_as_in_memory(cell, plain, tmp_path):
    rows = [{"text": cell, "nested": {"list": [cell]}}]
    right = [{"text": plain, "nested": {"list": [plain]}}]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == right
    assert rows_of(write_rows(rows, "data", tmp_path)) == right


def test_maps_binary_text_and_categories(tmp_path):
    arguments = pa.array([[("part", "bolt")]], pa.map_(pa.string(), pa.string()))
    table = pa.table({"input": arguments, "text": ["é".encode()], "prompt": pa.array(["a"]).dictionary_encode()})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == [{"input": {"part": "bolt"}, "text": "é", "prompt": "a"}]


@pytest.mark.parametrize("rows", [CHATS * 200, TOKENS])
def test_arrow_in_both_layouts_and_parquet(rows, tmp_path):
    table, stream = pa.Table.from_pylist(rows), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    (tmp_path / "stream.arrow").write_bytes(stream.getvalue())
    feather.write_feather(table, tmp_path / "file.arrow")
    parquet.write_table(table, tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert rows_of(path) == rows
        path.write_bytes(path.read_bytes()[:-30])
        with pytest.raises(UserError, match="cut off or damaged"):
            rows_of(path)
