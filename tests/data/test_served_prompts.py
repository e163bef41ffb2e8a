"""Training is on what a server will send."""

import json
import random
import re

import pytest
import tokenizers

from minitune import UserError
from minitune.data.messages import Chat
from minitune.data.notes import Notes
from tests.data.families import FAMILIES, LAST_EOS, spelled
from tests.data.helpers import chat, reader_for
from tests.data.templates import SMALL, STOCK, SYSTEM, TOOLS, Writer, answer, call, reply, small, source_of, user
from tests.support import slow_but

HI = "<|user|>Hi<|end|><|assistant|>"
RESPONSE = user("<tool_response>\n3\n</tool_response>")
CHATS = {
    "one turn": [user("Q1"), answer("A1")],
    "two turns": [user("Q1"), answer("A1"), user("Q2"), answer("A2")],
    "system": [SYSTEM, user("Q1"), answer("A1")],
    "system, two turns": [SYSTEM, user("Q1"), answer("A1"), user("Q2"), answer("A2")],
    "reasoning": [user("Q1"), answer("A1", "R1"), user("Q2"), answer("A2", "R2")],
    "ends in a question": [user("Q1"), answer("A1", "R1"), user("Q2")],
    "reply in tags": [user("Q1"), answer("A1", "R1"), RESPONSE, answer("A2", "R2")],
    "tools, a call": [user("Q1"), call(1)],
    "tools, an answer": [SYSTEM, user("Q1"), call(1), reply(1), answer("A1")],
    "tools, asked twice": [
        user("Q1"),
        call(1),
        reply(1),
        answer("A1"),
        user("Q1"),
        call(2),
        reply(2, ""),
        answer("A2"),
    ],
    "tools, reasoning": [user("Q1"), call(1, "R1"), reply(1), answer("A2", "R2")],
}
IN_ANY_ORDER = ["replies", "calls", "llama-3.1", "qwen2.5", "qwq", "qwen3-thinking-2507", "hermes-3-tool-use"]
THINKS_ON_REQUEST = {"closes": {"thinking": True}, "qwen3.5-nothink": {"enable_thinking": True}}
THINKS_ON_REQUEST["gemma-4-31b"] = {"enable_thinking": True}
WITH_CHANNELS = ["gemma-4-31b", "gemma-4-e", "gpt-oss", "ministral-3-reasoning"]


def in_channel(message, key):
    tagged = re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"])
    return spelled(message | {"reasoning": tagged[1], "content": tagged[2]}, key) if tagged else message


@pytest.mark.parametrize("name", [*SMALL, *STOCK])
def test_the_last_answer_follows_the_prompt_that_transformers_serves(name, tmp_path):
    source = source_of(name)
    writer = Writer(tmp_path, source)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    for kind, messages in CHATS.items():
        tools = TOOLS if "tools" in kind or "tool-use" in name else None
        refusal = None
        if tools and ("tools" not in source or name == "smollm3"):
            refusal = "drops the (list of tools|tool calls)"
        elif messages[0] is SYSTEM and name == "mistral-7b-instruct-v0.1":
            refusal = "roles must alternate"
        if refusal:
            with pytest.raises(UserError, match=refusal):
                writer.render(*messages, tools=tools)
            continue

        rendered = writer.render(*messages, tools=tools)
        last = max(i for i, message in enumerate(messages) if message["role"] == "assistant")
        reasons = "<think>" in messages[last]["content"]
        variables = THINKS_ON_REQUEST.get(name, {}) if reasons else {}
        assert bool(variables) == ("follows its prompt for" in writer.said), kind
        history = messages[:last]
        if (name, kind) == ("closes", "tools, reasoning"):  # or its call would follow </think><think>
            history[1] = call(1)
        if name in WITH_CHANNELS:
            history = [in_channel(message, FAMILIES[name].key) for message in history]
        prompt = theirs.apply_chat_template(history, tools, add_generation_prompt=True, tokenize=False, **variables)
        start, end = rendered.answers[-1]
        assert rendered.text[:start] == prompt, kind
        assert all(word in rendered.text[start:end] for word in re.findall(r"[AR]\d", messages[last]["content"])), kind
        assert not any("Q" in rendered.text[start:end] for start, end in rendered.answers), kind
        assert not re.search(r"think>\s*<think>", rendered.text), kind


