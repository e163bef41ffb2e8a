"""What the model is asked for each held-out row, and how its answer is read."""

import json

import pytest

from minitune import UserError
from minitune.config import DataConfig
from minitune.data.dataset import load_dataset
from minitune.data.encoder import Encoder
from minitune.data.questions import find_questions
from minitune.scorers.judge import Judge
from minitune.scorers.scorer import find_scorers
from tests.data.families import OWN
from tests.data.helpers import Reader, chat
from tests.data.templates import SMALL, TOOLS, Writer, answer, call, reply, source_of, user
from tests.support.jobs import write_jsonl

WITH_TOOLS = ["plain", "channels", "thoughts", "parts", "llama-3.1", "qwen2.5", "qwen3", "qwq", "hermes-3-tool-use"]
WITH_TOOLS += ["mistral-nemo", "ministral-3-reasoning", "qwen3.5-think", "gemma-4-31b", "gpt-oss"]


def questions_of(tokenizer, path, **settings):
    config = DataConfig(str(path), **{"eval": str(path)} | settings)
    encoder = Encoder(config, tokenizer)
    data = load_dataset(config, encoder, seed=0, with_rows=True)
    return find_questions(data.eval, encoder), data.eval, encoder


@pytest.fixture
def ask(tiny, tmp_path):
    tokenizer = Reader(tiny, tmp_path).tokenizer
    return lambda rows, **settings: questions_of(tokenizer, write_jsonl(tmp_path / "r.jsonl", rows), **settings)[:2]


def test_every_supervised_turn_of_a_chat_is_a_question(ask):
    row = chat("Q1", "A1", "Q2", "A2", "Q3", "A3", system="Be brief.") | {"id": 7}
    row["messages"][4]["weight"] = 0
    (first, last), (example,) = ask([row])
    assert [(one.expected, one.prompt_text, one.columns["id"]) for one in (first, last)] == [
        ("A1", "Q1", 7),
        ("A3", "Q3", 7),
    ]
    assert last.source.endswith("r.jsonl:1 (answer 2)") and len(last.prompt) == 6
    for one in (first, last):
        n = len(one.tokens)
        assert one.tokens == example.tokens[:n].tolist() and example.supervised[n - 1 : n + 1].tolist() == [False, True]

    assert [one.expected for one in ask([row], supervise="last_answer")[0]] == ["A3"]
    assert [one.expected for one in ask([row], supervise="all")[0]] == ["A1", "A3"]
    assert [one.expected for one in ask([row], max_length=len(first.tokens) + 5)[0]] == ["A1"]


@pytest.mark.parametrize("spelling", ["jsonl", "json on one line", "csv"])
def test_a_held_out_fraction_finds_its_own_rows_past_those_that_were_skipped(tiny, tmp_path, spelling):
    rows = [{"q": f"Q{i}", "a": f"A{i}" if i % 4 else "", "id": str(i)} for i in range(30)]
    path = tmp_path / f"rows.{spelling.split()[0]}"
    texts = {"json on one line": json.dumps(rows), "jsonl": "\n".join(map(json.dumps, rows))}
    path.write_text(texts.get(spelling) or "q,a,id\n" + "".join(",".join(row.values()) + "\n" for row in rows))
    tokenizer = Reader(tiny, tmp_path).tokenizer
    questions, examples, _ = questions_of(tokenizer, path, eval=0.3, prompt="{q}", response="{a}", bad_rows="skip")
    assert len(questions) == 7
    for question, example in zip(questions, examples, strict=True):
        assert question.columns == rows[n := int(question.expected[1:])] | ({"id": n} if spelling == "csv" else {})
        assert tokenizer.decode(example.tokens[example.supervised].tolist()) == f"{question.expected}<|end|>"


@pytest.mark.parametrize("expected", ["the end", "7"])
def test_with_no_template_the_prompt_ends_where_it_did_in_training(ask, expected):
    (question,), (example,) = ask([{"prompt": "Answer: ", "completion": expected}], chat_template="none")
    assert question.tokens == example.tokens[: example.supervised.argmax()].tolist()
    assert (question.prompt, question.expected) == ("Answer: ", expected)


