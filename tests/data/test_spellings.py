"""One chat gives the same tokens and spans in every spelling and file format, and no key is dropped unseen."""

import copy
import json
from contextlib import contextmanager

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from minitune import UserError
from minitune.config import DataConfig
from minitune.data.files.record import Record
from minitune.data.notes import Notes
from minitune.data.rows.cells import Cells
from minitune.data.rows.reader import RowReader
from tests.data.helpers import reader_for
from tests.data.spellings import FORMATS, SPELLINGS, TOOL, UNMARKED, Answer, Call, Talk, dumped, thought

TEMPLATE = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson(sort_keys=True) }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content if m.content is string else m.content | tojson }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson(sort_keys=True) }}</call>{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
DATA_KEYS = {"args", "arguments", "input", "json", "response"}  # what is under these is the user's own, of any shape
LOG_KEYS = {"cache_control", "usage", "response_metadata"}

words = st.text("ab é,;\"'\\\t\n{}[]:7", min_size=1, max_size=8).map(lambda text: f"a{text}z")
objects = st.fixed_dictionaries({"part": words}, optional={"count": st.integers(0, 99)})
results = words | st.fixed_dictionaries({"count": st.integers(0, 99)})
calls = st.lists(st.builds(Call, st.just("call00001"), objects, results), min_size=1, max_size=2).map(tuple)
maybe_words = st.just("") | words
calling = st.builds(Answer, maybe_words, maybe_words, calls, st.booleans())
answering = st.builds(Answer, words, maybe_words, st.just(()), st.booleans())
answers = st.builds(lambda first, last: [*first, last], st.lists(calling, max_size=2), answering)
talks = st.builds(Talk, maybe_words, st.lists(st.tuples(words, answers), min_size=1, max_size=3))
talks = talks.filter(lambda talk: any(answer.learned for answer in talk.answers))

TWO_CALLS = (Call("call00001", {"part": "bolt"}, {"count": 3}), Call("call00002", {"part": "nut"}, "None."))
WITH_CALLS = Talk("Be brief.", [("Bolts?", [Answer("", "Look.", TWO_CALLS), Answer("Three.", "So.")])])
WITHOUT_CALLS = Talk("Be brief.", [("2+2?", [Answer("4")]), ("A metal?", [Answer("Tin.", "Hm.")])])


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return reader_for(tmp_path_factory.mktemp("spellings"), chat_template=TEMPLATE)


def expected(talk):
    """The text and its spans, written out from the chat itself."""
    tools = json.dumps([{"type": "function", "function": TOOL}], sort_keys=True)

    def turn(role):
        return lambda text: [f"<|turn|>{role}\n{text}<|end|>\n"]

    def said(answer):
        functions = [{"arguments": dict(sorted(c.arguments.items())), "name": "stock"} for c in answer.calls]
        return thought(answer) + answer.text + "".join(f"<call>{dumped(function)}</call>" for function in functions)

    def replies(calls):
        return [turn("tool")(dumped(call.result))[0] for call in calls]

    turns = talk.turns(turn("user"), lambda answer: turn("assistant")(said(answer)), replies, turn("system"))
    text = "".join((turn("tools")(tools) if talk.calls else []) + turns)
    return text, [said(answer) + "<|end|>" for answer in talk.answers if answer.learned]


def rows_of(talk):
    for name, (write, can_write, options) in SPELLINGS.items():
        if can_write is None or can_write(talk):
            yield name, write(talk), options


@contextmanager
def stored(reader, row, file_format):
    usual = reader.path
    reader.path = FORMATS[file_format](row, usual.parent)
    try:
        yield
    finally:
        reader.path = usual


def check(reader, talk, formats_for):
    text, spans = expected(talk)
    tokens = reader.tokenizer.encode(text)
    for number, (name, row, options) in enumerate(rows_of(talk)):
        for file_format in formats_for(number):
            with stored(reader, row, file_format):
                (got,) = reader.read(max_length=10**5, **options)
            assert (reader.text(got), reader.spans(got)) == (text, spans), (name, file_format)
            assert got.tokens.tolist() == tokens, (name, file_format)


@pytest.mark.parametrize("talk", [WITH_CALLS, WITHOUT_CALLS], ids=["with calls", "without"])
def test_every_spelling_in_every_format(reader, talk):
    check(reader, talk, lambda number: FORMATS)


@settings(max_examples=15)
@given(talks, st.integers(0, len(FORMATS) - 1))
def test_any_chat_in_every_spelling(reader, talk, shift):
    """The formats take turns."""
    check(reader, talk, lambda number: [list(FORMATS)[(number + shift) % len(FORMATS)]])


@pytest.mark.slow
@settings(max_examples=25)
@given(talks)
def test_any_chat_in_every_spelling_and_format(reader, talk):
    check(reader, talk, lambda number: FORMATS)


def objects_in(value):
    """Each message, wrapper, part and call."""
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)
    elif isinstance(value, dict):
        yield value
        for key, item in value.items():
            is_result = key == "content" and value.get("role") == "tool" and isinstance(item, dict)
            if key not in DATA_KEYS | LOG_KEYS and not is_result:
                yield from objects_in(item)


def with_one_more_key(row, value):
    """The row, again and again, with the key in another of its objects each time."""
    columns = [column for column in row if "tool" not in column]
    for number in range(len(list(objects_in([row[column] for column in columns])))):
        changed = copy.deepcopy(row)
        list(objects_in([changed[column] for column in columns]))[number]["aside"] = value
        yield changed


@settings(max_examples=5)
@given(talks, words | objects | st.lists(words, min_size=1, max_size=2) | st.booleans())
@example(WITH_CALLS, "Tin.")
@example(WITHOUT_CALLS, ["Tin."])
def test_an_unknown_key_that_holds_content_is_an_error(talk, value):
    for _, row, options in rows_of(talk):
        rows = RowReader(DataConfig("", **options), UNMARKED, "answers")
        rows.begin_file("rows.jsonl:1", [Record(1, row)])
        for changed in with_one_more_key(row, value):
            with pytest.raises(UserError, match=r"rows.jsonl:1: .*the key `aside`.*data.ignore_keys"):
                rows.read(Cells(Record(1, changed), "rows.jsonl:1", Notes()))


@pytest.mark.parametrize(("value", "ignored"), [("Tin.", ("aside",)), (None, ()), ([], ()), ({"a": ""}, ())])
@pytest.mark.parametrize("talk", [WITH_CALLS, WITHOUT_CALLS], ids=["with calls", "without"])
def test_an_ignored_or_empty_key_changes_nothing(reader, talk, value, ignored):
    for name, row, options in rows_of(talk):
        rows = [row, *with_one_more_key(row, value)]
        for number, got in enumerate(reader.read(rows, ignore_keys=ignored, **options)):
            assert (reader.text(got), reader.spans(got)) == expected(talk), (name, rows[number])