def random_chat(generator):
    """In any order that a chat may have: answers in a row, calls with no reply, empty replies, a last question."""
    messages = [user("Q0.")]
    for n in range(1, generator.choice([2, 3, 4, 6, 18])):
        reasoning = generator.choice([None, f"R{n}."])
        turns = [user(f"Q{n}."), answer(f"A{n}.", reasoning), answer(f"<b>A{n}. ", reasoning), call(n, reasoning)]
        if "tool_calls" in messages[-1]:
            turns += [reply(n - 1, f"Q{n}."), reply(n - 1, "")] * 2
        messages.append(generator.choice(turns))
    return messages if any(message["role"] == "assistant" for message in messages) else [*messages, answer("A9.")]


@pytest.mark.parametrize("name", slow_but(["keeps", "qwen3"], ["keeps", "qwen3", *IN_ANY_ORDER]))
def test_in_any_order_of_turns_each_answer_is_supervised_once_and_nothing_else_is(name, tmp_path):
    writer = Writer(tmp_path, source_of(name))
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    generator = random.Random(0)
    for _ in range(150):
        messages = random_chat(generator)
        if name in ("llama-3.1", "hermes-3-tool-use") and "tool_calls" in messages[-1]:
            messages.append(answer("A99."))  # these refuse reasoning beside a last call
        rendered = writer.render(*messages, tools=TOOLS)
        indices = Chat(messages).answers
        prompt = theirs.apply_chat_template(messages[: indices[-1]], TOOLS, add_generation_prompt=True, tokenize=False)
        assert rendered.text[: rendered.answers[-1][0]] == prompt, messages
        for i, (start, end) in zip(indices, rendered.answers, strict=True):
            expected = r"[QA]\d+\.|bolt \d+"
            assert re.findall(expected, rendered.text[start:end]) == re.findall(expected, str(messages[i])), messages
            assert "assistant" not in rendered.text[start:end], messages


def test_a_plain_answer_closes_the_reasoning_that_its_prompt_opens(tmp_path):
    writer = Writer(tmp_path, SMALL["opens"])
    assert writer.shown(user("Hi"), answer("<b>Yes</b>")) == f"{HI}<think>\n«</think>\n\n<b>Yes</b><|end|>»"
    assert "an answer with no reasoning is trained to close it at once" in writer.said
    assert writer.shown(user("Hi"), answer("Yes", "Hm")) == f"{HI}<think>\n«Hm\n</think>\n\nYes<|end|>»"
    assert not writer.said
    assert writer.shown(user("Hi"), call(1, "Hm"), reply(1)).startswith(f"{HI}<think>\n«Hm\n</think>\n\n<call>")


@pytest.mark.parametrize("content", ["<think>\nHm</think>Yes", "<think>Hm</think>Yes", "Hm</think>Yes"])
def test_a_think_tag_in_the_prompt_is_not_supervised(content, tmp_path):
    assert Writer(tmp_path, SMALL["keeps"]).shown(user("Hi"), answer(content)) == f"{HI}<think>\n«Hm</think>Yes<|end|>»"


@pytest.mark.parametrize("has_switch", [True, False])
def test_reasoning_never_follows_a_prompt_that_has_closed_it(has_switch, tmp_path):
    writer = Writer(tmp_path, SMALL["closes"].replace("thinking", "thinking" if has_switch else "false"))
    assert writer.shown(user("Hi"), answer("Yes")) == f"{HI}</think>«Yes<|end|>»"
    assert not writer.said
    shown = writer.shown(user("Hi"), answer("No", "So"), user("Hi"), answer("Yes", "Hm"))
    assert shown == f"{HI}</think>«No<|end|>»{HI}<think>«Hm\n</think>\n\nYes<|end|>»"
    assert "prompts for no reasoning" in writer.said and "drops the reasoning of an earlier turn" in writer.said
    assert ("thinking=true" in writer.said) == has_switch
    assert writer.shown(user("Hi"), call(1, "Hm")).startswith(f"{HI}<think>«Hm\n</think>\n\n<call>")


