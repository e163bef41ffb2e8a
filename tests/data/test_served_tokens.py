"""An example is the tokens that a server sends, and then the whole answer's."""

import random
import re
import shutil

import numpy as np
import pytest

from minitune import UserError
from minitune.cli import main
from minitune.config import DataConfig
from minitune.data.dataset import load_dataset
from minitune.data.encoder import Encoder
from tests.data.families import FAMILIES, THOUGHTS, random_turns, spelled, template_of
from tests.data.helpers import Reader, chat, reader_for
from tests.data.templates import MARKER, SMALL, answer, call, reply, small, source_of, user
from tests.support import real, slow_but
from tests.support.jobs import write_jsonl
from tests.support.tiny import LLAMA, write_config

# As Qwen3.5's: it prompts with <think> and a line break, and writes an empty thought before an answer that has none.
EMPTY_THOUGHT = small(
    "('<think>\n\n</think>\n\n' if m.role == 'assistant' and '</think>' not in m.content else '') + m.content",
    "<think>\n",
)


def reader_under(template, folder):
    """Two line breaks are one token, as in most vocabularies."""
    markers = sorted({"<|user|>", "<|assistant|>", "<|tool|>", "<|end|>", *re.findall(MARKER, template)})
    return reader_for(folder, special=markers, tags=["<think>", "</think>", "\n\n"], chat_template=template)


def prompts_in(example):
    """The tokens before each answer."""
    return [
        branch.tokens[: start + 1].tolist()
        for branch in example.branches
        for start in np.flatnonzero(branch.supervised[1:] & ~branch.supervised[:-1])
    ]


def test_an_answer_never_changes_its_prompts_last_token(tmp_path):
    reader = reader_under(EMPTY_THOUGHT, tmp_path)
    messages = [user("Hi"), call(1), reply(1), answer("Yes")]
    example = reader.one({"messages": messages})
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    served = [theirs.apply_chat_template(messages[:i], add_generation_prompt=True, return_dict=False) for i in (1, 3)]
    assert prompts_in(example) == served
    assert reader.spans(example.branches[-1]) == ["\n</think>\n\nYes<|end|>"]


NAMES = ["qwen3.5-think", "qwen3-thinking-2507", "qwq", "gpt-oss", "mistral-nemo", "gemma-3", "ministral-3-reasoning"]


@pytest.mark.parametrize("name", slow_but(NAMES[:2], NAMES))
def test_each_answer_of_a_random_chat_follows_the_tokens_that_transformers_serves(name, tmp_path):
    family = FAMILIES.get(name, FAMILIES["qwen3"])
    reader = reader_under(template_of(name), tmp_path)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    chats = [random_turns(random.Random(seed), family) for seed in range(30)]
    for turn in (turn for turns, _ in chats for turn in turns if "tool_calls" in turn):
        turn["content"] = ""
    examples = reader.read([{"messages": turns, "tools": tools} for turns, tools in chats])
    for example, (turns, tools) in zip(examples, chats, strict=True):
        messages = [spelled(turn, family.key) for turn in turns]
        starts = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
        options = {"add_generation_prompt": True, "return_dict": False}
        assert prompts_in(example) == [theirs.apply_chat_template(messages[:i], tools, **options) for i in starts]


