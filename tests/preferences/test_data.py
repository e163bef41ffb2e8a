"""Preference data as people have it."""

import csv
import json

import pytest

from minitune import UserError
from minitune.cli import main
from minitune.config import DataConfig, Source
from minitune.training.objectives.kto import KTO
from tests.data.helpers import Reader, reader_for
from tests.data.templates import TOOLS, answer, call, source_of, user
from tests.preferences.conftest import PAIRS
from tests.support import real
from tests.support.jobs import write_jsonl

ASKED = "<s><|turn|>user\nWhy?<|end|>\n<|turn|>assistant\n"


class Preferences(Reader):
    def read(self, rows=None, objective="dpo", **settings):
        if rows is not None:
            write_jsonl(self.path, rows)
        sources = self.path if isinstance(self.path, tuple) else str(self.path)
        return self.load(DataConfig(sources, **settings), objective=objective).train

    def sides(self, example):
        """Each branch's prompt, and what is scored in it."""
        return [
            (self.tokenizer.decode(one.tokens[: one.supervised.argmax()].tolist()), self.spans(one))
            for one in example.branches
        ]


@pytest.fixture
def reader(tiny, tmp_path):
    return Preferences(tiny, tmp_path)


def gpt(text):
    return {"from": "gpt", "value": text}


WHOLE = {"chosen": [user("Why?"), answer("So.")], "rejected": [user("Why?"), answer("No.")]}
FORMS = {
    "texts": {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
    "turns": {"prompt": [user("Why?")], "chosen": [answer("So.")], "rejected": [answer("No.")]},
    "turns and texts": {"prompt": [user("Why?")], "chosen": "So.", "rejected": "No."},
    "whole chats": WHOLE,
    "ultrafeedback": WHOLE | {"prompt": "Why?", "messages": WHOLE["chosen"], "score_chosen": 8},
    "repeated prompt": WHOLE | {"prompt": [user("Why?")]},
    "sharegpt": {"conversations": [{"from": "human", "value": "Why?"}], "chosen": gpt("So."), "rejected": gpt("No.")},
    "alpaca": {"instruction": "Why?", "input": "", "output": "Hm.", "chosen": "So.", "rejected": "No."},
    "orca": {"system": "", "history": [], "question": "Why?", "response_chosen": "So.", "response_rejected": "No."},
    "llama-factory": {"chosen_messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "openai": {
        "input": {"messages": [user("Why?")], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [answer("So.")],
        "non_preferred_output": [answer("No.")],
    },
}
EXPECTED = [(ASKED, ["So.<|end|>"]), (ASKED, ["No.<|end|>"])]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair_with_one_bos_and_one_stop(reader, form):
    assert reader.sides(reader.one(FORMS[form])) == EXPECTED
    good, bad = reader.read([FORMS[form]], "kto")
    assert reader.sides(good) + reader.sides(bad) == EXPECTED
    assert (good.columns, bad.columns) == ({"label": 1}, {"label": 0})


@pytest.mark.parametrize("form", FORMS)
def test_and_so_does_a_csv_of_it(reader, form):
    reader.path = reader.path.with_suffix(".csv")
    with reader.path.open("w", newline="", encoding="utf-8-sig") as file:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in FORMS[form].values()]
        csv.writer(file, delimiter=";").writerows([[name.title() for name in FORMS[form]], cells])
    assert reader.sides(reader.read()[0]) == EXPECTED


def test_mappings(reader):
    row = {"q": "Why", "a": "So", "b": "No", "question": "Why?"}
    assert reader.sides(reader.one(row, prompt="{q}?", chosen="{a}.", rejected="{b}.")) == EXPECTED
    assert reader.sides(reader.one(row, chosen="{a}.", rejected="{b}.")) == EXPECTED
    assert reader.sides(reader.one({"q": "Why", "chosen": "So.", "rejected": "No."}, prompt="{q}?")) == EXPECTED
    assert reader.sides(reader.one(FORMS["texts"], system="Hm"))[1][0].startswith("<s><|turn|>system\nHm")


def test_the_turns_that_two_chats_share_are_their_prompt(reader):
    before = [user("Hi"), answer("Hello"), user("Why?")]
    pair = reader.one(
        {"chosen": [*before, answer("So."), user("And?"), answer("Yes.")], "rejected": [*before, answer("No.")]}
    )
    assert [spans for _, spans in reader.sides(pair)] == [["So.<|end|>", "Yes.<|end|>"], ["No.<|end|>"]]


def test_openais_tools_reach_the_prompt(tmp_path):
    reader_for(tmp_path, special=["<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"], chat_template=source_of("calls"))
    reader = Preferences(tmp_path, tmp_path)
    row = FORMS["openai"] | {"input": {"messages": [user("Why?")], "tools": TOOLS}, "preferred_output": [call(1)]}
    (prompt, (chosen,)), (other_prompt, _) = reader.sides(reader.one(row))
    assert "Counts." in prompt == other_prompt and "bolt 1" in chosen


def test_two_texts_are_split_at_the_first_token_in_which_they_differ(reader):
    texts = [f"What follows one? The answer is{end}" for end in (" the number two", " this</s>", "")]
    for rejected in texts[1:]:
        chosen, other = reader.one({"chosen": texts[0], "rejected": rejected}).branches
        start = chosen.supervised.argmax()
        assert start == other.supervised.argmax() and chosen.supervised[start:].all()
        assert (chosen.tokens[:start] == other.tokens[:start]).all() and chosen.tokens[start] != other.tokens[start]
        assert [reader.text(one) for one in (chosen, other)] == [
            f"{texts[0]}</s>",
            f"{rejected.removesuffix('</s>')}</s>",
        ]


def test_a_long_pair_is_left_out_unless_it_is_to_be_cut(reader, capsys):
    rows = [
        {"prompt": "Why?", "chosen": "So. " * 40, "rejected": "No."},
        {"prompt": "Why?", "chosen": "So. " * 40 + "A", "rejected": "So. " * 40 + "B"},
        {"prompt": "Why? " * 40, "chosen": "So.", "rejected": "No."},
        {"prompt": "Why?", "chosen": "So.", "rejected": "So."},
    ]
    (pair,) = reader.read(rows, max_length=50, too_long="truncate")
    assert next(len(one) for one in pair.branches) == 50 and reader.sides(pair)[1] == EXPECTED[1]
    assert reader.sides(pair)[0][0] == ASKED
    said = capsys.readouterr().err
    assert "(2 in all): cut to" in said and ":2: dropped, because the two answers give the same tokens within" in said
    assert ":3: dropped, because the answer starts past" in said and ":4: dropped, because the chosen and" in said
    with pytest.raises(UserError, match=r"No example of data.train is left"):
        reader.read(rows, max_length=50)
    with pytest.raises(UserError, match=r":1: this example has .* more than data.max_length"):
        reader.read(rows, max_length=50, too_long="error")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (FORMS["texts"] | {"rejected": " "}, "the rejected answer is empty"),
        (FORMS["texts"] | {"chosen": None}, "the chosen answer is empty"),
        (FORMS["turns"] | {"chosen": []}, "the chosen answer is empty"),
        (FORMS["turns"] | {"chosen": [answer("")]}, "is an empty answer"),
        (FORMS["texts"] | {"prompt": None}, "`prompt` is null"),
        (WHOLE | {"rejected": [user("How?"), answer("No.")]}, "first differ at message 1"),
        (WHOLE | {"rejected": [user("Why?")]}, "is the start of the other"),
        ({"chosen": [answer("So.")], "rejected": [answer("No.")]}, "has no prompt"),
        ({"messages": WHOLE["chosen"], "chosen": "So.", "rejected": "No."}, "ends with an answer"),
        ({"prompt": "Why?", "completion": "So."}, "cannot find a pair"),
        ({"prompt": "Why?", "completion": "So.", "label": True}, "train.objective=kto"),
    ],
)
def test_a_bad_pair_is_refused_or_counted(reader, row, message, capsys):
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{message}"):
        reader.read([FORMS["texts"], row])
    assert len(reader.read(bad_rows="skip")) == 1 and "1 of 2 skipped" in capsys.readouterr().err


