"""Every turn of a chat, as a branch after the prompt that it is served."""

import json
import random
import re
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minitune
from minitune import Backend, Example, UserError
from minitune.cli import main
from minitune.data.chat import ChatWriter
from minitune.data.messages import Chat
from minitune.data.packing import Packing, pack
from minitune.ops import flash_attention
from minitune.ops.backend import FLASH
from tests.data.families import FAMILIES
from tests.data.helpers import reader_for
from tests.data.templates import STOCK, SYSTEM, TOOLS, Writer, answer, call, reply, source_of, user
from tests.data.test_served_prompts import (
    CHATS,
    IN_ANY_ORDER,
    THINKS_ON_REQUEST,
    WITH_CHANNELS,
    in_channel,
    random_chat,
)
from tests.support import EACH_FUSED_PATH, PLAIN, assert_all_close, slow_but
from tests.support.flash import flash_on_cpu
from tests.support.jobs import write_jsonl
from tests.support.tiny import TEMPLATE, load_model, loss_and_gradients, random_examples

FORGETFUL = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1].lstrip()")
LONGER = {
    "three turns": [SYSTEM, user("Q1"), answer("A1"), user("Q2"), answer("A2"), user("Q3"), answer("A3")],
    "some reasoning": [user("Q1"), answer("A1"), user("Q2"), answer("A2", "R2"), user("Q3"), answer("A3")],
    "tools, all reasoning": [user("Q1"), call(1, "R1"), reply(1), answer("A2", "R2"), user("Q3")],
}
LONGER["tools, all reasoning"] += [call(3, "R3"), reply(3), call(4, "R4"), reply(4), answer("A5", "R5")]
NO_PLACE_BESIDE_CALLS = ["llama-3.1", "hermes-3-tool-use", "mistral-nemo"]


def turns_of(writer, messages, tools):
    """Each supervised answer's prompt and text, in order."""
    branches = writer.branches(*messages, tools=tools)
    return [(one.text[:start], one.text[start:end]) for one in branches for start, end in one.answers]


@pytest.mark.parametrize("name", ["keeps", "opens", *STOCK])
def test_each_turn_follows_the_prompt_that_transformers_serves(name, tmp_path):
    source = source_of(name)
    writer = Writer(tmp_path, source)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    for kind, messages in (CHATS | LONGER).items():
        tools = TOOLS if "tools" in kind or "tool-use" in name else None
        try:
            writer.render(*messages, tools=tools)
        except UserError:  # test_served_prompts.py says which
            continue
        for i, (prompt, text) in zip(Chat(messages).answers, turns_of(writer, messages, tools), strict=True):
            history = messages[:i]
            if name in WITH_CHANNELS:
                history = [in_channel(message, FAMILIES[name].key) for message in history]
            variables = THINKS_ON_REQUEST.get(name, {}) if "<think>" in messages[i]["content"] else {}
            served = theirs.apply_chat_template(history, tools, add_generation_prompt=True, tokenize=False, **variables)
            assert prompt == served, (kind, i)
            if "tool_calls" not in messages[i] or name not in NO_PLACE_BESIDE_CALLS:
                assert re.findall(r"[QAR]\d", text) == re.findall(r"[AR]\d", messages[i]["content"]), (kind, i)


@pytest.mark.parametrize("name", slow_but(["qwen3"], ["keeps", "qwen3", *IN_ANY_ORDER]))
def test_in_any_order_of_turns(name, tmp_path):
    writer = Writer(tmp_path, source_of(name), max_length=10**6)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    generator = random.Random(1)
    for _ in range(60):
        messages = [*random_chat(generator), answer("A99.")]
        served = [
            theirs.apply_chat_template(messages[:i], TOOLS, add_generation_prompt=True, tokenize=False)
            for i in Chat(messages).answers
        ]
        assert sorted(prompt for prompt, _ in turns_of(writer, messages, TOOLS)) == sorted(served), messages


def reasoning_chat(n_turns, words=8):
    texts = {kind: [f"{kind}{i} " * words for i in range(n_turns)] for kind in "qra"}
    turns = [[user(q), answer(a, r.strip())] for q, r, a in zip(*texts.values(), strict=True)]
    return [message for pair in turns for message in pair]


def test_a_chat_is_one_example_with_the_update_of_its_turns_as_rows_and_under_half_their_rows(job):
    (job.folder / "forgetful.jinja").write_text(FORGETFUL)
    messages = reasoning_chat(10)
    settings = ["data.prompt=null", "data.response=null", "data.eval=null", "train.steps=1", "train.batch_size=10"]
    settings += ["data.max_length=2048"]
    settings += [f"data.chat_template={job.folder / 'forgetful.jinja'}", "train.optimizer=sgd", "train.micro_tokens=64"]
    write_jsonl(job.data, [{"messages": messages[:end]} for end in range(2, 22, 2)])
    separate = job.train(*settings, "data.supervise=last_answer")
    loss, tokens, rows = (job.metrics(key)[0] for key in ("loss", "tokens", "computed_tokens"))

    write_jsonl(job.data, [{"messages": messages}])
    assert_all_close(job.train(*settings), separate, 1e-5)
    assert job.metrics("examples") == [1] and job.metrics("tokens") == [tokens]
    assert job.metrics("loss") == pytest.approx([loss]) and job.metrics("computed_tokens")[0] < rows / 2