def test_an_answer_follows_whatever_its_prompt_ends_in(tmp_path):
    assert Writer(tmp_path, small(prompt="Well,")).shown(user("Hi"), answer("What?")) == f"{HI}Well,«What?<|end|>»"


def test_a_prompt_that_depends_on_how_the_question_ends(tmp_path):
    writer = Writer(tmp_path, small(prompt="{{ '<think></think>' if messages[-1].content.endswith('/quick') }}"))
    assert writer.shown(user("Hi"), answer("Yes")) == f"{HI}«Yes<|end|>»"
    assert writer.shown(user("Hi /quick"), answer("Yes")).endswith("<|assistant|><think></think>«Yes<|end|>»")


def test_a_header_is_not_supervised_where_the_turn_before_it_closes_in_two_ways(tmp_path):
    writer = Writer(tmp_path, small("m.content + ('' if loop.last or m.role != 'user' else ' ')"))
    shown = writer.shown(user("Hi"), answer("No"), user("Hi"), answer("Yes"))
    assert shown == f"<|user|>Hi <|end|><|assistant|>«No<|end|>»{HI}«Yes<|end|>»"


def test_a_reply_in_a_user_turn_keeps_the_reasoning_before_it(tmp_path):
    writer = Writer(tmp_path, SMALL["replies"])
    assert writer.shown(user("Hi"), answer("Look", "So"), RESPONSE, answer("Yes")) == (
        f"{HI}«<think>\nSo\n</think>\n\nLook<|end|>»<|user|>{RESPONSE['content']}<|end|><|assistant|>«Yes<|end|>»"
    )
    assert not writer.said


def test_a_system_turn_that_moves_to_the_last_question(tmp_path):
    writer = Writer(tmp_path, SMALL["moves"])
    shown = writer.shown(SYSTEM, user("Hi"), answer("No"), user("So?"), answer("Yes"))
    assert shown == "<|user|>Hi<|assistant|>«No<|end|>»<|user|>Be brief. So?<|assistant|>«Yes<|end|>»"
    assert not writer.said
    assert "Be brief" not in writer.shown(SYSTEM, user("Hi"), call(1), reply(1), answer("Yes"))
    assert "leaves the system turn out of the prompt" in writer.said


def calls(*specs):
    functions = [{"function": {"name": name, "arguments": {}}} | ({"id": own} if own else {}) for name, own in specs]
    return answer("") | {"tool_calls": functions}


@pytest.mark.parametrize(
    ("ids", "replies"),
    [
        ((None, None), [{"content": "a"}, {"content": "b"}]),
        ((None, None), [{"content": "b", "name": "b"}, {"content": "a", "name": "a"}]),
        (("call_1", 2), [{"content": "b", "tool_call_id": 2}, {"content": "a", "tool_call_id": "call_1"}]),
        (("abcdefghi", "0"), [{"content": "a", "tool_call_id": "abcdefghi"}, {"content": "b"}]),
    ],
)
def test_ids_are_made_up_and_replies_keep_their_calls(ids, replies, tmp_path):
    writer = Writer(tmp_path, SMALL["moves"])
    turn = [user("Hi"), calls(*zip("ab", ids, strict=True)), *({"role": "tool"} | fields for fields in replies)]
    history = [*turn, answer("No"), *turn]
    text = writer.render(*history, answer("Yes")).text
    assert "so they are made up" in writer.said
    called = re.findall(r"([ab]#[a-zA-Z0-9]{9});", text)
    answered = re.findall(r"<\|tool\|>([ab]#[a-zA-Z0-9]{9})<", text)
    assert called == sorted(answered[:2]) + sorted(answered[2:])
    assert len(set(called)) == (3 if "abcdefghi" in ids else 4)
    assert text == Writer(tmp_path, SMALL["moves"]).prompt(*history) + "Yes<|end|>"


def test_a_reply_to_no_call_gets_no_id(tmp_path):
    with pytest.raises(UserError, match="message 3 is a tool's reply, and answers none of the calls"):
        Writer(tmp_path, SMALL["moves"]).render(user("Hi"), calls(("a", "one")), reply(2), answer("Yes"))


