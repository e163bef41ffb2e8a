"""Templates with a place of their own for reasoning, and with a stop token of their own for calls."""

import json

import pytest

from minitune import UserError
from minitune.data.tokenizer.tokenizer import stop_ids
from minitune.io.hub import ModelFiles
from tests.data.families import CHANNELS, PARTS, THOUGHTS, template_of
from tests.data.templates import SMALL, TOOLS, Writer, answer, call, reply, small, user

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = ' to=functions.stock<|channel|>commentary json<|message|>{"part": "bolt 1"}<|call|>'
ASKED = "<|turn>user\nHi<turn|><|turn>model\n"


def spans(writer, *messages, **options):
    found = writer.render(*messages, **options)
    return [found.text[start:end] for start, end in found.answers]


def two_calls(turn):
    price = {"id": "id0000002", "type": "function", "function": {"name": "price", "arguments": {"part": "nut"}}}
    return turn | {"tool_calls": [*turn["tool_calls"], price]}


@pytest.mark.parametrize(
    ("template", "written", "end"),
    [
        (CHANNELS, f"{ANALYSIS}Hm{NEXT}{FINAL}Yes", "<|return|>"),
        (CHANNELS, f"{FINAL}Yes", "<|return|>"),
        (THOUGHTS, "<|channel>thought\nHm\n<channel|>Yes", "<turn|>"),
        (PARTS, "[THINK]Hm[/THINK]Yes", "</s>"),
    ],
    ids=["analysis", "final", "thought", "THINK"],
)
def test_what_a_model_wrote_is_read_back_as_the_same_tokens(template, written, end, tmp_path):
    writer = Writer(tmp_path, template, template_vars={"enable_thinking": True})
    example = writer.encode(writer.render(user("Hi"), answer(written)))
    assert example.tokens[example.supervised].tolist() == writer.tokenizer.encode(written + end)
    assert not writer.said
    history = [user("Hi"), answer("Yes", "Hm" if "Hm" in written else None), user("So?")]
    assert writer.prompt(user("Hi"), answer(written), user("So?")) == writer.prompt(*history)
    assert "<think>" not in writer.prompt(*history)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Hm\n</think>\n\nYes", "[THINK]Hm[/THINK]Yes"),
        ("<think>\n\n</think>\n\nYes", "Yes"),
        ("<think>Hm</think>End with </think>.", "[THINK]Hm[/THINK]End with </think>."),
        ("End with `</think>`.", "End with `</think>`."),
        ("Write <think>it</think>.", "Write <think>it</think>."),
    ],
)
def test_tags_that_an_answer_speaks_of_are_no_reasoning(content, expected, tmp_path):
    assert spans(Writer(tmp_path, PARTS), user("Hi"), answer(content)) == [expected + "</s>"]


def test_a_closing_tag_after_another_opening_is_no_reasoning(tmp_path):
    assert spans(Writer(tmp_path, THOUGHTS), user("Hi"), answer("Use <|channel>x<channel|>.")) == [
        "Use <|channel>x<channel|>.<turn|>"
    ]


def test_a_turn_that_opens_its_chat_starts_after_the_system_turn_and_the_tools(tmp_path):
    writer = Writer(tmp_path, CHANNELS)
    assert spans(writer, call(1), reply(1), answer("Yes"), tools=TOOLS) == [CALL, f"{FINAL}Yes<|return|>"]
    assert spans(writer, answer("Yes", "Hm")) == [f"{ANALYSIS}Hm{NEXT}{FINAL}Yes<|return|>"]


def test_an_opening_answer_whose_reasoning_is_dropped_is_found_by_its_header(tmp_path):
    chat = [answer("Hello", "Hm"), user("Hi"), answer("Yes", "Hm")]
    assert spans(Writer(tmp_path, SMALL["keeps"]), *chat, tools=TOOLS)[0] == "Hello<|end|>"
    found = spans(Writer(tmp_path, PARTS), call(1), reply(1), answer("Yes"), tools=TOOLS)
    assert found == ['[TOOL_CALLS]stock[ARGS]{"part": "bolt 1"}</s>', "Yes</s>"]


def test_reasoning_with_no_answer_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"rows.jsonl:1: message 2 has no answer after its reasoning"):
        Writer(tmp_path, CHANNELS).render(user("Hi"), answer("", "Hm"))


def test_a_system_turn_may_name_the_tags_and_reasoning_cannot_end_its_turn(tmp_path):
    writer = Writer(tmp_path, PARTS)
    system = {"role": "system", "content": "Use [THINK] and [/THINK]."}
    example = writer.encode(writer.render(system, user("Hi"), answer("Yes", "Is </s> the end?")))
    assert [(example.tokens == writer.tokenizer.id_of(token)).sum() for token in ("[THINK]", "</s>")] == [2, 1]


def test_the_token_that_closes_a_thought_is_never_learned_as_an_answers_end(tmp_path):
    writer = Writer(tmp_path, CHANNELS)
    found = spans(writer, user("Hi"), answer("No", "No"), user("So?"), answer("Yes", "Hm"), user("Thanks"))
    assert found == [f"{FINAL}No", f"{ANALYSIS}Hm{NEXT}{FINAL}Yes<|return|>"]
    assert "writes no <|return|> after an earlier answer" in writer.said and "drops the reasoning" in writer.said


