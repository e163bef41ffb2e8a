"""Public data files under stock templates, each by name, against transformers' rendering.

The expected spans come from what each template is known to write around an answer, read from its source.
"""

import json

import pytest

from minitune import UserError
from minitune.config import Source
from tests.data.helpers import ANSWERS, Reader, with_stock
from tests.support import real

FILES = ["alpaca-style.json", "dolly.json", "gsm8k-test.jsonl", "gsm8k-train.jsonl", "guanaco-text.jsonl"]
FILES += ["openai-chat.jsonl", "openai-tools.jsonl", "reasoning-parts.jsonl", "sharegpt-tools.json", "sharegpt.json"]
WITH_TOOLS = ["openai-tools.jsonl", "reasoning-parts.jsonl", "sharegpt-tools.json"]
TOOL_TEMPLATES = ["llama-3.1", "qwen2.5", "qwen3"]
REFUSALS = {
    **{
        (file, name): "drops the list of tools|refuses this chat"
        for file in WITH_TOOLS
        for name in ANSWERS
        if name not in TOOL_TEMPLATES
    },
    ("reasoning-parts.jsonl", "llama-3.1"): "drops the reasoning beside the tool calls|only supports single tool-calls",
    ("openai-chat.jsonl", "mistral-7b-instruct-v0.1"): "roles must alternate",  # it has no system turn
    ("openai-chat.jsonl", "llama-2-chat"): "roles must alternate",  # line 4 has no user turn
}


def call(value):
    function = json.loads(value) if isinstance(value, str) else value["function"]
    arguments = function["arguments"]
    return {
        "type": "function",
        "function": {
            "name": function["name"],
            "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
        },
    }


def for_transformers(row):
    """The row's messages and tools, by a reading of each file's own format."""
    if "question" in row or "instruction" in row:
        prompt = [row.get("question") or row["instruction"], row.get("input") or row.get("context")]
        answer = row.get("answer") or row.get("output") or row["response"]
        return [
            {"role": "user", "content": "\n\n".join(filter(None, prompt))},
            {"role": "assistant", "content": answer},
        ], None
    messages = []
    for turn in row.get("conversations", []):
        role = {"human": "user", "observation": "tool"}.get(turn["from"], "assistant")
        calls = {"content": "", "tool_calls": [call(turn["value"])]} if turn["from"] == "function_call" else {}
        messages.append({"role": role, "content": turn["value"]} | calls)
    for turn in row.get("messages", []):
        content, calls = turn.get("content") or "", turn.get("tool_calls", [])
        if isinstance(content, list):
            parts = {
                kind: [part["value"] for part in content if part["type"] == kind]
                for kind in ("reasoning", "text", "tool_call")
            }
            thought = "".join(f"<think>\n{text.strip()}\n</think>\n\n" for text in parts["reasoning"])
            content, calls = thought + "".join(parts["text"]), parts["tool_call"]
        messages.append(
            {"role": turn["role"], "content": content} | ({"tool_calls": [*map(call, calls)]} if calls else {})
        )
    tools = json.loads(row["tools"] or "[]") if isinstance(row.get("tools"), str) else row.get("tools", [])
    return messages, [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def expected_spans(name, messages, text):
    if name in TOOL_TEMPLATES:  # between each assistant header and the next end-of-turn token
        header, stop = (
            ("assistant<|end_header_id|>\n\n", "<|eot_id|>")
            if "llama" in name
            else ("<|im_start|>assistant\n", "<|im_end|>")
        )
        return [turn.split(stop)[0] + stop for turn in text.split(header)[1:]]
    answers = [m["content"] for m in messages if m["role"] == "assistant"]
    return [ANSWERS[name].format(answer.strip() if name.startswith("llama") else answer) for answer in answers]


@pytest.mark.parametrize("limit", [12, pytest.param(None, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.parametrize("file", FILES)
def test_every_file_under_every_template(file, name, limit, tmp_path):
    reader, path = with_stock(name, tmp_path), real(f"data/{file}")
    settings = {"prompt": "{question}", "response": "{answer}"} if "gsm8k" in file else {}
    if name in ("qwen3", "deepseek-r1-distill"):  # they rewrite earlier turns, which test_branches.py is about
        settings["earlier_reasoning"] = "drop"
    reader.path = (Source(str(path), limit=limit),)
    if (file, name) in REFUSALS:
        with pytest.raises(UserError, match=rf"{file}:\d+: the chat template in .*({REFUSALS[file, name]})"):
            reader.read(max_length=10**6, **settings)
        return
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    rows = json.loads(path.read_bytes()) if file.endswith(".json") else map(json.loads, path.read_bytes().splitlines())
    for example, row in zip(reader.read(max_length=10**6, **settings), list(rows)[:limit], strict=True):
        if "text" in row:
            assert example.tokens.tolist() == theirs.encode(row["text"] + "</s>") and example.supervised[1:].all()
            continue
        messages, tools = for_transformers(row)
        if name == "qwen3" and messages[-1]["content"].count("</think>") > 1:  # its template would lose some of that
            assert reader.spans(example)[-1] == messages[-1]["content"] + "<|im_end|>"
            continue
        text = theirs.apply_chat_template(messages, tools=tools, tokenize=False)
        assert reader.text(example) == text and example.tokens.tolist() == theirs.encode(text), example.source
        assert reader.spans(example) == expected_spans(name, messages, text), example.source


def test_smollm2s_template_drops_tools_and_is_named(smol, tmp_path):
    reader = Reader(smol, tmp_path)
    reader.path = real("data/openai-tools.jsonl")
    with pytest.raises(
        UserError, match=r"openai-tools.jsonl:1: the chat template in the model's tokenizer_config.json drops"
    ):
        reader.read()
