"""All of a row that bears on its answer is used, or the row is refused: under every objective."""

import csv
import json

import pytest

from minitune import UserError
from minitune.config import DataConfig
from minitune.data.encoder import Encoder
from minitune.data.questions import find_questions
from tests.data.helpers import Reader, reader_for
from tests.data.templates import SMALL, SYSTEM, TOOLS, answer, call, reply, small, source_of, user
from tests.support import real
from tests.support.jobs import write_jsonl

MARKERS = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", "<|end|>", "<|im_start|>", "<|im_end|>"]
ASKED = "<|user|>Q<|end|><|assistant|>"


class Rows:
    def __init__(self, folder, template):
        self.reader = reader_for(folder, special=MARKERS, chat_template=template)

    def load(self, rows, objective="sft", **settings):
        path = write_jsonl(self.reader.path, rows) if isinstance(rows, list) else rows
        self.config = DataConfig(str(path), **settings)
        return self.reader.load(self.config, objective=objective, with_rows=True)

    def learned(self, row, objective="sft", **settings):
        (example,) = self.load([row], objective, **settings).train
        return [self.reader.spans(branch) for branch in example.branches]

    def prompts(self, rows, **settings):
        return [(self.reader.text(one), one.row.expected) for one in self.load(rows, "grpo", **settings).train]


@pytest.fixture
def rows(tmp_path):
    return Rows(tmp_path, small())


PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
WITH_MEDIA = [
    ("sft", {"messages": [user("<image>Q"), answer("A")], "images": ["a.png"]}, {}),
    ("sft", {"messages": [user("Q"), answer("A")], "Image": {"path": "a.png"}}, {}),
    ("sft", {"instruction": "<audio>Q", "output": "A", "audios": ["a.wav"]}, {}),
    ("sft", {"q": "Q <video>", "a": "A", "video": "a.mp4"}, {"prompt": "{q}", "response": "{a}"}),
    ("dpo", PAIR | {"images": ["a.png"]}, {}),
    ("kto", PAIR | {"images": ["a.png"]}, {}),
    ("grpo", {"prompt": [user("<image>Q")], "image": "a.png"}, {}),
]


@pytest.mark.parametrize(("objective", "row", "settings"), WITH_MEDIA)
def test_a_row_is_not_trained_without_its_picture(rows, objective, row, settings):
    column = list(row)[-1].lower()
    with pytest.raises(UserError, match=r"rows.jsonl:1: .*(goes with this row|takes a model that sees).*ignore_keys"):
        rows.load([row], objective, **settings)
    assert rows.load([row], objective, ignore_keys=(column,), **settings).train


def test_a_column_of_pictures_that_no_text_needs_does_no_harm(rows):
    assert rows.learned({"messages": [user("Is <image> a tag?"), answer("A")], "images": []}) == [["A<|end|>"]]
    assert rows.learned({"q": "Q", "a": "A", "image": "a.png"}, prompt="{q}", response="{a}") == [["A<|end|>"]]


@pytest.mark.parametrize("settings", [{}, {"messages": "messages"}, {"prompt": "{messages}"}])
def test_an_answer_may_be_mapped_alone_and_the_chat_stays_whole(rows, settings):
    row = {"messages": [user("Q")], "system": "Be brief.", "tools": TOOLS, "truth": "56"}
    prompt = f"{json.dumps(TOOLS)}<|system|>Be brief.<|end|>{ASKED}"
    assert rows.prompts([row], response="{truth}", **settings) == [(prompt, "56")]
    assert rows.learned(row, response="{truth}", **settings) == [["56<|end|>"]]


def test_an_answer_in_its_own_column_follows_a_chat(rows):
    row = {"messages": [user("Hi"), answer("Hello"), user("Q")], "response": "A"}
    assert rows.learned(row) == [["A<|end|>"]]
    with pytest.raises(UserError, match=r"this chat ends with an answer, and data\.response is another"):
        rows.learned({"messages": [user("Q"), answer("A")], "truth": "B"}, response="{truth}")


VERL = {"prompt": [user("Q")], "reward_model": {"ground_truth": "56", "style": "MATH_v2"}, "info": {"tags": ["a", "b"]}}


