"""`data.weight`, and the columns that an objective asks for."""

import hashlib
import json
import re
import struct
from decimal import Decimal

import pytest

from minitune import UserError
from minitune.config import DataConfig
from minitune.data.dataset import load_held_out
from minitune.data.encoder import Encoder
from minitune.data.preview import preview
from minitune.data.prompts import Prompts
from tests.data.test_files import parquet
from tests.support.jobs import write_jsonl


def weighted(*weights):
    return [{"text": f"row {i}", "w": weight} for i, weight in enumerate(weights)]


def load(reader, rows=None, columns=(), **settings):
    if rows is not None:
        write_jsonl(reader.path, rows)
    return reader.load(DataConfig(str(reader.path), **settings), columns=columns)


def held_out(reader, columns=(), **settings):
    config = DataConfig(str(reader.path), **settings)
    return load_held_out(config, Encoder(config, reader.tokenizer), 0, columns=columns)


def test_each_name_gives_its_rows_number_as_it_was_asked_for(reader, capsys):
    rows = [{"text": "a", " My  Score": -0.1, "w": 2, "id": 7}, {"text": "b", "my score": True, "W": "1e-3"}]
    train = load(reader, rows, ["MY score"], weight="w").train
    assert [example.columns for example in train] == [{"MY score": -0.1, "w": 2.0}, {"MY score": 1.0, "w": 0.001}]
    assert all(type(number) is float for example in train for number in example.columns.values())
    assert re.findall("columns not used: .*", capsys.readouterr().err) == ["columns not used: id."]
    assert load(reader, weight="{w}").train[0].columns == {"{w}": 2.0}
    assert load(reader).train[0].columns == {}


def test_a_csvs_cells_are_read_as_numbers(reader):
    reader.path = reader.path.with_name("rows.csv")
    reader.path.write_text("text;w\na;0.5\nb; 3 \nc;TRUE\nd;false\ne;.25\nf;+1E2\ng;007\n")
    assert [example.columns["w"] for example in load(reader, weight="w").train] == [0.5, 3, 1, 0, 0.25, 100, 7]


def test_parquets_decimals_are_read_as_numbers(reader):
    reader.path = reader.path.with_name("rows.parquet")
    reader.path.write_bytes(parquet(weighted(Decimal("0.25"))))
    assert load(reader, weight="w").train[0].columns == {"w": 0.25}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({}, "`weight` is missing, and data.weight needs a number. Add it, or remove the row. (data"),
        ({"wieght": 1}, "`weight` is missing, and data.weight needs a number. Add it, or remove the row. Did you mean"),
        ({"weight": None}, "`weight` is null"),
        ({"weight": " "}, "`weight` is empty"),
        ({"weight": "high"}, "`weight` is 'high', and data.weight needs a number"),
        ({"weight": "1_5"}, "`weight` is '1_5', and data.weight needs a number"),
        ({"weight": "nan"}, "`weight` is 'nan', and data.weight needs a number"),
        ({"weight": [1]}, "`weight` is [1], and data.weight needs a number"),
        ({"weight": "1,5"}, "`weight` is '1,5', and its comma could mark decimals or thousands"),
        ({"weight": float("nan")}, "`weight` is null"),
        ({"weight": float("inf")}, "`weight` is Infinity, which is not finite"),
        ({"weight": "1e39"}, "`weight` is '1e39', which is not finite in fp32"),
        ({"weight": 10**400}, "`weight` is 1000"),
        ({"weight": -1}, "`weight` is -1, and data.weight cannot be negative"),
        ({"Weight": 1, "WEIGHT": 2}, "two columns could be weight"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_number_is_a_bad_row(reader, cells, message, capsys):
    rows = [{"text": "a", "weight": 3}, {"text": "b"} | cells]
    with pytest.raises(UserError, match=re.escape(f"rows.jsonl:2: {message}")):
        load(reader, rows, weight="weight")
    assert [example.columns for example in load(reader, weight="weight", bad_rows="skip").train] == [{"weight": 3}]
    assert "bad rows: 1 of 2 skipped" in capsys.readouterr().err


@pytest.mark.parametrize("bad_rows", ["error", "skip"])
def test_a_column_that_the_file_lacks_is_no_bad_row(reader, bad_rows):
    rows = [{"text": "a", "Score": 1}]
    with pytest.raises(UserError, match=r"rows.jsonl:1: data.weight needs the column `scor`.*Did you mean Score\?$"):
        load(reader, rows, weight="scor", bad_rows=bad_rows)
    with pytest.raises(UserError, match=r"the objective needs the column `w`.*Choose from: text, Score\.$"):
        load(reader, rows, ["w"], bad_rows=bad_rows)


def test_weights_that_are_all_zero_are_refused(reader, tmp_path):
    assert len(load(reader, weighted(0, 0), ["w"]).train) == 2  # only data.weight is a weight
    with pytest.raises(UserError, match="`w` is 0 in every training example"):
        load(reader, weighted(0, 1e-60), weight="w")
    with pytest.raises(UserError, match="`w` is 0 in every held-out example"):
        load(reader, weighted(0, 1), weight="w", eval=str(write_jsonl(tmp_path / "eval.jsonl", weighted(0))))


def test_a_held_out_file_may_lack_the_weight_but_not_an_objectives_column(reader, tmp_path, capsys):
    path = write_jsonl(tmp_path / "eval.jsonl", [{"text": "z"}])
    assert [e.columns for e in load(reader, weighted(2), weight="w", eval=str(path)).eval] == [{"w": 1.0}]
    assert "eval.jsonl: it has no column `w` (data.weight), so each example has the weight 1" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"eval\.jsonl:1: .* needs the column `w`"):
        load(reader, columns=["w"], weight="w", eval=str(path))
    with pytest.raises(UserError, match=r"eval\.jsonl:1: data.weight needs the column `w`"):  # not from the cache
        reader.load(DataConfig(str(path), weight="w"))

    write_jsonl(path, [{"text": "z"}] * 1000 + weighted(5))
    with pytest.raises(UserError, match=r"eval\.jsonl:1001: `w` \(data.weight\) is a column only from here on"):
        load(reader, weight="w", eval=str(path))