@pytest.mark.parametrize("name", ["mistral-v1", "falcon-7b", "deepseek-coder"])
@pytest.mark.parametrize("header", ["Bot: ", "Bot:\n\n", "Bot"])
def test_real_tokenizers_serve_the_prompt_and_spell_the_answer_as_it_is(name, header, tmp_path):
    folder = shutil.copytree(real(f"tokenizers/{name}"), tmp_path / "model", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    write_config(folder, LLAMA)
    template = tmp_path / "t.jinja"
    turns = (
        "{% for m in messages %}{{ m.content + ' HEADER' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    )
    template.write_text(turns.replace("HEADER", header))
    reader = Reader(folder, tmp_path)
    for text in ("tom", "\ntom", " tom"):
        example = reader.one(chat("Hi", text), chat_template=str(template))
        assert prompts_in(example) == [reader.tokenizer.encode(f"Hi {header}")]
        assert reader.text(example).strip() == f"Hi {header}{text}{reader.tokenizer.named['eos_token']}"


@pytest.mark.parametrize("name", ["thoughts", "closes", "gemma-4-31b", "qwen3.5-nothink", "smollm3"])
@pytest.mark.parametrize("answers", [("<think>Hm</think>A", "B"), ("A", "<think>Hm</think>B")])
def test_a_pair_has_one_prompt_though_only_one_answer_reasons(name, answers, tmp_path):
    reader = reader_under(THOUGHTS if name == "thoughts" else source_of(name), tmp_path)
    path = write_jsonl(reader.path, [{"prompt": "Q", "chosen": answers[0], "rejected": answers[1]}])
    config = DataConfig(str(path), template_vars={"enable_thinking": False} if name == "smollm3" else {})
    (pair,) = reader.load(config, objective="dpo").train
    (reasoned,) = prompts_in(reader.one(chat("Q", "<think>Hm</think>A"), template_vars=config.template_vars))
    assert prompts_in(pair) == [reasoned, reasoned]


def test_a_pair_that_can_have_no_one_prompt_is_refused(tmp_path):
    reader = reader_under(SMALL["closes"].replace("thinking", "false"), tmp_path)
    path = write_jsonl(reader.path, [{"prompt": "Q", "chosen": "<think>Hm</think>A", "rejected": "B"}])
    with pytest.raises(UserError, match="gives these two answers different prompts"):
        reader.load(DataConfig(str(path)), objective="dpo")


LONG = "#" * 3000
ROWS = {
    "sft": {"prompt": "Q", "completion": LONG + "A"},
    "dpo": {"prompt": "Q", "chosen": LONG + "A", "rejected": "B"},
    "kto": {"prompt": "Q", "chosen": LONG + "A", "rejected": LONG + "B"},
}


@pytest.mark.parametrize("objective", ROWS)
def test_no_answer_is_cut_unless_the_user_asks(reader, objective, capsys):
    short = {name: cell.removeprefix(LONG) for name, cell in ROWS[objective].items()}
    path = str(write_jsonl(reader.path, [ROWS[objective], short]))

    def answers(**settings):
        examples = reader.load(DataConfig(path, **settings), objective=objective).train
        return [(one.source[-1], *reader.spans(branch)) for one in examples for branch in one.branches]

    assert ("1", f"{LONG}A<|end|>") in answers()
    assert answers(max_length=2048) == [one for one in answers() if one[0] == "2"]
    assert "rows.jsonl:1" in capsys.readouterr().err.partition("dropped, because it is longer")[0].splitlines()[-1]
    assert any(text.endswith("#") for _, text in answers(max_length=2048, too_long="truncate"))


@pytest.mark.parametrize("supervise", ["answers", "all"])
def test_a_chat_keeps_its_whole_turns_that_fit(reader, supervise, capsys):
    row = chat("Q1", "A1", "Q2", "A2", "Q3", "#" * 50)
    two_turns = reader.one(chat("Q1", "A1", "Q2", "A2"), supervise=supervise)
    for limit in (len(two_turns) - 1, len(two_turns) + 40):
        assert reader.text(reader.one(row, max_length=limit, supervise=supervise)) == reader.text(two_turns).rstrip()
        assert "its last turns are left out" in capsys.readouterr().err


def test_plain_text_keeps_all_its_windows(reader):
    for settings, longest in [({}, 2048), ({"max_length": 100}, 100)]:
        windows = reader.read([{"text": LONG}], **settings)
        assert max(map(len, windows)) == longest and sum(window.n_supervised for window in windows) == 3000


@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
def test_a_row_that_the_model_cannot_hold_is_named_with_the_setting_that_leaves_it_out(reader, objective):
    rows = [{"prompt": prompt, "completion": "A", "chosen": "A", "rejected": "B"} for prompt in ("Q", LONG)]
    path = str(write_jsonl(reader.path, rows))

    def load(config):
        return load_dataset(config, Encoder(config, reader.tokenizer, max_positions=512), 0, objective)

    with pytest.raises(UserError, match=r"rows.jsonl:2: .* was made for 512\. Set data\.max_length=512 to leave out"):
        load(DataConfig(path, bad_rows="skip"))
    assert len(load(DataConfig(path, max_length=512)).train) == 1


@pytest.mark.unhurried
def test_a_row_that_the_memory_cannot_hold_is_named_too(job, capsys):
    write_jsonl(job.data, [{"question": "Q", "answer": answer} for answer in ("A", "#" * 400)])
    assert "train.jsonl:2, with 4" in job.refusal(capsys, "train.memory=100KiB")
    assert main(["plan", "--config", str(job.config), "train.memory=100KiB"]) == 0
    assert "a data.max_length below that leaves it out" in capsys.readouterr().out