def test_rows_of_tokens_have_questions_too(ask):
    texts, (example,) = ask([chat("Q1", "A1", "Q2", "A2")])
    labels = [
        int(token) if is_target else -100 for token, is_target in zip(example.tokens, example.supervised, strict=True)
    ]
    found, _ = ask([{"input_ids": example.tokens.tolist(), "labels": labels}])
    assert [(one.tokens, one.expected) for one in found] == [(one.tokens, one.expected) for one in texts]


def test_plain_text_has_nothing_to_ask(ask, capsys):
    with pytest.raises(UserError, match=r"no held-out row"):
        ask([{"text": "Once upon a time."}])
    assert len(ask([{"text": "Once upon a time."}, chat("Q", "A")])[0]) == 1
    assert "leaves out 1 example" in capsys.readouterr().err


def judge_for(name, messages, tmp_path, scorers, **row):
    tokenizer = Writer(tmp_path, OWN.get(name) or source_of(name)).tokenizer
    questions, examples, encoder = questions_of(
        tokenizer, write_jsonl(tmp_path / "r.jsonl", [{"messages": messages} | row])
    )
    stops = [tokenizer.id_of(token) for token in encoder.template.stop_tokens]
    return Judge(questions, find_scorers("", scorers, {}), encoder, stops), examples[0]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_what_training_teaches_gets_full_marks_under_every_template(name, tmp_path):
    """Reasoning comes first wherever the template has it, and the answer is read from behind that."""
    has_calls = name not in ("llama-3.1", "mistral-nemo", "hermes-3-tool-use", "qwen2.5", "plain")
    scorers = ["tool_call", "exact_match"]
    for messages, scorer in (
        ([call(1, "R" * has_calls)], "tool_call"),
        ([call(1), reply(1), answer("3", "R")], "exact_match"),
    ):
        judge, example = judge_for(name, [user("Q"), *messages], tmp_path, scorers, tools=TOOLS)
        start = len(example) - example.supervised[::-1].argmax()
        end = start
        while example.supervised[start - 1]:
            start -= 1
        taught = example.tokens[start:end].tolist()
        *_, last = judge.judge([taught] * len(judge.questions))
        assert last.scores[scorer] == 1 and last.stopped, last
        assert judge.judge([taught[: len(taught) // 2]] * len(judge.questions))[-1].scores[scorer] == 0


def test_calls_in_a_form_that_cannot_be_read_are_refused_and_not_scored_as_wrong(tmp_path, monkeypatch):
    monkeypatch.setitem(OWN, "odd", SMALL["plain"].replace("| tojson }}</call>", "}}</call>"))
    with pytest.raises(UserError, match=r"r\.jsonl:1: tool_call cannot read calls"):
        judge_for("odd", [user("Q"), call(1)], tmp_path, ["tool_call"], tools=TOOLS)


def test_a_csvs_columns_have_their_types_where_that_loses_nothing(tiny, tmp_path):
    columns = {
        "n": (["3", "-40", ""], [3, -40, None]),
        "hard": (["False", "TRUE", "false"], [False, True, False]),
        "price": (["2.50", "3", "1e3"], [2.5, 3.0, 1000.0]),
        "code": (["007", "12", "5"], ["007", "12", "5"]),
        "mixed": (["3", "x+1", "NA"], ["3", "x+1", "NA"]),
        "id": (["1" * 25, "2", "3"], ["1" * 25, "2", "3"]),
        "completion": (["1.50", "2", "3"], [1.5, 2.0, 3.0]),
    }
    rows = zip("abc", *(cells for cells, _ in columns.values()), strict=True)
    (tmp_path / "r.csv").write_text("\n".join(map(",".join, [["prompt", *columns], *rows])))
    questions, _, _ = questions_of(Reader(tiny, tmp_path).tokenizer, tmp_path / "r.csv")
    for name, (_, values) in columns.items():
        assert repr([one.columns[name] for one in questions]) == repr(values)
    assert questions[0].expected == "1.50"