@pytest.mark.parametrize("name", ["channels", "gpt-oss"])
def test_a_call_that_gets_no_reply_and_loses_its_reasoning(name, tmp_path):
    writer = Writer(tmp_path, template_of(name))
    found = spans(writer, user("Hi"), call(1, "Hm"), answer("No"), answer("Yes"), tools=TOOLS)
    assert found == [CALL, f"{FINAL}No", f"{FINAL}Yes<|return|>"]
    found = spans(writer, user("Hi"), call(1, "Hm"), answer("No"), user("So?"), tools=TOOLS)
    assert found == [f"{ANALYSIS}Hm{NEXT}{CALL}", f"{FINAL}No<|return|>"]


def test_text_beside_a_call_joins_its_reasoning_where_the_template_has_one_place_for_both(tmp_path):
    writer = Writer(tmp_path, CHANNELS)
    turn = call(1) | answer("One moment.", "Hm")
    assert spans(writer, user("Hi"), turn) == [f"{ANALYSIS}Hm\n\nOne moment.{NEXT}{CALL}"]
    assert "writes the text beside a tool call as reasoning" in writer.said
    assert "Hm\n\nOne moment." in writer.prompt(user("Hi"), turn, reply(1))


def test_a_dropped_call_is_an_error_even_if_the_turn_names_its_tool(tmp_path):
    with pytest.raises(UserError, match=r"message 2 but the first\. Give each call a turn of its own"):
        Writer(tmp_path, CHANNELS).render(user("Hi"), two_calls(call(1, "The stock, and the price.")))
    with pytest.raises(UserError, match="drops the tool calls of message 2"):
        Writer(tmp_path, small().replace("m.tool_calls", "[]")).render(user("Hi"), call(1) | answer("The stock:"))


@pytest.mark.parametrize(("name", "form"), [("thoughts", "{}:{}"), ("gemma-4-e", 'response:{}{{value:<|"|>{}')])
def test_replies_with_no_ids_are_named_after_their_own_calls(name, form, tmp_path):
    writer = Writer(tmp_path, template_of(name))
    history = [user("Hi"), two_calls(call(1)), {"role": "tool", "content": "3"}, {"role": "tool", "content": "9"}]
    text = writer.render(*history, answer("Yes")).text
    assert form.format("stock", 3) in text and form.format("price", 9) in text
    assert text.startswith(writer.prompt(*history))


def test_an_empty_thought_in_the_prompt_comes_before_a_plain_answer_alone(tmp_path):
    writer = Writer(tmp_path, THOUGHTS)
    assert writer.shown(user("Hi"), answer("Yes")) == f"{ASKED}<|channel>thought\n<channel|>«Yes<turn|>»"
    assert not writer.said
    assert (
        writer.shown(user("Hi"), answer("Yes", "Hm"))
        == f"<|think|>{ASKED}«<|channel>thought\nHm\n<channel|>Yes<turn|>»"
    )
    assert "follows its prompt for enable_thinking=true" in writer.said

    writer = Writer(tmp_path, THOUGHTS.replace("enable_thinking", "false"))
    assert writer.shown(user("Hi"), answer("Yes", "Hm")) == f"{ASKED}<|channel>thought\n«Hm\n<channel|>Yes<turn|>»"
    assert "follows an open thought instead" in writer.said


def test_a_plain_answer_closes_the_thought_that_its_prompt_opens(tmp_path):
    writer = Writer(tmp_path, THOUGHTS, template_vars={"enable_thinking": True})
    shown = writer.shown(user("Hi"), call(1), reply(1), answer("Yes"))
    assert shown.endswith("<|tool_response>»stock:3<tool_response|><|channel>thought\n«<channel|>Yes<turn|>»")
    assert "trained to close it at once" in writer.said


def test_a_switch_that_is_off_is_reported_and_is_set_only_if_reasoning_would_be_lost(tmp_path):
    template = THOUGHTS.replace("if not enable_thinking", "if false")
    thought = "«<|channel>thought\nHm\n<channel|>Yes<turn|>»"
    writer = Writer(tmp_path, template)
    assert writer.shown(user("Hi"), answer("Yes", "Hm")) == ASKED + thought
    assert "does not ask for reasoning unless enable_thinking=true" in writer.said

    writer = Writer(tmp_path, template.replace("if m.reasoning", "if enable_thinking and m.reasoning"))
    assert writer.shown(user("Hi"), answer("Yes", "Hm")) == "<|think|>" + ASKED + thought
    assert "follows its prompt for enable_thinking=true" in writer.said


def test_a_turn_that_is_only_context_is_not_learned(tmp_path):
    writer = Writer(tmp_path, THOUGHTS)
    context = call(1, "Hm") | {"weight": 0}
    assert spans(writer, user("Hi"), context, reply(1), answer("Yes")) == ["Yes<turn|>"]
    assert not writer.said


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHANNELS, ["<|return|>", "<|call|>", "</s>"]),
        (THOUGHTS, ["<turn|>", "<|tool_response>", "</s>"]),
        (SMALL["plain"], ["<|end|>", "</s>"]),
        (
            small().replace("</call>", "<|call|>").replace("<|end|>", "{{ '<|end|>' if not m.tool_calls }}"),
            ["<|end|>", "</s>"],
        ),
    ],
    ids=["channels", "thoughts", "one for both", "a token after each of several calls"],
)
def test_a_model_stops_after_an_answer_and_after_its_calls(template, expected, tmp_path):
    writer = Writer(tmp_path, template)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [writer.tokenizer.eos]}))
    stops = stop_ids(writer.tokenizer, writer.encoder.template.stop_tokens, ModelFiles(str(tmp_path)))
    assert [writer.tokenizer.decode([stop]) for stop in stops] == expected