@pytest.mark.parametrize("form", FORMS)
def test_under_sft_pairs_name_the_objective(reader, form, capsys):
    """Those that SFT has always read are still read."""
    if form in ("alpaca", "ultrafeedback"):
        assert len(reader.read([FORMS[form]], "sft")) == 1 and "train.objective" in capsys.readouterr().err
        return
    with pytest.raises(UserError, match=r"set train\.objective to dpo"):
        reader.read([FORMS[form]], "sft")


@pytest.mark.parametrize(
    ("objective", "settings", "message"),
    [
        ("sft", {"chosen": "{a}", "rejected": "{b}"}, "train.objective is sft"),
        ("dpo", {"chosen": "{a}"}, "Set both"),
        ("dpo", {"prompt": "{prompt}", "response": "{chosen}"}, "compares two answers"),
        ("dpo", {"label": "{ok}"}, "Set that to kto"),
        ("dpo", {"supervise": "all"}, "scores answers alone"),
        ("dpo", {"chosen": "{chosn}", "rejected": "{rejected}"}, "Did you mean {chosen}"),
        ("kto", {"label": "{thumb}"}, "data.label names no column"),
    ],
)
def test_a_mapping_that_does_not_suit_the_objective_is_refused(reader, objective, settings, message):
    with pytest.raises(UserError, match=message):
        reader.read([FORMS["texts"]], objective, **settings)


