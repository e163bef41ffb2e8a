"""Rows that are tokens already."""

import pytest

from minitune import UserError
from tests.data.helpers import chat

IDS = [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("columns", "tokens", "supervised"),
    [
        ({}, IDS, [0, 1, 1, 1, 1]),
        ({"labels": [-100, -100, 7, -100, 9]}, IDS, [0, 0, 1, 0, 1]),
        ({"labels": IDS, "attention_mask": [1, 1, 1, 0, 0]}, [5, 6, 7], [0, 1, 1]),
        ({"labels": [-100, -100, -100, 8, 9], "attention_mask": [0, 1, 1, 1, 1]}, [6, 7, 8, 9], [0, 0, 1, 1]),
        ({"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [0, 1, 1, 0, 1]}, IDS, [0, 0, 1, 0, 1]),
        ({"labels": "[-100, -100, -100, 8, 9]", "position_ids": [0, 1, 2, 3, 4]}, IDS, [0, 0, 0, 1, 1]),
    ],
)
def test_the_columns_mean_what_they_do_in_transformers(reader, columns, tokens, supervised):
    example = reader.one({"input_ids": IDS} | columns)
    assert (example.tokens.tolist(), example.supervised.tolist()) == (tokens, supervised)


def test_they_mix_with_chats_and_obey_the_settings(reader):
    row = {"input_ids": IDS, "labels": [-100, 6, -100, 8, 9], "w": 2}
    rows = [chat("a", "b") | {"w": 1}, row, chat("c", "d") | {"input_ids": IDS, "w": 1}]
    first, second, third = reader.read(rows, weight="w", supervise="last_answer")
    assert (reader.spans(first), reader.spans(third)) == (["b<|end|>"], ["d<|end|>"])
    assert second.supervised.tolist() == [0, 0, 0, 1, 1] and second.columns == {"w": 2}
    assert reader.one(row, max_length=4).tokens.tolist() == [5, 6]
    assert reader.one(row, max_length=4, too_long="truncate").tokens.tolist() == [5, 6, 7, 8]


def test_from_parquet(reader):
    datasets = pytest.importorskip("datasets")
    reader.path = reader.path.with_suffix(".parquet")
    datasets.Dataset.from_list([{"input_ids": IDS, "labels": [-100, -100, 7, 8, 9]}]).to_parquet(reader.path)
    assert reader.read()[0].supervised.tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": [6, 7, 8, 9, -100]}, "not shifted"),
        ({"labels": [5, 6]}, "has the length 2"),
        ({"labels": 1}, "`labels` is not a list of whole numbers"),
        ({"labels": [-100] * 5}, "nothing to learn"),
        ({"input_ids": [1, 2**40]}, "this model's tokenizer has the ids 0 to"),
        ({"input_ids": [1, 2.5]}, "not a list of whole numbers"),
        ({"input_ids": []}, "nothing to learn"),
        ({"position_ids": [0, 1, 0, 1, 2]}, "packed together"),
        ({"attention_mask": [1, 1, 2, 2, 2]}, "other values than 0 and 1"),
    ],
)
def test_refusals(reader, columns, message):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{message}"):
        reader.one({"input_ids": IDS} | columns)