def test_numbers_stay_with_their_row_through_cuts_windows_and_the_split(reader):
    rows = [{"text": "#" * 30}, {"prompt": "#", "completion": "#" * 30}, {"prompt": "#" * 30, "completion": "#"}] * 100
    rows = [row | {"w": line, "minus": -line} for line, row in enumerate(rows, start=1)]
    data = load(reader, rows, ["minus"], weight="w", eval=0.3, max_length=16, too_long="truncate", chat_template="none")
    examples = [*data.train, *data.eval]
    assert len(examples) == 300  # two windows, one cut example and none, a hundred times
    for example in examples:
        line = int(example.source.rpartition(":")[2])
        assert example.columns == {"w": line, "minus": -line}


def test_hashes_have_the_numbers_only_if_there_are_any(reader):
    plain = load(reader, weighted(1))
    (example,) = plain.train
    pairs = zip(example.tokens.tolist(), example.supervised.tolist(), strict=True)
    flagged = [token + 2**31 * is_target for token, is_target in pairs]
    digest = hashlib.blake2b(struct.pack(f"<{len(flagged)}I", *flagged), digest_size=8).digest()
    assert plain.hashes == {"train": hashlib.sha256(digest[::-1]).hexdigest(), "eval": ""}
    assert load(reader, weighted(2)).hashes == plain.hashes

    one, two, as_text = (load(reader, weighted(weight), weight="w").hashes["train"] for weight in (1, 2, "2.0"))
    assert len({plain.hashes["train"], one, two}) == 3 and as_text == two
    rows = [{"text": "a", "x": 1, "y": 2}]
    assert load(reader, rows, ["x", "y"]).hashes == load(reader, rows, ["y", "x"]).hashes


def test_scoring_finds_trainings_split_though_rows_were_skipped_for_their_numbers(reader):
    rows = [row | {"x": 1} for row in weighted(*range(1, 41))]
    rows[3]["w"], rows[20]["x"] = "?", None
    settings = {"weight": "w", "eval": 0.25, "bad_rows": "skip"}
    in_training = [example.source for example in load(reader, rows, ["x"], **settings).eval]
    again = held_out(reader, ["x"], **settings)
    assert [example.source for example in again] == in_training
    assert [example.source for example in held_out(reader, eval=0.25)] != in_training


@pytest.mark.parametrize("bad_rows", ["error", "skip"])
def test_scoring_needs_no_columns(reader, bad_rows):
    write_jsonl(reader.path, [{"text": "a"}, {"text": "b", "w": "?"}])
    for setting, count in [(None, 2), (str(reader.path), 2), (0.5, 1)]:
        examples = held_out(reader, ["x"], weight="w", eval=setting, bad_rows=bad_rows)
        assert [example.columns for example in examples] == [{}] * count


def test_numeric_columns_are_nothing_to_prompts(reader, tmp_path):
    assert load(reader, weighted(2), weight="w").train.about["prompts"]["columns"] == ["text"]
    settings = {"prompt": "{q}", "response": "{a}", "weight": "w"}
    examples = load(reader, [{"q": "Q", "a": "A", "w": 1}], **settings).train
    prompt_format = examples.about["prompts"]
    assert prompt_format["columns"] == ["a", "q"]
    prompts = Prompts(DataConfig("", **settings), Encoder(DataConfig(""), reader.tokenizer), prompt_format)
    path = write_jsonl(tmp_path / "prompts.jsonl", [{"q": "Why?"}])
    ((asked, _),) = prompts.of_file(str(path))
    assert (asked.source, asked.prompt_text, asked.tokens) == (f"{path}:1", "Why?", prompts.encode("Why?"))


def test_preview_shows_the_numbers(reader, capsys):
    train = load(reader, weighted(0.5), weight="w").train
    preview(train, reader.tokenizer, None, as_json=True)
    assert json.loads(capsys.readouterr().out)["columns"] == {"w": 0.5}
    preview(train, reader.tokenizer, None, as_json=False)
    assert " supervised, w = 0.5\n" in capsys.readouterr().out