def labelled(*labels, column="label"):
    return [{"prompt": f"Why {i}?", "completion": f"So {i}.", column: label} for i, label in enumerate(labels)]


@pytest.mark.parametrize(
    "labels",
    [
        (True, False),
        (1, 0),
        (1.0, 0.0),
        ("1", "0"),
        ("TRUE", "False "),
        ("Yes", "no"),
        ("+1", "-1"),
        ("WAHR", "FALSCH"),
        ("Thumbs up", "thumbs-down"),
        ("👍🏽", "👎"),
        ("good", "bad"),
    ],
)
def test_labels_as_people_write_them(reader, labels):
    for column, settings in (("kto_tag", {}), ("vote", {"label": "{vote}"}), ("vote", {"label": "vote"})):
        assert reader.read(labelled(*labels, column=column), "kto", **settings).numbers("label").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ((True, True), "every row is labelled good"),
        ((0, 0), "every row is labelled bad"),
        ((True, "maybe"), ":2: `label` is 'maybe'"),
        ((True, None), ":2: `label` is empty"),
        ((1, 5), ":2: `label` is '5'"),
        ((1, 0, -1), ":3: `label` has both 0 and -1"),
    ],
)
def test_labels_that_cannot_be_learned_from_are_refused(reader, labels, message):
    with pytest.raises(UserError, match=message):
        reader.read(labelled(*labels), "kto")


def test_a_source_may_have_one_label_and_a_chats_label_is_about_its_last_reply(reader):
    chat = {"messages": [user("Hi"), answer("Hello"), user("Why?"), answer("So.")]}
    path = str(write_jsonl(reader.path, [chat]))
    reader.path = (Source(path, label="true"), Source(path, label="false"))
    rows = reader.read(objective="kto")
    assert [(reader.spans(row), row.columns["label"]) for row in rows] == [(["So.<|end|>"], 1), (["So.<|end|>"], 0)]


def test_no_prompt_of_an_odd_step_keeps_its_own_answer(reader):
    rows = list(reader.read(labelled(1, 0, 1), "kto"))
    sides = [reader.sides(one)[0] for one in KTO(None, None, 100).mismatched(rows)]
    assert sides == [(ASKED.replace("?", f" {i}?"), [f"So {(i - 1) % 3}.<|end|>"]) for i in range(3)]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("preference-alpaca.json", 60),
        ("preference-orca-zh.jsonl", 60),
        ("preference-parts.jsonl", 10),
        ("preference-sharegpt.json", 60),
        ("kto-messages.json", 60),
    ],
)
def test_public_files_need_no_mapping(reader, name, count, capsys):
    reader.path = real(f"newer/data/{name}")
    examples = reader.read(objective="kto" if "kto" in name else "dpo", max_length=10**5)
    text = reader.path.read_text(encoding="utf-8")
    rows = json.loads(text) if name.endswith("json") else list(map(json.loads, text.splitlines()))
    n_equal = sum("chosen" in row and row["chosen"] == row["rejected"] for row in rows)
    assert len(examples) == count - n_equal
    for example in examples:
        sides = reader.sides(example)
        assert len({prompt for prompt, _ in sides}) == 1 and all(len(spans) == 1 for _, spans in sides)
    if "kto" in name:
        assert "38 good, 22 bad" in capsys.readouterr().err


def test_the_preview_shows_the_prompt_once(job, capsys):
    arguments = ["preview", "--config", str(job.config), job.given("dpo"), "--limit", "1"]
    assert main(arguments) == 0
    shown = capsys.readouterr().out
    assert shown.count("What follows 0?") == 1
    assert "--- chosen\n[[number 1. <|end|>]]" in shown and "--- rejected\n[[I do not know 0. <|end|>]]" in shown
    assert main([*arguments, "--json"]) == 0
    branches = json.loads(capsys.readouterr().out)["branches"]
    assert [one["supervised"] for one in branches] == [[f"{PAIRS[0][side]}<|end|>"] for side in ("chosen", "rejected")]
    assert all(PAIRS[0]["prompt"] in one["text"] and one["tokens"] for one in branches)


def test_a_held_out_file_keeps_its_own_labels_beside_sources_that_have_one_each(reader, tmp_path):
    row = {"prompt": "Why?", "completion": "So."}
    train = tuple(Source(str(write_jsonl(tmp_path / f"{one}.jsonl", [row])), label=one) for one in ("true", "false"))
    held_out = write_jsonl(tmp_path / "held.jsonl", [row | {"label": False}, row | {"label": True}])
    data = reader.load(DataConfig(train, str(held_out)), objective="kto")
    assert data.train.numbers("label").tolist() == [1, 0] and data.eval.numbers("label").tolist() == [0, 1]