def test_max_length_bounds_a_branch_and_no_turn_far_past_it_is_rendered(tmp_path, capsys, monkeypatch):
    reader = reader_for(tmp_path, chat_template=FORGETFUL)
    whole = reader.one({"messages": reasoning_chat(4)}).branches
    cut = reader.one({"messages": reasoning_chat(4)}, max_length=len(whole[2]) - 5, too_long="truncate").branches
    assert [len(one) for one in cut] == [len(whole[0]), len(whole[1]), len(whole[2]) - 5]
    assert "cut to data.max_length" in capsys.readouterr().err

    calls = []
    pair = ChatWriter.pair
    monkeypatch.setattr(ChatWriter, "pair", lambda *arguments: calls.append(1) or pair(*arguments))
    assert len(reader.one({"messages": reasoning_chat(300)}, max_length=len(whole[2])).branches) == 3
    assert len(calls) < 20


@pytest.mark.parametrize(
    "settings", [{"earlier_reasoning": "drop"}, {"supervise": "all"}, {"supervise": "last_answer"}]
)
def test_a_chat_stays_one_sequence_if_asked(tmp_path, settings):
    reader = reader_for(tmp_path, chat_template=FORGETFUL)
    example = reader.one({"messages": reasoning_chat(2)}, **settings)
    assert not example.cuts and "r0" not in reader.text(example) and "r1" in reader.text(example)


def test_a_run_from_an_earlier_format_goes_on_with_drop(job, capsys):
    (job.folder / "forgetful.jinja").write_text(FORGETFUL)
    write_jsonl(job.data, [{"messages": reasoning_chat(n)} for n in (2, 3)])
    settings = ["data.prompt=null", "data.response=null", f"data.chat_template={job.folder / 'forgetful.jinja'}"]
    expected = job.train(*settings, "data.earlier_reasoning=drop")
    job.exit_code("--restart", *settings, "data.earlier_reasoning=drop", "train.max_time=0.001s")
    manifest, stored = job.output / "run.json", job.output / "config.yaml"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 4}))
    stored.write_text(stored.read_text().replace("  earlier_reasoning: drop\n", ""))
    assert job.exit_code(*settings) == 0
    assert_all_close(job.saved(), expected, 0)
    assert minitune.load(job.output).evaluate().loss == pytest.approx(job.metrics("eval_loss")[-1], rel=1e-5)

    # A new run asks each turn of its scorers, and previews each.
    job.train(*settings, "eval.metrics=exact_match", "eval.max_tokens=2", "train.samples=1")
    assert len((job.output / "answers" / "step-000000000.jsonl").read_text().splitlines()) == 5
    capsys.readouterr()
    assert main(["preview", "--config", str(job.config), *settings, "--limit", "1"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("q0 q0 q0 q0 q0 q0 q0 q0") == 1 and "r0" in shown and "--- branch 2, after the first" in shown


def tree(n_branches, seed=0):
    """Each branch leaves one trunk at another place."""
    trunk, *ends = random_examples([20 * n_branches] + [9] * n_branches, seed=seed)
    branches = []
    for i, end in enumerate(ends):
        tokens = np.concatenate([trunk.tokens[: 20 * i + 17], end.tokens])
        branches.append(Example(tokens, np.arange(len(tokens)) >= 20 * i + 17))
    return trunk.with_branches(branches)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(1, 400), st.integers(1, 4), st.booleans())
def test_branches_stay_together_and_in_order(sizes, micro_tokens, world_size, share):
    examples = [
        tree(n, seed % 2).with_columns(place=[10.0 * seed + i for i in range(n)]) for seed, n in enumerate(sizes)
    ]
    packing = Packing(micro_tokens, share=share, skip=True)
    seen = []
    for batch in (batch for rank in range(world_size) for batch in pack(examples, packing, rank, world_size)):
        owners = batch.owners.unique_consecutive().tolist()
        branches = [branch for i in owners for branch in examples[i].branches]
        assert batch.branches.columns["place"].tolist() == [branch.columns["place"] for branch in branches]
        assert batch.branches.sum(batch.targets).tolist() == [one.tokens[one.supervised].sum() for one in branches]
        assert len(owners) <= 1 or len(batch.tokens) <= micro_tokens
        seen += owners
    assert sorted(seen) == list(range(len(sizes)))


@EACH_FUSED_PATH
def test_a_wide_tree_gives_the_gradients_of_its_branches(tiny, backend, device):
    example = tree(6)
    expected = loss_and_gradients(load_model(tiny, PLAIN, method="lora"), example.branches)
    model = load_model(tiny, backend, device, method="lora")
    assert_all_close(loss_and_gradients(model, [example], Packing(share=True, skip=True)), expected, 1e-5)


def test_flash_gathers_a_few_of_a_wide_trees_keys_at_a_time(tiny, monkeypatch):
    example, packing = tree(6), Packing(share=True, skip=True)
    model = load_model(tiny, Backend(frozenset([FLASH])), dtype=torch.float16, method="lora")
    with flash_on_cpu():
        expected = loss_and_gradients(model, [example], packing, scale=256)
        monkeypatch.setattr(flash_attention, "LEAST_KEYS", 0)
        monkeypatch.setattr(flash_attention, "KEYS_PER_TOKEN", 1)
        monkeypatch.setattr(flash_attention, "checkpoint", Mock(wraps=flash_attention.checkpoint))
        assert_all_close(loss_and_gradients(model, [example], packing, scale=256), expected, 3e-3)
    assert flash_attention.checkpoint.call_count > 4