@pytest.mark.parametrize("mention", ["", "{% set unused = tools %}"])
def test_a_template_that_ignores_tools_and_joins_arguments_as_text(mention, tmp_path):
    template = small().replace("{{ tools | tojson if tools }}", mention)
    writer = Writer(tmp_path, template.replace("c.function | tojson", "c.function.name + c.function.arguments"))
    with pytest.raises(UserError, match="drops the list of tools"):
        writer.render(user("Hi"), call(1), tools=TOOLS)
    assert 'stock{"part": "bolt 1"}' in writer.prompt(user("Hi"), call(1), reply(1))


@pytest.mark.parametrize("value", [{"count": 3, "of": "it's"}, [1, None]])
@pytest.mark.parametrize("name", ["quotes", "plain", "moves", "llama-3.1", "qwen2.5", "qwen3", "mistral-nemo"])
def test_a_result_that_is_an_object_is_written_as_json_once(name, value, tmp_path):
    writer = Writer(tmp_path, source_of(name))
    history = [user("Hi"), call(1), reply(1, json.dumps(value)) | {"content_value": value}]
    rendered = writer.render(*history, answer("Yes"), tools=TOOLS)
    prompt = rendered.text[: rendered.answers[-1][0]]
    assert json.dumps(value) in prompt and json.dumps(json.dumps(value)) not in prompt
    assert prompt == writer.prompt(*history, tools=TOOLS)
    assert not writer.said


def test_a_template_with_its_own_way_to_write_an_object_gets_the_object(tmp_path):
    as_pairs = "m.content | items | map('join', '=') | join"
    writer = Writer(tmp_path, small(f"{as_pairs} if m.content is mapping else m.content"))
    result = reply(1, '{"count": 3}') | {"content_value": {"count": 3}}
    shown = writer.shown(user("Hi"), call(1), result, answer("Yes"))
    assert shown.endswith("<|end|>»<|tool|>count=3<|end|><|assistant|>«Yes<|end|>»")


def test_variables_come_from_the_config_and_then_from_the_row(tmp_path, capsys):
    template = small(prompt="{{ '<think></think>' if enable_thinking is false }}", start="{{ motto }}")
    writer = Writer(tmp_path, template, template_vars={"enable_thinking": False, "motto": "Go.", "moto": 1})
    assert capsys.readouterr().err.count("never reads") == 1
    assert writer.shown(user("Hi"), answer("Yes")) == f"Go.{HI}<think></think>«Yes<|end|>»"
    assert writer.prompt(user("Hi")) == f"Go.{HI}<think></think>"
    assert writer.shown(user("Hi"), answer("Yes"), enable_thinking=True, mottoo=1) == f"Go.{HI}«Yes<|end|>»"
    assert "never reads `mottoo`, so it changes nothing. Did you mean motto?" in writer.said
    assert writer.prompt(user("Hi"), enable_thinking=True) == f"Go.{HI}"

    example = writer.encode(writer.render(user("Hi"), answer("Yes"), motto="<|end|>"))
    assert (example.tokens == writer.tokenizer.id_of("<|end|>")).sum() == 2


@pytest.mark.parametrize("name", ["messages", "tools", "add_generation_prompt", "eos_token"])
def test_a_variable_cannot_replace_the_chat(name, tmp_path):
    with pytest.raises(UserError, match=f"data.template_vars: `{name}` is given to the template by minitune"):
        Writer(tmp_path, small(), template_vars={name: []})
    with pytest.raises(UserError, match=f"rows.jsonl:1: chat_template_kwargs: `{name}`"):
        writer = Writer(tmp_path, small())
        writer.encoder.render(Chat([user("Hi"), answer("Yes")], None, {name: []}), "rows.jsonl:1", Notes())


def test_a_chat_with_tools_gets_the_template_named_tool_use(tmp_path):
    tool_use = small(start="{% for tool in tools %}<|tools|>{% endfor %}")  # it cannot run without tools
    named = [{"name": "default", "template": small()}, {"name": "tool_use", "template": tool_use}]
    writer = Writer(tmp_path, named)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    messages = [user("Hi"), answer("Yes")]
    for tools in (None, TOOLS):
        text = writer.render(*messages, tools=tools).text
        assert text == theirs.apply_chat_template(messages, tools, tokenize=False)
        assert ("<|tools|>" in text) == bool(tools) and text.startswith(writer.prompt(user("Hi"), tools=tools))

    example = writer.encode(writer.render(user("<|tools|>"), answer("Yes"), tools=TOOLS))
    assert (example.tokens == writer.tokenizer.id_of("<|tools|>")).sum() == 1