def test_verls_rows_need_no_mapping_and_a_mapping_reaches_into_any_cell(rows, tmp_path):
    assert rows.prompts([VERL]) == rows.prompts([VERL], response="{reward_model.ground_truth}") == [(ASKED, "56")]
    assert rows.prompts([VERL], response="{Info.tags.1}") == [(ASKED, "b")]
    assert rows.prompts([VERL | {"info.tags": "own"}], response="{info.tags}") == [(ASKED, "own")]
    with pytest.raises(UserError, match=r"Did you mean \{reward_model.ground_truth\}"):
        rows.prompts([VERL], response="{reward_model.truth}")

    with (tmp_path / "verl.csv").open("w", newline="") as file:
        csv.writer(file).writerows([VERL, map(json.dumps, VERL.values())])
    assert rows.prompts(tmp_path / "verl.csv") == [(ASKED, "56")]


@pytest.mark.parametrize("given", [{"answer": 56}, {"ground_truth": "56"}, {"expected": " 56", "solution": "54"}])
def test_a_column_with_the_right_answer_wins_over_a_models_try(rows, given):
    trace = "So \\boxed{54}"
    for row in ({"messages": [user("Q"), answer(trace)]}, {"prompt": "Q", "completion": trace}):
        assert rows.prompts([row | given]) == [(ASKED, "56")]
        assert rows.prompts([row | {"answer": ""}]) == [(ASKED, trace)]
        assert rows.prompts([row | {"truth": 57} | given], response="{truth}") == [(ASKED, "57")]


@pytest.mark.parametrize("settings", [{}, {"prompt": "{prompt}"}])
def test_a_prompt_that_ends_in_a_begun_answer_is_refused(rows, settings):
    with pytest.raises(UserError, match=r"rows.jsonl:1: this prompt ends in an assistant's turn"):
        rows.prompts([{"prompt": [user("Q"), answer("Let me see.")], "answer": 1}], **settings)


