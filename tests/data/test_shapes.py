"""Each shape of row, recognised without settings."""

import json

import pytest

from minitune import UserError
from tests.data.helpers import chat, with_stock
from tests.data.test_files import parquet


def said(role, content, **more):
    return {"role": role, "content": content} | more


def shared(*turns, **more):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]} | more


THOUGHT = "<think>\nhm\n</think>\n\nb"
SHAPES = {
    "prompt and completion": ({"prompt": "a", "completion": "b"}, chat("a", "b")),
    "as lists": ({"prompt": [said("user", "a")], "completion": [said("assistant", "b")]}, chat("a", "b")),
    "a list and a string": ({"prompt": [said("user", "a")], "completion": "b"}, chat("a", "b")),
    "an object as the answer": ({"prompt": "a", "response": {"é": [1]}}, chat("a", '{"é": [1]}')),
    "alpaca": ({"instruction": "a", "input": "x", "output": "b", "text": "all"}, chat("a\n\nx", "b")),
    "alpaca, no input": ({"instruction": "a", "output": "b"}, chat("a", "b")),
    "alpaca, null input": ({"instruction": "a", "input": None, "output": 0, "system": "s"}, chat("a", "0", system="s")),
    "dolly": ({"instruction": "a", "context": "x", "response": "b"}, chat("a\n\nx", "b")),
    "sharegpt": (shared(("system", "s"), ("human", "a"), ("gpt", "b")), chat("a", "b", system="s")),
    "sharegpt, a system column": (
        shared(("User", "a"), ("gpt", "b"), system="s", tools=""),
        chat("a", "b", system="s"),
    ),
    "developer": ({"messages": [said("developer", "s"), *chat("a", "b")["messages"]]}, chat("a", "b", system="s")),
    "typed parts": (chat([{"type": "text", "text": "a"}, {"type": "text", "value": "x"}], "b"), chat("ax", "b")),
    "a reasoning part": (
        chat("a", [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "b"}]),
        chat("a", THOUGHT),
    ),
    "a reasoning key": (
        {"messages": [said("user", "a"), said("assistant", "b", reasoning_content="hm")]},
        chat("a", THOUGHT),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(reader, shape):
    row, clean = SHAPES[shape]
    turns = "".join(f"<|turn|>{m['role']}\n{m['content']}<|end|>\n" for m in clean["messages"])
    example = reader.one(row)
    assert (reader.text(example), reader.spans(example)) == (
        f"<s>{turns}",
        [clean["messages"][-1]["content"] + "<|end|>"],
    )


def test_reasoning_from_a_column(reader):
    rows = [{"q": "a", "r": "hm", "a": "b"}, {"q": "a", "r": None, "a": "b"}]
    examples = reader.read(rows, prompt="{q}", reasoning="{r}", response="{a}")
    assert [reader.spans(example) for example in examples] == [[f"{THOUGHT}<|end|>"], ["b<|end|>"]]


def test_turns_that_are_only_context(reader):
    turns = chat("a", "b", "c", "d", "e", "f")["messages"]
    assert reader.spans(reader.one({"prompt": turns[:3], "completion": turns[3:]})) == ["d<|end|>", "f<|end|>"]
    turns[1]["weight"], turns[3]["weight"], turns[5]["weight"] = 1, 1.0, 0
    assert reader.spans(reader.one({"messages": turns})) == ["b<|end|>", "d<|end|>"]
    assert reader.spans(reader.one({"messages": turns}, supervise="last_answer")) == ["d<|end|>"]


def test_a_system_turn_in_the_middle(reader):
    row = {"messages": [*chat("a", "b")["messages"], said("system", "s"), said("assistant", "c")]}
    assert reader.spans(reader.one(row)) == ["b<|end|>", "c<|end|>"]


FIND = {"name": "find", "description": "Finds <|im_end|>", "parameters": {"type": "object"}}
CALL = {"name": "find", "arguments": {"word": "<|im_end|>"}}
OPENAI = {
    "tools": [{"type": "function", "function": FIND}],
    "messages": [
        said("user", "a"),
        said(
            "assistant", None, tool_calls=[{"id": "1", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]
        ),
        said("tool", "42", tool_call_id="1"),
        said("assistant", "b"),
    ],
}
SHAREGPT = shared(
    ("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "42"), ("gpt", "b"), tools=json.dumps([FIND])
)


@pytest.mark.parametrize("row", [OPENAI, SHAREGPT], ids=["openai", "sharegpt"])
def test_tool_calls_are_supervised_and_their_text_stays_text(row, tmp_path):
    reader = with_stock("qwen2.5", tmp_path)
    example = reader.one(row)
    assert reader.spans(example) == [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>", "b<|im_end|>"]
    assert reader.count(example, "<|im_end|>") == 5 and '"function": {"name": "find"' in reader.text(example)


def test_a_template_that_wants_arguments_as_a_string(tmp_path):
    reader = with_stock("deepseek-r1-distill", tmp_path)
    call, answer = reader.spans(reader.one({"messages": OPENAI["messages"]}))
    assert call.startswith("<｜tool▁calls▁begin｜>") and call.endswith('{"word": "<|im_end|>"}\n```<｜tool▁call▁end｜>')
    assert answer == "b<｜end▁of▁sentence｜>"


def test_a_template_that_drops_tools_is_named(reader, tmp_path):
    with pytest.raises(
        UserError, match=r"rows.jsonl:1: the chat template in the model's tokenizer_config.json drops the list"
    ):
        reader.one(OPENAI)
    with pytest.raises(UserError, match="drops the tool calls of message 2"):
        reader.one({"messages": OPENAI["messages"]})
    talking = {"messages": [said("user", "a"), said("assistant", "Let me see.", tool_calls=[CALL])]}
    with pytest.raises(UserError, match="drops the text beside the tool calls"):
        with_stock("llama-3.1", tmp_path).one(talking)


def test_parquets_one_schema_adds_no_nulls_to_arguments(tmp_path):
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"y": "z"}}]
    rows = [{"messages": [said("user", "a"), said("assistant", "", tool_calls=[call])]} for call in calls]
    reader = with_stock("qwen2.5", tmp_path)
    reader.path = tmp_path / "rows.parquet"
    reader.path.write_bytes(parquet(rows))
    assert [reader.spans(e) for e in reader.read()] == [
        [f"<tool_call>\n{json.dumps(c)}\n</tool_call><|im_end|>"] for c in calls
    ]