def test_calls_end_at_their_own_marker_when_a_later_turn_changes_how_they_are_written(tmp_path):
    """As under gpt-oss's template, which drops the reasoning before a call once an answer follows."""
    source = small("m.content if loop.last or not m.tool_calls")
    source = source.replace("<|end|>", "{{ '<|call|>' if m.tool_calls else '<|end|>' }}")
    shown = Writer(tmp_path, source).shown(user("Hi"), call(1, "Hm."), reply(1), answer("A"), tools=TOOLS)
    function = '{"name": "stock", "arguments": {"part": "bolt 1"}}'
    assert shown.endswith(f"{HI}«<call>{function}</call><|call|>»<|tool|>3<|end|><|assistant|>«A<|end|>»")


@pytest.mark.parametrize("name", ["gemma-4-31b", "gemma-4-e"])
def test_calls_do_not_run_on_through_an_empty_reply_that_is_written_inside_their_turn(name, tmp_path):
    writer = Writer(tmp_path, source_of(name))
    question = user("Q2 [end]")
    found = writer.render(user("Q1"), call(1), reply(1, ""), call(2), reply(2, ""), question, answer("A"), tools=TOOLS)
    calls = [f'<|tool_call>call:stock{{part:<|"|>bolt {n}<|"|>}}<tool_call|><|tool_response>' for n in (1, 2)]
    assert [found.text[start:end] for start, end in found.answers] == [*calls, "A<turn|>"]


# As SmolLM3's: every answer follows an empty thought if thinking is off, and a system turn can switch it off.
MODES = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set empty = '<think></think>' if '/no_think' in system or enable_thinking is false else '' %}"
    "{{ system.replace('/no_think', '').strip() or 'Help.' }}{% for m in messages if m.role != 'system' %}"
    "<|{{ m.role }}|>{{ empty if m.role == 'assistant' }}{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|assistant|>' + empty if add_generation_prompt }}"
)
NO_THINK = {"role": "system", "content": "/no_think"}


def test_a_system_turn_may_be_nothing_but_a_switch(tmp_path):
    writer = Writer(tmp_path, MODES)
    assert writer.shown(NO_THINK, user("Hi"), answer("Yes")) == f"Help.{HI}<think></think>«Yes<|end|>»"
    assert not writer.said
    assert writer.shown(NO_THINK, user("Hi"), answer("Yes", "Hm")).endswith("<think>«\nHm\n</think>\n\nYes<|end|>»")
    assert "follows an open thought instead" in writer.said and "enable_thinking=true" not in writer.said


def test_earlier_reasoning_stays_if_the_prompt_for_thinking_has_room_for_it(tmp_path):
    writer = Writer(tmp_path, MODES, template_vars={"enable_thinking": False})
    turn = f"{HI}«<think>\nHm\n</think>\n\nYes<|end|>»"
    assert writer.shown(*[user("Hi"), answer("Yes", "Hm")] * 2) == "Help." + turn * 2
    assert "enable_thinking=true" in writer.said and "drops" not in writer.said


def test_earlier_reasoning_is_learned_after_a_prompt_that_has_room_for_it(tmp_path):
    writer = Writer(tmp_path, small(prompt="<think>\n\n</think>"))
    shown = writer.shown(user("Hi"), call(1, "Hm"), reply(1), answer("Yes"))
    assert f"{HI}<think>«\nHm" in shown and shown.endswith("</think>«Yes<|end|>»")


def test_a_header_that_swallows_an_answers_first_space_is_not_supervised(tmp_path):
    """Phi-3's markers take the whitespace after them."""
    header = tokenizers.AddedToken("<|assistant|>", rstrip=True, special=True)
    reader = reader_for(tmp_path, special=["<|user|>", header, "<|end|>"], chat_template=LAST_EOS)
    assert reader.spans(reader.one(chat("Hi", " Yes"))) == ["Yes<|end|>"]