@pytest.mark.parametrize("supervise", ["answers", "last_answer"])
def test_grpos_prompts_are_those_that_evaluation_asks(rows, supervise):
    chats = [{"messages": [SYSTEM, user("Q"), call(1), reply(1), answer("A")], "tools": TOOLS, "level": 1}]
    chats += [{"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]]}]
    asked = []
    for objective in ("sft", "grpo"):
        data = rows.load(chats, objective, eval=str(rows.reader.path), supervise=supervise)
        questions = find_questions(data.eval, Encoder(rows.config, rows.reader.tokenizer))
        asked.append([(one.tokens, one.prompt, one.expected, one.columns, one.n_calls) for one in questions])
    assert asked[0] == asked[1] and len(asked[0]) == (4 if supervise == "answers" else 2)
    assert supervise == "last_answer" or ("bolt 1" in asked[0][0][2] and asked[0][0][4] == 1)


def test_a_chat_that_ends_in_a_question_or_has_one_right_answer_is_one_prompt(rows):
    turns = [user("Hi"), answer("Hello"), user("Q")]
    prompt = "<|user|>Hi<|end|><|assistant|>Hello<|end|>" + ASKED
    assert rows.prompts([{"messages": turns}]) == [(prompt, None)]
    assert rows.prompts([{"messages": [*turns, answer("54")], "answer": 56}]) == [(prompt, "56")]


def test_prompts_do_not_lose_their_tools(tmp_path):
    rows = Rows(tmp_path, small().replace("{{ tools | tojson if tools }}", ""))
    with pytest.raises(UserError, match="drops the list of tools"):
        rows.prompts([{"prompt": [user("Q")], "tools": TOOLS}])


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("written", [ASKED, f"<|system|>Hm<|end|>{ASKED}<think>"])
def test_a_turn_that_holds_the_template_is_not_templated_twice(rows, objective, written):
    row = {"prompt": [user(written)], "completion": "A", "chosen": "A", "rejected": "B"}
    with pytest.raises(UserError, match="already has the chat template's turn markers"):
        rows.load([row], objective)


@pytest.mark.parametrize(
    "rejected", [{"rejected_response": "B"}, {"rejected_messages": [SYSTEM, user("Q"), answer("B")]}]
)
def test_ms_swifts_pairs(rows, rejected):
    row = {"messages": [SYSTEM, user("Q"), answer("A")]} | rejected
    expected = rows.load([PAIR | {"system": "Be brief."}], "dpo").hashes
    assert rows.load([row], "dpo").hashes == expected
    assert (
        rows.load([{"system": "Be brief.", "query": "Q", "response": "A", "rejected_response": "B"}], "dpo").hashes
        == expected
    )


@pytest.mark.parametrize("lacking", [{}, {"prompt": None}, {"prompt": ""}])
@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_pair_with_no_prompt_among_pairs_that_have_one_is_a_bad_row(rows, objective, lacking):
    with pytest.raises(UserError, match=r"rows.jsonl:1: .*prompt.* is (null or missing|empty)"):
        rows.load([{"chosen": "So A", "rejected": "So B"} | lacking, PAIR], objective)


def test_a_pair_whose_prompt_has_an_unknown_name_is_refused(rows):
    with pytest.raises(UserError, match=r'as in data.prompt="\{task\}"'):
        rows.load([{"task": "Q", "chosen": "A", "rejected": "B"}], "dpo")


def test_a_pairs_history_is_in_its_prompt(rows):
    assert rows.learned(PAIR | {"history": [["Hi", "Hello"]]}, "dpo") == [["A<|end|>"], ["B<|end|>"]]
    (pair,) = rows.load([PAIR | {"conversations": [user("Hi"), answer("Hello"), user("Q")]}], "dpo").train
    assert "Hello" in rows.reader.text(pair)


@pytest.mark.parametrize("column", ["reasoning", "Reasoning_Content", "thinking"])
@pytest.mark.parametrize(
    "row",
    [{"prompt": "Q", "response": "A"}, {"instruction": "Q", "output": "A"}, {"messages": [user("Q"), answer("A")]}],
)
def test_a_column_of_reasoning_is_learned(rows, column, row):
    assert rows.learned(row | {column: "Hm."}) == [["<think>\nHm.\n</think>\n\nA<|end|>"]]
    for other in (row | {column: "off"}, row | {column: True}, row | {column: ""}):
        assert rows.learned(other) == [["A<|end|>"]]
    assert rows.learned(row | {column: "Hm."}, ignore_keys=(column,)) == [["A<|end|>"]]


@pytest.mark.parametrize("name", ["opens", "qwen3", "qwen3.5-think", "qwq", "deepseek-r1-distill"])
def test_an_answer_that_thinks_twice_loses_nothing(name, tmp_path):
    row = {"prompt": "Q", "completion": "<think>one</think>first<think>two</think>last"}
    ((learned,),) = Rows(tmp_path, source_of(name)).learned(row)
    assert "one</think>first<think>two</think>last" in learned


def test_an_answer_that_the_template_changes_is_refused(tmp_path):
    with pytest.raises(UserError, match="drops or changes some of message 2"):
        Rows(tmp_path, small("m.content.split('#')[0]")).learned({"prompt": "Q", "completion": "A # B"})


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize("name", ["opens", "keeps"])
def test_a_judged_answer_of_several_turns_does_not_lose_its_reasoning(name, objective, tmp_path):
    rows = Rows(tmp_path, SMALL[name])
    pair = PAIR | {"chosen": [call(1, "R1"), reply(1), answer("A", "R2")]}
    with pytest.raises(UserError, match=r"this answer has several turns.*data\.earlier_reasoning=drop"):
        rows.load([pair], objective)
    assert rows.load([pair], objective, earlier_reasoning="drop").train


def test_a_judged_answer_of_several_turns_is_learned_as_in_sft(rows):
    turns = [call(1, "R1"), reply(1), answer("A", "R2")]
    chosen, _ = rows.learned(PAIR | {"chosen": turns}, "dpo")
    assert [chosen] == rows.learned({"messages": [user("Q"), *turns]})


def test_public_rows_of_these_kinds(smol, tmp_path):
    def load(name, objective):
        return Reader(smol, tmp_path).load(DataConfig(str(real(f"tasks/{name}"))), objective=objective).train

    with pytest.raises(UserError, match="takes a model that sees"):
        load("mllm_demo.json", "sft")
    with pytest.raises(UserError, match="already has the chat template's turn markers"):
        load("kk.parquet", "grpo")
    prompts = load("toolrl.parquet", "grpo")
    assert [one.row.expected for one in prompts] == [
        one.row.columns["reward_model"]["ground_truth"].strip() for one in prompts
    ]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "Translate.", "input": "Hallo", "completion": "Hello"}, "input"),
        ({"prompt": "Who?", "context": "Ann came.", "response": "Ann"}, "context"),
        ({"messages": [user("And?"), answer("So.")], "history": [["Why?", "Hm."]]}, "history"),
    ],
)
def test_a_part_of_the_prompt_that_has_no_place_is_refused(reader, row, column):
    with pytest.raises(UserError, match=f"`{column}` is no part of this row's prompt"):
        reader.read([row])
    assert len(reader.read([row], ignore_keys=(column,))) == 1


def test_a_copy_of_a_part_of_the_prompt_is_not(reader):
    row = {"prompt": "Translate: Hallo", "input": "Hallo", "completion": "Hello", "system_prompt": "Be brief."}
    assert "system\nBe brief." in reader.text(reader.one(row))
