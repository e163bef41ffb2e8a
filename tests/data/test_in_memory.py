"""Rows in memory give the examples of a file that holds them."""

import hashlib
import json
import re
import tracemalloc
from datetime import date, datetime
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch

from minitune import UserError
from minitune.data.files.in_memory import is_written_rows, write_rows
from tests.data.helpers import chat

ROWS = [chat("Où ?", "Ici\u2028et là"), {"prompt": "2+2=", "completion": "4"}, {"text": "one\r\ntwo"}]


def rows_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_the_file_is_named_by_its_contents(tmp_path):
    path = write_rows(ROWS, "data", tmp_path / "new")
    assert path.name == f"data-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.rows.jsonl"
    assert rows_in(path) == ROWS
    assert write_rows((MappingProxyType(row) for row in ROWS), "data", path.parent) == path
    assert list(path.parent.iterdir()) == [path]
    assert is_written_rows(str(path)) and is_written_rows(str(write_rows(ROWS, "eval_data", tmp_path)))
    assert not any(map(is_written_rows, ["data.rows.jsonl", "my-" + path.name, f"{path}.gz", ""]))


def test_examples_are_those_of_a_file_and_are_named_by_the_label(reader, tmp_path):
    from_file = [example.tokens.tolist() for example in reader.read(ROWS)]
    reader.path = write_rows(ROWS, "eval_data", tmp_path / "a")
    examples = reader.read()
    assert [example.tokens.tolist() for example in examples] == from_file
    assert [example.source for example in examples] == ["eval_data:1", "eval_data:2", "eval_data:3"]
    reader.path = write_rows(ROWS, "eval_data", tmp_path / "b")
    assert reader.read().folder == examples.folder


def test_a_bad_row_is_named_by_its_number(reader, tmp_path):
    reader.path = write_rows([*ROWS[:2], chat("no answer")], "data", tmp_path)
    with pytest.raises(UserError, match=r"^data:3: this chat has no assistant turn"):
        reader.read()
    reader.path = write_rows([{}, *ROWS], "data", tmp_path)
    assert [example.source for example in reader.read(bad_rows="skip")] == ["data:2", "data:3", "data:4"]


def test_numpy_tensors_and_dates_become_plain_values(tmp_path):
    cells = [
        (np.float32(0.5), 0.5),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.array([[1, 2]]), [[1, 2]]),
        (np.array([{"n": np.int8(1)}], dtype=object), [{"n": 1}]),
        (torch.tensor(0.25, dtype=torch.bfloat16), 0.25),
        (torch.ones(2, requires_grad=True), [1.0, 1.0]),
        (date(2024, 1, 2), "2024-01-02"),
        (datetime(2024, 1, 2, 3, 4), "2024-01-02 03:04:00"),
        (np.datetime64("2024-01-02T03:04", "ns"), "2024-01-02 03:04:00"),
    ]
    path = write_rows([{"x": given} for given, _ in cells], "data", tmp_path)
    assert path.read_text().splitlines() == [json.dumps({"x": plain}) for _, plain in cells]


def test_the_empty_cells_of_pandas_are_null(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"text": ["a", None], "n": pd.array([1, None]), "day": pd.to_datetime(["2024-01-02", None])})
    rows = [*frame.to_dict("records"), {"nested": [pd.NA, np.float32("nan"), np.array([np.nan]), np.datetime64("NaT")]}]
    assert rows_in(write_rows(rows, "data", tmp_path)) == [
        {"text": "a", "n": 1, "day": "2024-01-02 00:00:00"},
        {"text": None, "n": None, "day": None},
        {"nested": [None, None, [None], None]},
    ]


def test_a_bare_list_of_turns_is_a_chat(tmp_path):
    assert rows_in(write_rows([ROWS[0]["messages"]], "data", tmp_path)) == ROWS[:1]


def test_nulls_that_a_schema_added_are_dropped_and_others_are_kept(tmp_path):
    class Dataset(list):
        features = MappingProxyType({"call": None, "input": None})

    rows = [{"call": {"a": 1, "b": None}, "input": None}]
    assert rows_in(write_rows(Dataset(rows), "data", tmp_path)) == [{"call": {"a": 1}, "input": None}]
    assert rows_in(write_rows(rows, "data", tmp_path)) == rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "data:1: there are no rows"),
        ("a.jsonl", "data:1: this is a text or a path, not rows"),
        (Path("a.jsonl"), "data:1: this is a text or a path, not rows"),
        ({"text": ["a", "b"]}, "data:1: this is one dict, not rows"),
        (type("DatasetDict", (dict,), {})(train=ROWS), "data:1: this is a DatasetDict"),
        (type("DataFrame", (list,), {})(["text"]), "data:1: this is a DataFrame"),
        (rows_in, "data:1: this is of type function"),
        ([*ROWS, "text"], "data:4: this row is of type str, not a dict"),
        ([*ROWS, {"text": "a", "image": b"\x89PNG"}], "data:4: `image` holds what JSON cannot (a value of type bytes)"),
        ([{"tags": [{1, 2}]}], "data:1: `tags` holds what JSON cannot (a value of type set)"),
        ([{"input": float("inf")}], "data:1: `input` holds what JSON cannot"),
        ([{"text": "\ud83d"}], "data:1: `text` holds what JSON cannot"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_is_not_rows_is_refused_and_leaves_no_file(rows, message, tmp_path):
    with pytest.raises(UserError, match="^" + re.escape(message)):
        write_rows(rows, "data", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_rows_are_streamed(tmp_path):
    tracemalloc.start()
    path = write_rows(({"text": f"{i}" * 2000} for i in range(2000)), "data", tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 20
