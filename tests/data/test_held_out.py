"""A fraction holds out prompts, and not rows."""

import numpy as np
import pytest

from minitune import UserError
from minitune.config import DataConfig
from tests.data.helpers import chat
from tests.data.templates import answer, user
from tests.support.jobs import write_jsonl


def log(topic, n_turns, reasoning=None):
    """A row of a chat log. Only its last answer has its reasoning."""
    history = [turn for i in range(n_turns) for turn in (user(f"Q{topic}.{i}"), answer(f"A{topic}.{i}"))]
    return {"messages": [*history[:-1], answer(history[-1]["content"], reasoning)]}


def as_text(topic, n_turns):
    earlier = "".join(f"User: Q{topic}.{i}\nBot: A{i}\n" for i in range(n_turns))
    return {"prompt": f"{earlier}User: Q{topic}.{n_turns}\nBot:", "completion": f" A{n_turns}"}


# name: (the objective, the settings, a topic and a number -> a row)
REPEATING = {
    "kto from pairs": ("kto", {}, lambda t, n: {"prompt": f"Q{t}", "chosen": f"A{n}", "rejected": f"B{n}"}),
    "several rejected": ("dpo", {}, lambda t, n: {"prompt": f"Q{t}", "chosen": "A", "rejected": f"B{n}"}),
    "whole chats": (
        "dpo",
        {},
        lambda t, n: {key: chat(f"Q{t}", f"{key}{n}")["messages"] for key in ("chosen", "rejected")},
    ),
    "whole texts": ("dpo", {}, lambda t, n: {"chosen": f"H: Q{t}\nA: so {n}", "rejected": f"H: Q{t}\nA: {'so'[:n]}!"}),
    "several answers": ("sft", {}, lambda t, n: chat(f"Q{t}" + " " * (n % 2), f"A{n}")),
    "with no template": ("sft", {"chat_template": "none"}, lambda t, n: {"prompt": f"Q{t}: ", "completion": f"A{n}"}),
    "a growing log": ("sft", {}, lambda t, n: log(t, n + 1)),
    "its last answers": ("sft", {"supervise": "last_answer"}, lambda t, n: log(t, 4 - n, "Hm")),
    "a log as text": ("sft", {"chat_template": "none"}, as_text),
    "tokens": ("sft", {}, lambda t, n: {"input_ids": [t, 1, n + 2], "labels": [-100, -100, n + 2]}),
    "copies of a text": ("sft", {}, lambda t, n: {"text": f"T{t}"}),
    "prompts": ("grpo", {}, lambda t, n: {"prompt": f"Q{t}", "answer": n}),
    "a log's prompts": ("grpo", {}, lambda t, n: log(t, n + 1)),
}


def lines(examples):
    return [int(example.source.rpartition(":")[2]) - 1 for example in examples]


def split(reader, rows, objective="sft", seed=0, **settings):
    config = DataConfig(str(write_jsonl(reader.path, rows)), **{"eval": 0.2} | settings)
    data = reader.load(config, seed, objective=objective)
    return lines(data.train), lines(data.eval)


@pytest.mark.parametrize("name", REPEATING)
def test_no_prompt_is_on_both_sides(reader, name):
    objective, settings, make = REPEATING[name]
    train, held_out = split(reader, [make(t, n) for n in range(4) for t in range(30)], objective, **settings)
    assert not {line % 30 for line in train} & {line % 30 for line in held_out}
    assert len(held_out) * 4 == len(train)


@pytest.mark.parametrize("seed", range(3))
def test_where_no_prompt_repeats_the_split_is_a_shuffle_of_the_rows(reader, seed):
    rows = [chat("Hi", "Hello", f"Q{i}", "A", system="Be brief.") for i in range(40)]
    rows += [chat("Q", "A", system=f"S{i}") for i in range(10)]
    assert split(reader, rows, seed=seed)[1] == sorted(np.random.RandomState(seed).permutation(50)[:10])


def test_a_prompt_that_most_rows_have_stays_in_training(reader):
    rows = [chat("Q", f"A{i}") for i in range(40)] + [chat(f"Q{i}", "A") for i in range(5)]
    assert split(reader, rows)[1] == [40, 41, 42, 43, 44]
    with pytest.raises(UserError, match=r"data\.eval: every example has the same prompt"):
        split(reader, rows[:40])


def test_a_file_is_used_as_it_is_given(reader):
    rows = [chat("Q", "A"), chat("Q", "B")]
    assert split(reader, rows, eval=str(reader.path)) == ([0, 1], [0, 1])
