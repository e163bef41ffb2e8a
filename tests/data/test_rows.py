"""Files, columns and lengths."""

import json
import re

import pytest

from minitune import UserError
from minitune.config import DataConfig
from minitune.data.dataset import load_dataset
from minitune.data.encoder import Encoder
from tests.data.helpers import chat


def test_only_a_columns_name_is_replaced(reader, capsys):
    row = {"q": "{a}", "a": {"n": 7}, "my input": None, "id": 1}
    example = reader.one(row, prompt='{"q": "{q}"}{my input}', response=r"\boxed{} \boxed{{a}}", chat_template="none")
    assert reader.text(example) == r'{"q": "{a}"}\boxed{} \boxed{{"n": 7}}</s>'
    said = capsys.readouterr().err
    assert "rows.jsonl:1: columns not used: id." in said and "my input is null" in said


def test_settings_apply_even_when_a_row_has_a_shape_of_its_own(reader, capsys):
    example = reader.one(chat("a", "b") | {"q": "Q", "a": "A"}, prompt="{q}", response="{a}", system="Be {a}")
    assert (
        reader.text(example) == "<s><|turn|>system\nBe A<|end|>\n<|turn|>user\nQ<|end|>\n<|turn|>assistant\nA<|end|>\n"
    )
    assert "columns not used: messages" in capsys.readouterr().err


def test_data_system_replaces_a_rows_own_and_says_so(reader, capsys):
    examples = reader.read([chat("a", "b", system="old")] * 3, system="new")
    assert reader.text(examples[0]) == reader.text(reader.one(chat("a", "b", system="new")))
    assert "rows.jsonl:3 (3 in all): data.system replaces" in capsys.readouterr().err


def test_role_names(reader):
    odd = {"messages": [{"role": "Human", "content": "a"}, {"role": "gpt", "content": "b", "tool_calls": None}]}
    assert reader.text(reader.one(odd)) == reader.text(reader.one(chat("a", "b")))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'["a"]', "this line is JSON, but not an object"),
        (b'{"text": "\\ud83d"}', "a \\ud... escape is half of a character"),
        (b"[" * 100_000, "this record nests over 100 levels"),
        (b'{"q": "a"}', "cannot tell what to train on from the columns q"),
        (b'{"text": 5}', "`text` is 5, not text"),
        (b'{"text": " "}', "the text to learn is empty"),
        (b'{"messages": 5}', "`messages` is not a list"),
        (json.dumps(chat("a")).encode(), "this chat has no assistant turn"),
        (json.dumps(chat("a", "")).encode(), "message 2 is an empty answer"),
        (
            json.dumps(chat([{"type": "image_url"}], "b")).encode(),
            "this row has an image, which takes a model that sees",
        ),
        (b'{"prompt": "a", "completion": null}', "the answer is empty"),
        (b'{"prompt": null, "completion": "a"}', "`prompt` is null"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "message 1 has the role 'robot'"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "message 1 has a tool call with no name"),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "message 1 has the weight 0.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(reader, line, message):
    reader.path.write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(UserError, match=re.escape(f"rows.jsonl:3: {message}")):
        reader.read()


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "the file is empty"),
        ([{"question": "a", "b": "c"}], {"prompt": "{b} {questoin}", "response": "{b}"}, "Did you mean {question}?"),
        ([{"a": "b"}], {"prompt": "{a}", "response": "{output}"}, "data.response names no column"),
        (
            [{"a": "b"}] * 1000 + [{"a": "b", "c": "d"}],
            {"text": "{a}{c}"},
            "rows.jsonl:1: data.text has {c}, which is no column of this file's first rows",
        ),
        ([chat("a", "b")], {"chat_template": "none"}, "needs a chat template"),
        ([chat("a", "b")], {"chat_template": "zephyr"}, "data.chat_template: there is no file zephyr"),
        ([{"text": "a"}], {"system": "s"}, "data.system is set, but this row goes through no chat template"),
        ([{"text": "a"}], {"eval": "gone.jsonl"}, "data.eval: there is no file gone.jsonl"),
        ([{"text": "a"}], {"eval": 0.5}, "leaves none to train on"),
    ],
)
def test_settings_that_do_not_fit_the_file(reader, rows, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        reader.read(rows, **settings)


def test_long_examples_are_cut_dropped_or_refused_and_always_counted(reader, capsys):
    pairs = [("#" * 40, "#"), ("#" * 10, "#" * 20), ("#", "#")]
    rows, settings = [{"prompt": p, "response": r} for p, r in pairs], {"chat_template": "none", "max_length": 16}
    assert [reader.spans(e) for e in reader.read(rows, too_long="truncate", **settings)] == [["#" * 6], ["#</s>"]]
    said = capsys.readouterr().err
    assert "rows.jsonl:1: dropped, because the answer starts past" in said and "rows.jsonl:2: cut to" in said

    assert len(reader.read(rows, **settings)) == 1
    assert "rows.jsonl:2 (2 in all): dropped" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"rows.jsonl:1: this example has 31 tokens"):
        reader.read(rows[1:], too_long="error", **settings)
    with pytest.raises(UserError, match=r"rows.jsonl:1: the answer starts at token 41, past data.max_length \(16\)"):
        reader.read(rows[:1], **settings)


def test_a_token_past_the_embedding_is_caught_on_the_host(reader):
    reader.read([{"text": "<think>"}])
    vocab = reader.tokenizer.id_of("<think>")
    with pytest.raises(UserError, match="the token '<think>' has id"):
        config = DataConfig(str(reader.path))
        load_dataset(config, Encoder(config, reader.tokenizer, vocab=vocab), seed=0)


def test_a_fraction_is_split_off_by_the_seed(reader):
    reader.read([{"text": str(i)} for i in range(20)])
    splits = [reader.load(DataConfig(str(reader.path), 0.25), seed) for seed in (0, 0, 1)]
    held_out = [{example.source for example in split.eval} for split in splits]
    assert held_out[0] == held_out[1] != held_out[2] and len(held_out[0]) == 5
    assert len(held_out[0] | {example.source for example in splits[0].train}) == 20 and len(splits[0].train) == 15
