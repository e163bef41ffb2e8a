"""The cost of a chat grows no faster than its turns."""

import cProfile
import json
import tracemalloc

import pytest

from minitune import UserError
from minitune.config.objectives import GrpoConfig
from minitune.data import pieces
from minitune.data.messages import Chat
from minitune.data.templates.template import ChatTemplate
from tests.data.helpers import reader_for
from tests.data.templates import SMALL, STOCK, SYSTEM, TOOLS, Writer, answer, call, reply, source_of, user
from tests.support import slow_but

ROUNDS = {
    "plain": lambda n: [user(f"Q{n}"), answer(f"A{n}")],
    "reasoning": lambda n: [user(f"Q{n}"), answer(f"A{n}", f"R{n}")],
    "quotes": lambda n: [user(f"Q{n} </s>"), answer(f"</s>A{n}")],
    "tools": lambda n: [user(f"Q{n}"), call(n), reply(n), answer(f"A{n}")],
    "agent": lambda n: [call(n, f"R{n}"), reply(n)],
    "empty replies": lambda n: [call(n), reply(n, "")],
    "objects": lambda n: [call(n), reply(n, json.dumps([n])) | {"content_value": [n]}],
}
WITH_TOOLS = ["llama-3.1", "qwen2.5", "qwen3", "qwq", "qwen3-thinking-2507", "mistral-nemo", "hermes-3-tool-use"]


def long_chat(kind, turns):
    first = ROUNDS[kind](0)
    messages = [message for n in range(turns // len(first)) for message in ROUNDS[kind](n)]
    return messages if first[0]["role"] == "user" else [SYSTEM, user("Go"), *messages, answer("Done")]


@pytest.fixture
def rendered(monkeypatch):
    """The length of each text that a template writes."""
    lengths = []
    render = ChatTemplate.render

    def counted(*args, **kwargs):
        text = render(*args, **kwargs)
        lengths.append(len(text))
        return text

    monkeypatch.setattr(ChatTemplate, "render", counted)
    return lengths


@pytest.mark.parametrize("name", slow_but([*SMALL, "qwen3", "mistral-nemo"], [*SMALL, *WITH_TOOLS]))
def test_ten_times_the_turns_is_ten_times_the_rendering(name, rendered, tmp_path):
    writer = Writer(tmp_path, source_of(name))
    for kind in ROUNDS:
        costs = []
        for turns in (20, 20, 200):  # the first fills the caches
            rendered.clear()
            writer.render(*long_chat(kind, turns), tools=TOOLS)
            costs.append(sum(rendered))
        assert costs[2] < 11 * costs[1], kind


@pytest.mark.parametrize(
    "case", slow_but([("quotes", 40)], [("quotes", 40), *((kind, 200) for kind in ROUNDS)]), ids=str
)
def test_ten_times_the_turns_is_ten_times_the_calls_and_the_memory(case, tmp_path):
    kind, turns = case
    writer = Writer(tmp_path, SMALL["opens"])
    costs = []
    for messages in (long_chat(kind, turns), long_chat(kind, 10 * turns)):
        with cProfile.Profile() as profile:
            writer.render(*messages, tools=TOOLS)
        tracemalloc.start()
        writer.render(*messages, tools=TOOLS)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        costs.append((sum(entry.callcount for entry in profile.getstats()), peak))
    assert all(more < 12 * fewer for fewer, more in zip(*costs, strict=True)), costs


def test_a_template_that_numbers_its_prompts(tmp_path):
    turn = "{% if m.role == 'assistant' %}{{ loop.index }}:{% endif %}{{ m.content }}<|end|>"
    prompt = "{{ (messages | length + 1) ~ ':' if add_generation_prompt }}"
    found = Writer(tmp_path, "{% for m in messages %}" + turn + "{% endfor %}" + prompt).render(*long_chat("plain", 40))
    assert [found.text[start:end] for start, end in found.answers] == [f"A{n}<|end|>" for n in range(20)]


@pytest.mark.parametrize("name", ["plain", "opens", "keeps", "replies", "qwen3", "llama-3.1"])
def test_a_question_and_its_answer_are_rendered_twice(name, rendered, tmp_path):
    writer = Writer(tmp_path, source_of(name))
    writer.branches(*long_chat("plain", 2))
    rendered.clear()
    writer.branches(*long_chat("plain", 2))
    assert len(rendered) == 2


@pytest.mark.parametrize("name", slow_but(["replies"], ["replies", *STOCK]))
def test_the_limits_leave_room_for_many_turns_and_for_long_ones(name, tmp_path):
    source = source_of(name)
    writer = Writer(tmp_path, source)
    tools = TOOLS if "tools" in source and name != "smollm3" else None
    messages = long_chat("tools" if tools else "plain", 2000)
    assert "A499" in writer.encoder.template.render(Chat(messages, tools), "rows.jsonl:1")
    found = writer.render(user("é " * 2_500_000), answer("word\n" * 1_000_000, "Hm"), tools=tools)
    assert len(found.text) > 10_000_000


def test_branches_that_begin_alike_are_tokenised_once(tmp_path, monkeypatch):
    reader = reader_for(tmp_path, chat_template=SMALL["keeps"])
    encode_many = reader.tokenizer.vocabulary.encode_many
    sizes = []
    monkeypatch.setattr(pieces, "PIECE", 200)
    monkeypatch.setattr(
        reader.tokenizer.vocabulary, "encode_many", lambda texts: sizes.extend(map(len, texts)) or encode_many(texts)
    )
    costs = []
    for turns in (20, 200):
        sizes.clear()
        messages = [turn for n in range(turns) for turn in (user(f"Question {n}"), answer(f"Answer {n}", "Hm"))]
        assert reader.one({"messages": messages}).n_branches == turns
        costs.append(sum(sizes))
    assert costs[1] < 12 * costs[0]


@pytest.mark.parametrize("setting", [{"samples": 10**6}, {"max_tokens": 10**8}, {"samples": 1000, "max_tokens": 10**5}])
def test_a_group_that_no_gpu_holds_is_refused_at_once(setting):
    with pytest.raises(UserError, match=r"grpo\.samples .* Lower"):
        GrpoConfig(**setting)
