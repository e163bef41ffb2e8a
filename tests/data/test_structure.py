"""Lists and objects in a row are turns, parts or an answer, and never become text by accident."""

import csv
import json
import re
from datetime import datetime

import pytest

from minitune import UserError
from minitune.config import DataConfig
from minitune.data.files.record import Record
from minitune.data.notes import Notes
from minitune.data.rows.cells import Cells
from minitune.data.rows.reader import RowReader
from minitune.data.templates.template import choose_template
from tests.data.helpers import ANSWERS, Reader, chat, with_stock
from tests.data.spellings import UNMARKED
from tests.support import real

U = {"role": "user", "content": "Metal?"}
A = {"role": "assistant", "content": "Tin."}
S = {"role": "system", "content": "Be brief."}
CONTEXT = A | {"weight": 0}
THOUGHT = A | {"content": "<think>\nHm.\n</think>\n\nTin."}
STOCK = {"type": "function", "function": {"name": "stock", "arguments": {"part": "bolt"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [STOCK]}
MAPPED = {"prompt": "{q}", "response": "{chosen}"}


def read(row, form="answers", has_template=True, notes=None, **settings):
    reader = RowReader(DataConfig("", **settings), UNMARKED if has_template else None, form)
    record = Record(1, json.loads(json.dumps(row)))
    reader.begin_file("rows.jsonl:1", [record])
    (conversation,) = reader.read(Cells(record, "rows.jsonl:1", notes or Notes())).conversations
    return conversation


def answering(**keys):
    return {"messages": [U, {"role": "assistant"} | keys]}


ANSWER_CELLS = [
    [A],
    A,
    [U, A],
    {"from": "gpt", "value": "Tin."},
    [{"from": "human", "value": " Metal?\n"}, {"from": "gpt", "value": "Tin."}],
    {"role": "model", "parts": [{"text": "Tin."}]},
    {"role": "assistant", "content": [{"text": "Tin."}]},
    {"type": "ai", "data": {"content": "Tin."}},
    {"lc": 1, "type": "constructor", "id": ["langchain", "AIMessage"], "kwargs": {"content": "Tin."}},
    {"id": "1", "object": "chat.completion", "choices": [{"index": 0, "message": A, "finish_reason": "stop"}]},
    [{"human": "Metal?", "assistant": "Tin."}],
    {"messages": [U, A]},
    {"role": ["user", "assistant"], "content": ["Metal?", "Tin."]},
    [{"type": "text", "text": "Tin."}],
    [{"text": "Ti"}, {"text": "n."}],
    {"parts": [{"text": "Tin."}]},
    json.dumps([U, A]),
    json.dumps(A),
]


@pytest.mark.parametrize("cell", ANSWER_CELLS, ids=range(len(ANSWER_CELLS)))
def test_an_answers_column_may_hold_turns_or_parts(cell):
    assert read({"q": "Metal?", "chosen": cell}, **MAPPED).messages == [U, A]
    assert read({"prompt": "Metal?", "completion": cell}).messages == [U, A]
    plain = read({"q": "Metal?", "chosen": cell}, has_template=False, **MAPPED)
    assert (plain.prompt, plain.answer) == ("Metal?", "Tin.")


@pytest.mark.parametrize("cell", [U, [U], [{"text": "Metal?"}], {"type": "text", "text": "Metal?"}], ids=range(4))
def test_so_may_a_prompts(cell):
    assert read({"prompt": cell, "completion": "Tin."}).messages == [U, A]
    assert read({"prompt": cell}, "prompts").messages == [U]


LATER = {"role": "user", "content": "Another?"}
READINGS = {
    "the chat has a system turn": ({"q": "Metal?", "chosen": [S, U, A]}, MAPPED, [S, U, A]),
    "the chat goes on": ({"q": "Metal?", "chosen": [U, A, LATER, A]}, MAPPED, [U, A, LATER, A]),
    "the prompt is its last question": ({"q": "Another?", "chosen": [U, A, LATER, A]}, MAPPED, [U, CONTEXT, LATER, A]),
    "the prompt is turns": ({"q": [U, A, LATER], "chosen": A}, MAPPED, [U, CONTEXT, LATER, A]),
    "and is repeated": ({"q": [S, U, A, LATER], "chosen": [S, U, A, LATER, A]}, MAPPED, [S, U, CONTEXT, LATER, A]),
    "the prompt is wrapped": (
        {"q": "Metal?", "chosen": [U, A]},
        MAPPED | {"prompt": "Q: {q}"},
        [U | {"content": "Q: Metal?"}, A],
    ),
    "one turn in a longer setting": (
        {"q": [{"text": "Metal?"}], "chosen": [A]},
        MAPPED | {"response": "A: {chosen}"},
        [U, A | {"content": "A: Tin."}],
    ),
    "a call as the answer": ({"q": "Metal?", "chosen": [CALLING]}, MAPPED, [U, CALLING]),
    "reasoning beside turns": ({"q": "Metal?", "chosen": [A], "r": "Hm."}, MAPPED | {"reasoning": "{r}"}, [U, THOUGHT]),
    "mapped reasoning twice": (
        {"q": "Metal?", "chosen": THOUGHT["content"], "r": "Hm."},
        MAPPED | {"reasoning": "{r}"},
        [U, THOUGHT],
    ),
    "data.messages": ({"Chosen": [U, A], "messages": [LATER, A]}, {"messages": "{chosen}"}, [U, A]),
    "data.system in parts": (chat("Metal?", "Tin.") | {"s": [{"text": "Be brief."}]}, {"system": "{s}"}, [S, U, A]),
    "reasoning under two keys": (
        answering(content="Tin.", reasoning="Hm.", reasoning_content="Hm.\n"),
        {},
        [U, THOUGHT],
    ),
    "and inline": (answering(content="<think>Hm.</think>Tin.", reasoning="Hm."), {}, [U, THOUGHT]),
    "with no opening tag": (answering(content="Hm.\n</think>\n\nTin.", reasoning="Hm."), {}, [U, THOUGHT]),
    "beside empty tags": (answering(content="<think>\n\n</think>\n\nTin.", reasoning="Hm."), {}, [U, THOUGHT]),
    "as details": (
        answering(content="Tin.", reasoning="Hm.", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]),
        {},
        [U, THOUGHT],
    ),
    "one of them ignored": (
        answering(content="Tin.", reasoning="No.", reasoning_content="Hm."),
        {"ignore_keys": ("reasoning",)},
        [U, THOUGHT],
    ),
    "a refusal": (answering(content=None, refusal="Tin."), {}, [U, A]),
    "langchain's args": (answering(tool_calls=[{"name": "stock", "args": {"part": "bolt"}}]), {}, [U, CALLING]),
    "history": ({"instruction": "Another?", "output": "Tin.", "history": [["Metal?", "Tin."]]}, {}, [U, A, LATER, A]),
    "history as turns": ({"prompt": "Another?", "response": "Tin.", "history": [U, A]}, {}, [U, A, LATER, A]),
    "history as prose": ({"prompt": "Metal?", "response": "Tin.", "history": "[1] Mined."}, {}, [U, A]),
    "a reply, and then text": (
        {"messages": [CALLING, U | {"content": [{"type": "tool_result", "content": "3"}, {"text": "Metal?"}]}, A]},
        {},
        [CALLING, {"role": "tool", "content": "3"}, U, A],
    ),
}


@pytest.mark.parametrize("case", READINGS)
def test_readings(case):
    row, settings, messages = READINGS[case]
    assert read(row, **settings).messages == messages


SWITCHES = [{"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"training": 0}, {"loss_scale": "0"}]


@pytest.mark.parametrize("switch", [*SWITCHES, {"masked": True}], ids=str)
def test_a_turn_is_switched_off_in_any_spelling(switch):
    assert read({"messages": [U | switch, A | switch, LATER, A]}).messages == [U, CONTEXT, LATER, A]


DATA = [
    {"text": "Oslo", "label": "city"},
    [{"text": "Oslo", "label": "city"}],
    [{"id": 1, "name": "Oslo"}],
    {"type": "refund", "amount": 3},
    {"role": "smith", "content": "tin"},
    {"question": "Metal?", "answer": "Tin."},
    [{"from": "Oslo", "value": 3}],
    ["tin", "lead"],
]


@pytest.mark.parametrize("data", DATA, ids=json.dumps)
def test_data_is_json_only_as_an_answer_and_is_counted(data):
    rows = [({"prompt": "Metal?", "completion": data}, {}), ({"q": "Metal?", "chosen": data}, MAPPED)]
    for row, settings in [*rows, (chat("Metal?", data), {})]:
        notes = Notes()
        assert read(row, notes=notes, **settings).messages == [U, A | {"content": json.dumps(data)}]
        assert len(notes.lines()) == 1 and "as JSON" in notes.lines()[0]
    for row in ({"prompt": data, "completion": "a"}, chat(data, "a"), chat("a", "b") | {"system": data}):
        with pytest.raises(UserError, match=r"neither text nor parts|has the key `label`"):
            read(row)


def test_an_answers_ids_are_part_of_it():
    data = [{"id": 1, "text": "Oslo"}, {"id": 2, "text": "Rome"}]
    assert read(chat("Metal?", data)).messages[1]["content"] == json.dumps(data)


def test_a_string_of_json_stays_an_answer_except_in_a_spreadsheet(reader):
    row = {"prompt": "Metal?", "completion": '[{"text": "Tin."}]'}
    assert reader.spans(reader.one(row)) == ['[{"text": "Tin."}]<|end|>']
    reader.path = reader.path.with_suffix(".csv")
    with reader.path.open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    assert reader.spans(reader.read()[0]) == ["Tin.<|end|>"]


@pytest.mark.parametrize("result", [{"count": 3}, [{"type": "bolt", "text": "M4"}], [], {"text": "3"}], ids=json.dumps)
def test_a_tools_result_is_kept_beside_its_json(result):
    messages = read({"messages": [U, CALLING, {"role": "tool", "content": result}, A]}).messages
    assert messages[2] == {"role": "tool", "content": json.dumps(result), "content_value": result}


REFUSALS = [
    (answering(content="Tin.", reasoning="Hm.", reasoning_content="No."), {}, "message 2 has its reasoning twice"),
    (answering(content="<think>No.</think>Tin.", reasoning="Hm."), {}, "message 2 has its reasoning twice"),
    (answering(content="Tin.", value="Lead."), {}, "different values under `content` and `value`"),
    (answering(content="Tin.", loss=True, weight=0), {}, "two weights that differ"),
    (answering(content="Tin.", loss_scale=2.0), {}, "has the loss_scale 2.0"),
    (answering(content="Tin.", channel="analysis"), {}, "data.ignore_keys=[channel]"),
    (answering(content="Tin.", reasoning={"effort": "high"}), {}, "the key `effort`"),
    (answering(tool_calls=[{"name": "stock", "params": {"part": "bolt"}}]), {}, "a tool call has the key `params`"),
    (answering(tool_calls=[STOCK], function_call={"name": "other"}), {}, "has its tool calls twice"),
    (answering(content=[{"text": "Tin."}, {"audio": {"format": "wav"}}]), {}, "a part of type 'audio'"),
    ({"messages": [U | {"reasoning": "Hm."}, A]}, {}, "message 1 has the key `reasoning`"),
    ({"messages": [U, A, {"role": "tool_call", "content": STOCK, "loss": False}]}, {}, "has another weight"),
    ({"instruction": "a", "input": {"n": 1}, "output": "b"}, {}, '`input` is {"n": 1}, which is neither text'),
    ({"instruction": "a", "output": "b", "history": [["c"]]}, {}, "`history` is not a list of [question, answer]"),
    ({"prompt": "a", "completion": json.dumps([A])[:-3]}, {}, "`completion` is text, and not valid JSON"),
    ({"q": "a", "chosen": [U, A]}, MAPPED, "name its column in data.messages"),
    ({"q": "a", "chosen": [U, A]}, MAPPED | {"response": "A: {chosen}"}, "`chosen` holds turns, where only text"),
    ({"chosen": [U, A]}, {"text": "{chosen}"}, "`chosen` holds turns, where only text"),
    ({"q": "a", "chosen": str([A])}, MAPPED, "`chosen` holds turns as Python prints them"),
    ({"q": "a", "chosen": str({"parts": [{"text": "Tin."}], "role": "model"})}, MAPPED, "turns as Python prints them"),
    (answering(tool_calls=[{"name": " ", "args": {"n": 1}}]), {}, "has a tool call with no name"),
    ({"chosen": [U, A]}, {"messages": "chose"}, "data.messages names no column of this file. Use one of: chosen."),
    ({"chosen": None, "messages": [U, A]}, {"messages": "chosen"}, "`chosen` is null"),
    (chat("a", "b") | {"chat_template_kwargs": [1]}, {}, "`chat_template_kwargs` is not an object"),
]


@pytest.mark.parametrize(("row", "settings", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals(row, settings, message):
    with pytest.raises(UserError, match=rf"^rows.jsonl:1: .*{re.escape(message)}"):
        read(row, **settings)


@pytest.mark.parametrize("form", ["answers", "prompts"])
@pytest.mark.parametrize("cell", [{"enable_thinking": False}, '{"enable_thinking": false}'], ids=["object", "text"])
def test_a_rows_template_variables(form, cell):
    row = {"messages": [U, A], "q": "a", "chosen": "b", "chat_template_kwargs": cell}
    assert read(row, form).variables == read(row, form, **MAPPED).variables == {"enable_thinking": False}


def test_prompts_are_read_from_the_same_shapes():
    assert read({"chosen": [U, A]}, "prompts", messages="chosen").messages == [U, A]
    assert read({"prompt": "Metal?"}, "prompts").messages == [U]
    assert read({"q": [S, U]}, "prompts", prompt="{q}").messages == [S, U]
    assert read({"instruction": "Another?", "history": [["Metal?", "Tin."]]}, "prompts").messages == [U, CONTEXT, LATER]


def test_a_row_that_has_been_through_the_template_is_refused(reader):
    written = {"prompt": "<s><|turn|>user\nHi<|end|>\n<|turn|>assistant\n", "completion": "Hello<|end|>"}
    halves = [
        written,
        {"prompt": "<|turn|>user\nHi<|end|>\n", "completion": "<|turn|>assistant\nHello"},
        {"prompt": "<|turn|>user\nHi<|end|>\n", "completion": "Hello"},
        {"prompt": "Hi<|end|>\n<|turn|>assistant\n", "completion": "Hello"},
    ]
    for row in halves:
        with pytest.raises(UserError, match=r"rows.jsonl:1: .*Set data.chat_template=none"):
            reader.one(row)
    with pytest.raises(UserError, match=r"Set data.chat_template=none"):
        reader.one({"q": "Hi", "a": "Hello"}, prompt="<|turn|>user\n{q}<|end|>\n<|turn|>assistant\n", response="{a}")
    assert reader.text(reader.one(written, chat_template="none")) == written["prompt"] + "Hello<|end|></s>"


@pytest.mark.parametrize(
    "prompt",
    ["What is <|end|>", "<|turn|> means what?", "<s>Struck</s>", "Is <|end|>\n<|turn|>assistant\n how a turn starts?"],
)
def test_a_quoted_marker_stays_text(reader, prompt):
    example = reader.one({"prompt": prompt, "completion": "Yes."})
    assert reader.count(example, "<|end|>") == 2 and prompt in reader.text(example)


@pytest.mark.parametrize("name", sorted(ANSWERS.keys() - {"falcon-11b"}))  # which writes no marker at all
def test_each_stock_templates_own_prompt_is_refused(name, tmp_path):
    reader = with_stock(name, tmp_path)
    template = choose_template(DataConfig(""), reader.tokenizer, datetime.now())
    prompt = template.render(read({"messages": [U]}, "prompts"), "", prompt=True)
    with pytest.raises(UserError, match=r"Set data.chat_template=none"):
        reader.one({"prompt": prompt, "completion": "Tin."})


PREFERENCES = {
    "preference-parts.jsonl": ({"messages": "chosen_messages"}, lambda row: row["chosen_messages"][-1]["content"][0]),
    "preference-sharegpt.json": ({"prompt": "{conversations}", "response": "{chosen}"}, lambda row: row["chosen"]),
}


@pytest.mark.parametrize("file", PREFERENCES)
def test_the_chosen_answers_of_public_preference_data(file, tiny, tmp_path):
    settings, chosen = PREFERENCES[file]
    reader = Reader(tiny, tmp_path)
    reader.path = real(f"newer/data/{file}")
    stored = reader.path.read_bytes()
    rows = json.loads(stored) if file.endswith(".json") else map(json.loads, stored.splitlines())
    for example, row in zip(reader.read(max_length=10**6, **settings), rows, strict=True):
        assert reader.spans(example) == [chosen(row)["value"] + "<|end|>"]


def test_parts_that_pandas_printed_into_a_csv_are_refused_and_other_lists_are_answers(reader, tmp_path):
    def write(answer):
        with reader.path.open("w", newline="") as file:
            csv.writer(file).writerows([["prompt", "completion"], ["Metal?", answer]])

    reader.path = tmp_path / "rows.csv"
    for parts in ([{"text": "Tin."}], [{"type": "text", "text": "It's tin."}], [{"text": "'\"", "type": "text"}]):
        write(parts)
        with pytest.raises(UserError, match=r"rows\.csv:2: `completion` holds parts as Python prints them"):
            reader.read()
    entities = [{"text": "Oslo", "label": "city"}]
    write(entities)
    assert reader.spans(reader.read()[0]) == [f"{entities}<|end|>"]
