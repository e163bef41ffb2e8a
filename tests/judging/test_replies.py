"""What a template teaches a model to write is read back as the turn that it was made from."""

from pathlib import Path

import pytest

from minitune import UserError
from minitune.scorers.calls import calls_in
from minitune.scorers.reply import read_reply
from tests.data.families import OWN
from tests.data.templates import STOCK, Writer, answer, call, reply, source_of, user
from tests.data.test_template_limits import templates_at_hand

ARGUMENTS = {
    "part": 'a "b", {c}: d\nü',
    "code": "007",
    "word": "False",
    "size": "2",
    "n": 2.5,
    "ok": False,
    "flags": [True, "x"],
    "inner": {"name": "y", "arguments": 1},
}
KINDS = {str: "string", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": KINDS[type(value)], "description": "It."} for key, value in ARGUMENTS.items()}
PROPERTIES["flags"]["items"] = {"type": "string"}
PROPERTIES["inner"]["properties"] = {}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": SCHEMA}}]
MENTION = 'Not <tool_call>{"name": "other", "arguments": {}}</tool_call> yet.'


def writer_for(name, folder):
    return Writer(folder, name.read_text() if isinstance(name, Path) else OWN.get(name) or source_of(name))


def taught(writer, messages, tools=None):
    """The last turn's prompt and completion, as text."""
    branch = writer.branches(*messages, tools=tools)[-1]
    start, end = branch.answers[-1]
    return branch.text[:start], branch.text[start:end]


def read(writer, prompt, completion, tools=None, **options):
    encode = writer.tokenizer.encode
    stops = [writer.tokenizer.id_of(token) for token in writer.encoder.template.stop_tokens]
    return read_reply(encode(prompt), encode(completion), stops, writer.encoder, tools, **options)


@pytest.mark.parametrize("name", ["channels", "parts", *templates_at_hand()])
def test_a_turn_is_read_back_as_it_was_given(name, tmp_path):
    if getattr(name, "stem", "").startswith("inkling"):
        pytest.skip("it ends a thought with its stop token")
    arguments = ARGUMENTS | ({"part": "a bolt"} if "lfm2_2_5" in str(name) else {})  # some of those escape no text
    n_read = 0
    for reasoning in (None, MENTION):
        calling = call(1, reasoning)
        calling["tool_calls"][0]["function"]["arguments"] = arguments
        for turn, tools in ((answer("It is 4.", reasoning), None), (calling, TOOLS), (calling, None)):
            try:
                writer = writer_for(name, tmp_path)
                found = read(writer, *taught(writer, [user("Q"), turn], tools), TOOLS)
            except UserError:  # the template has no place for this turn
                continue
            n_read += 1
            assert found.reasoning == (reasoning or "")
            if turn is calling:
                assert found.calls == [("stock", arguments)] and found.message["tool_calls"]
            else:
                assert found.answer == "It is 4." and "tool_calls" not in found.message
    assert n_read or name not in [*OWN, *STOCK] or "tool-use" in name


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "False", False),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1, None]", [1, None]),
        ({}, "__import__('os')", "__import__('os')"),
    ],
)
def test_an_argument_between_tags_has_the_type_of_its_schema(schema, written, value):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    (found,) = calls_in(f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>", tools)
    assert repr(found.arguments) == repr({"x": value})


@pytest.mark.parametrize("thought", ["", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"])
@pytest.mark.parametrize("constraint", [" <|constrain|>json", "<|constrain|>JSON", " json"])
def test_gpt_osss_final_header_may_have_a_constraint(thought, constraint, tmp_path):
    writer = writer_for("channels", tmp_path)
    found = read(writer, writer.prompt(user("Q")), f'{thought}<|channel|>final{constraint}<|message|>{{"a": 1}}')
    assert found.answer == '{"a": 1}' and found.reasoning == ("Hm." if thought else "")


@pytest.mark.parametrize("name", ["channels", "thoughts", "parts", "gemma-4-31b", "qwen3.5-think", "qwen3"])
def test_reasoning_that_is_cut_off_has_no_answer_and_no_call(name, tmp_path):
    writer = writer_for(name, tmp_path)
    for before in ([user("Q")], [user("Q"), call(1, "Ask."), reply(1)]):
        prompt, completion = taught(writer, [*before, answer("5", f"{MENTION} It is 4, or")], TOOLS)
        found = read(writer, prompt, completion.partition(", or")[0])
        assert (found.reasoning, found.answer, found.calls) == (f"{MENTION} It is 4", "", [])
        assert found.content.startswith("<think>") and "</think>" not in found.content


def test_special_tokens_are_left_out_unless_they_are_expected(tmp_path):
    writer = writer_for("plain", tmp_path)
    written = "<think>Hm<s></think>It<|user|> is<|tool|>.<|end|>"
    assert read(writer, "Q", written).content == "<think>Hm</think>It is."
    assert read(writer, "Q", written, expected="It is<|tool|>.").answer == "It is<|tool|>."


def test_reasoning_keeps_its_own_tags_under_a_template_that_writes_it_only_beside_calls(tmp_path):
    source = source_of("gemma-4-31b")
    assert source.count("if thinking_text and ") == 1
    (tmp_path / "first").mkdir()
    first = Writer(
        tmp_path / "first", source.replace("if thinking_text and ", "if thinking_text and message.tool_calls and ")
    )
    for messages in ([answer("A", "R")], [call(1, "R")], [call(1, "R"), reply(1), answer("A", "S")]):
        expected = taught(Writer(tmp_path, source), [user("Q"), *messages], TOOLS)
        assert taught(first, [user("Q"), *messages], TOOLS) == expected
